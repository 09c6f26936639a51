//! This module keeps the work of a table that takes no commits, for as long as that lasts.
//!
//! The work moves to the end of the cluster's queue in each interval. So that the queue stays small, all but the latest
//! is listed in files beside its data.

use tailrace_change::{Error, ErrorKind, Result};
use uuid::Uuid;

use crate::error::cannot;
use crate::file_names::FileNames;
use crate::plan::{Plan, TableWork, Target, WorkList};
use crate::queue::PlanQueue;
use crate::warehouse::Warehouse;
use crate::write::{ShardState, SharedWriter};

const MOST_FILES_IN_QUEUE: usize = 1000;
const MOST_LISTS: usize = 1000;

/// This function adds all that waits for the table to the plan. If that fails, the queue must wait for the table.
pub async fn carry(
    warehouse: &Warehouse,
    names: &FileNames,
    queue: &PlanQueue,
    table: Target<'_>,
    plan: &mut Plan,
) -> Result<()> {
    let mut lists: Vec<_> = queue
        .lists
        .iter()
        .filter(|list| list.target() == table)
        .cloned()
        .collect();
    let mut work: Vec<_> = queue
        .work
        .iter()
        .filter(|work| work.target() == table)
        .cloned()
        .collect();
    let file_count: usize = work
        .iter()
        .map(|work| work.table.files.len() + work.table.clears.len())
        .sum();
    if file_count > MOST_FILES_IN_QUEUE {
        if lists.len() >= MOST_LISTS {
            return Err(Error::new(
                ErrorKind::Blocked,
                "no more of its files can wait",
                "Mend what keeps it from taking commits.",
            ));
        }
        let rows: Vec<_> = work
            .iter_mut()
            .filter(|work| work.has_rows())
            .map(TableWork::take_rows)
            .collect();
        lists.push(store_list(warehouse, names, table, &rows).await?);
        // A task that starts needs the mappings, so they stay in the queue.
        work.retain(|work| !work.table.mappings.is_empty());
    }
    plan.lists.extend(lists);
    plan.held.extend(work);
    Ok(())
}

/// This function says whether a shard's checkpoint still counts on this table, and so has yet to notice that another
/// has its name.
pub async fn is_counted_on(shared: &SharedWriter, shards: &[String], table: Uuid) -> Result<bool> {
    for shard in shards {
        let (state, _) = ShardState::resume(&shared.warehouse.config, shared.plans.checkpoint(shard).await?)?;
        if state.target_ids.has(table) {
            return Ok(true);
        }
    }
    Ok(false)
}

async fn store_list(
    warehouse: &Warehouse,
    names: &FileNames,
    (name, uuid): Target<'_>,
    work: &[TableWork],
) -> Result<WorkList> {
    let newest = work.iter().flat_map(|work| &work.table.files).next_back();
    let beside = newest.and_then(|file| Some(file.location.rsplit_once('/')?.0.to_owned()));
    let nowhere = || {
        Error::new(
            ErrorKind::Blocked,
            "its waiting work has no folder",
            "Mend what keeps it from taking commits.",
        )
    };
    let folder = beside.or_else(|| warehouse.holding_folder()).ok_or_else(nowhere)?;
    // Some catalogs' stores take only the suffixes of data files in this folder.
    let location = names.parquet(uuid, &folder, "-waiting-list");
    warehouse
        .store
        .write(&location, serde_json::json!(work).to_string())
        .await?;
    let through = work.iter().map(|work| (work.series.clone(), work.number)).collect();
    Ok(WorkList {
        table: name.clone(),
        uuid,
        location,
        through,
    })
}

pub async fn read_list(warehouse: &Warehouse, list: &WorkList) -> Result<Vec<TableWork>> {
    let bytes = warehouse.store.read(&list.location).await.map_err(unreadable)?;
    serde_json::from_slice(&bytes).map_err(cannot(&format!("read {}", list.location)))
}

pub fn unreadable(mut error: Error) -> Error {
    error.fix += " If that file is lost, give it up with `tailrace accept`, and mend the table with `tailrace copy`.";
    error
}

/// The operator has agreed to give up whichever files are missing.
pub async fn is_given_up(warehouse: &Warehouse, location: &str) -> Result<bool> {
    let is_missing = !warehouse.store.exists(location).await?;
    if is_missing {
        tracing::warn!("{location} is missing, and is given up as the operator has agreed");
    }
    Ok(is_missing)
}

pub async fn without_missing_files(warehouse: &Warehouse, work: &[&TableWork]) -> Result<Vec<TableWork>> {
    let mut remaining: Vec<TableWork> = work.iter().copied().cloned().collect();
    for work in &mut remaining {
        for file in std::mem::take(&mut work.table.files) {
            if !is_given_up(warehouse, &file.location).await? {
                work.table.files.push(file);
            }
        }
    }
    Ok(remaining)
}
