//! This module has all that can happen to the database, besides its writes.

use super::alter::{self, Alteration};
use super::family::{self, Family};
use super::replace::{self, Replacement};
use super::tools::Tool;

#[derive(Clone, Copy)]
pub enum Event {
    /// Every shard makes these alterations to one table, each shard in its own time.
    Alter(Tool, &'static [Alteration]),
    /// It happens to one table of one shard.
    Replace {
        needs_partition: bool,
        replace: Replacement,
    },
    /// It happens to one shard's tables with foreign keys.
    Family(family::Change),
    NewTable,
    ReloadDatabase,
}

const fn direct(alterations: &'static [Alteration]) -> Event {
    Event::Alter(Tool::Direct, alterations)
}

const fn of_table(replace: Replacement) -> Event {
    Event::Replace {
        needs_partition: false,
        replace,
    }
}

const fn of_partition(replace: Replacement) -> Event {
    Event::Replace {
        needs_partition: true,
        replace,
    }
}

pub const EVENTS: &[(&str, Event)] = &[
    ("a nullable column", direct(&[alter::add_nullable])),
    ("a column with a default", direct(&[alter::add_with_default])),
    ("a required column", direct(&[alter::add_required])),
    ("a dropped column", direct(&[alter::drop_column])),
    (
        "a dropped column that comes back",
        direct(&[alter::drop_column, alter::add_dropped_name]),
    ),
    ("a column dropped and added at once", direct(&[alter::drop_and_add])),
    ("a renamed column", direct(&[alter::rename_column])),
    ("two columns that swap names", direct(&[alter::swap_names])),
    (
        "changes that keep every value",
        direct(&[alter::reorder, alter::maintain]),
    ),
    ("a wider type", direct(&[alter::widen])),
    ("a like type", direct(&[alter::retype_within_class])),
    ("another type of number", direct(&[alter::retype_number])),
    ("a change to text", direct(&[alter::retype_to_text])),
    ("a change from text", direct(&[alter::retype_text])),
    ("a change to NOT NULL", direct(&[alter::require])),
    ("another character set", direct(&[alter::convert_charset])),
    ("a generated column", direct(&[alter::add_generated])),
    (
        "a generated column that changes",
        direct(&[alter::add_generated, alter::change_generated]),
    ),
    ("another key", direct(&[alter::change_key])),
    ("another type of key", direct(&[alter::retype_key])),
    ("a renamed key", direct(&[alter::rename_key])),
    ("a renamed table", direct(&[alter::rename_table])),
    (
        "a table renamed and renamed back",
        direct(&[alter::rename_table, alter::rename_table]),
    ),
    ("new partitions", direct(&[alter::partition, alter::split_partition])),
    ("no more partitions", direct(&[alter::remove_partitioning])),
    ("a dropped partition", direct(&[alter::drop_partition])),
    (
        "a column by gh-ost",
        Event::Alter(Tool::GhOst, &[alter::add_with_default]),
    ),
    (
        "a type by gh-ost",
        Event::Alter(Tool::GhOst, &[alter::maintain, alter::retype_number]),
    ),
    (
        "a column by pt-osc",
        Event::Alter(Tool::PtOsc, &[alter::drop_column, alter::add_dropped_name]),
    ),
    (
        "a type by pt-osc",
        Event::Alter(Tool::PtOsc, &[alter::retype_within_class]),
    ),
    ("a truncate", of_table(replace::truncate)),
    ("a truncated partition", of_partition(replace::truncate_partition)),
    ("an exchanged partition", of_partition(replace::exchange_partition)),
    ("a swap by hand", of_table(replace::swap)),
    (
        "a swap by hand under a tool's names",
        of_table(replace::swap_under_a_tool_s_names),
    ),
    ("a table from a dump", of_table(replace::reload)),
    ("a new table from a dump", Event::NewTable),
    ("a database from a dump", Event::ReloadDatabase),
    ("tables with foreign keys from a dump", Event::Family(Family::create)),
    ("a redefined foreign key", Event::Family(Family::redefine_foreign_key)),
    (
        "deletes without foreign key checks",
        Event::Family(Family::delete_without_checks),
    ),
];
