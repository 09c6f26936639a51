//! A warning tells the operator of something that does not stop the task. The list is stored in the task's checkpoint.
//!
//! A condition stays for as long as the task that raised it runs. A later task raises it again if it still holds, and
//! otherwise drops it after a day, or at once after an edit of the pipeline. An event stays for a week after it last
//! happened, since no edit undoes it.

use std::collections::HashSet;
use std::sync::Arc;

use serde::{Deserialize, Serialize};
use tailrace_change::Error;

const HOUR: i64 = 3_600_000_000;
const CONDITION_GRACE: i64 = 24 * HOUR;
const EVENT_LIFE: i64 = 7 * 24 * HOUR;
const MOST_LISTED: usize = 16;
/// This many of the warnings that found no room are remembered, so that each is logged once.
const MOST_UNLISTED: usize = 4096;
const LONGEST_TEXT: usize = 1000;
const OVERFLOW: &str = "there are more warnings than the task can list";

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Warning {
    pub cause: String,
    pub fix: String,
    /// The warning was first raised at this time, in microseconds since 1970.
    pub since: i64,
    /// It goes at this time unless it is raised again. A condition that the running task has raised does not expire.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    expires: Option<i64>,
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    is_event: bool,
}

#[derive(Clone, Copy)]
pub(crate) enum Kind {
    Condition,
    Event,
}

/// A checkpoint holds the warnings in this form.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct WarningList {
    /// The warnings were raised under the settings with this fingerprint.
    settings: String,
    /// The oldest is first.
    pub list: Vec<Warning>,
}

#[derive(Default)]
pub(crate) struct Warnings {
    /// The list is replaced whole at each change, so that a change is told by its address.
    current: Arc<WarningList>,
    unlisted: HashSet<String>,
    is_restored: bool,
}

impl Warnings {
    pub fn set_settings(&mut self, fingerprint: &str) {
        self.edit(|stored| stored.settings = fingerprint.to_owned());
    }

    /// This method returns whether the warning is new.
    pub fn raise(&mut self, warning: &Error, kind: Kind, now: i64) -> bool {
        self.expire(now);
        // Whole hours keep an event that recurs with each batch from changing each checkpoint.
        let end_of_event = Some((now / HOUR + 1) * HOUR + EVENT_LIFE);
        let is_event = matches!(kind, Kind::Event);
        let expires = if is_event { end_of_event } else { None };
        let (cause, fix) = (shorten(&warning.cause), shorten(&warning.fix));
        let list = &self.current.list;
        if list.len() < MOST_LISTED || list.iter().any(|listed| listed.cause == cause) {
            return self.put(cause, fix, expires, is_event, now);
        }
        self.put(OVERFLOW, "The node's log has the others.", end_of_event, is_event, now);
        if self.unlisted.len() >= MOST_UNLISTED {
            self.unlisted.clear();
        }
        self.unlisted.insert(cause.to_owned())
    }

    pub fn end(&mut self, cause: &str) {
        self.edit(|stored| stored.list.retain(|warning| warning.cause != shorten(cause)));
    }

    /// This method takes over the warnings of the task's earlier owners. After the first time, this list is the newer
    /// one.
    pub fn restore(&mut self, stored: &WarningList, now: i64) {
        if std::mem::replace(&mut self.is_restored, true) {
            return;
        }
        self.edit(|current| {
            let raised = std::mem::replace(&mut current.list, stored.list.clone());
            if stored.settings != current.settings {
                current.list.retain(|warning| warning.is_event);
            }
            for warning in &mut current.list {
                warning.expires.get_or_insert(now + CONDITION_GRACE);
            }
            for warning in raised {
                match current.list.iter_mut().find(|earlier| earlier.cause == warning.cause) {
                    Some(earlier) => {
                        *earlier = Warning {
                            since: earlier.since,
                            ..warning
                        }
                    }
                    None => current.list.push(warning),
                }
            }
            current.list.truncate(MOST_LISTED + 1);
        });
    }

    pub fn current(&mut self, now: impl FnOnce() -> i64) -> Arc<WarningList> {
        if !self.current.list.is_empty() {
            self.expire(now());
        }
        self.current.clone()
    }

    fn expire(&mut self, now: i64) {
        let is_over = |warning: &Warning| warning.expires.is_some_and(|expires| expires <= now);
        if self.current.list.iter().any(is_over) {
            self.edit(|stored| stored.list.retain(|warning| !is_over(warning)));
        }
    }

    /// This method returns whether the warning is new.
    fn put(&mut self, cause: &str, fix: &str, expires: Option<i64>, is_event: bool, now: i64) -> bool {
        let Some(index) = self.current.list.iter().position(|listed| listed.cause == cause) else {
            let warning = Warning {
                cause: cause.to_owned(),
                fix: fix.to_owned(),
                since: now,
                expires,
                is_event,
            };
            self.edit(|stored| stored.list.push(warning));
            return true;
        };
        if self.current.list[index].expires != expires {
            self.edit(|stored| stored.list[index].expires = expires);
        }
        false
    }

    fn edit(&mut self, edit: impl FnOnce(&mut WarningList)) {
        let mut stored = WarningList::clone(&self.current);
        edit(&mut stored);
        self.current = Arc::new(stored);
    }
}

fn shorten(text: &str) -> &str {
    text.char_indices()
        .nth(LONGEST_TEXT)
        .map_or(text, |(end, _)| &text[..end])
}

#[cfg(test)]
mod tests {
    use super::*;

    const DAY: i64 = 24 * HOUR;

    fn raise(warnings: &mut Warnings, cause: &str, kind: Kind, now: i64) -> bool {
        warnings.raise(
            &Error::new(tailrace_change::ErrorKind::Blocked, cause, "Mend it."),
            kind,
            now,
        )
    }

    fn causes(warnings: &mut Warnings, now: i64) -> Vec<String> {
        warnings
            .current(|| now)
            .list
            .iter()
            .map(|warning| warning.cause.clone())
            .collect()
    }

    fn restarted(earlier: &mut Warnings, settings: &str, now: i64) -> Warnings {
        let mut warnings = Warnings::default();
        warnings.set_settings(settings);
        warnings.restore(&earlier.current(|| now), now);
        warnings
    }

    #[test]
    fn a_condition_goes_a_day_after_a_restart_that_does_not_raise_it() {
        let mut first = Warnings::default();
        assert!(raise(&mut first, "mended", Kind::Condition, 0) && raise(&mut first, "holds", Kind::Condition, 0));
        let mut second = restarted(&mut first, "", 90 * DAY);
        assert!(!raise(&mut second, "holds", Kind::Condition, 90 * DAY));
        assert_eq!(causes(&mut second, 91 * DAY - 1), ["mended", "holds"]);
        assert_eq!(causes(&mut second, 91 * DAY), ["holds"]);
        assert!(causes(&mut restarted(&mut second, "edited", 91 * DAY), 91 * DAY).is_empty());
    }

    #[test]
    fn an_event_goes_a_week_after_it_last_happened_whatever_is_edited() {
        let mut warnings = Warnings::default();
        raise(&mut warnings, "event", Kind::Event, 0);
        raise(&mut warnings, "event", Kind::Event, 5 * DAY);
        let mut warnings = restarted(&mut warnings, "edited", 6 * DAY);
        assert_eq!(causes(&mut warnings, 12 * DAY), ["event"]);
        assert!(causes(&mut warnings, 13 * DAY).is_empty());
    }

    #[test]
    fn a_flood_of_warnings_is_bounded_says_so_and_then_changes_nothing() {
        let mut warnings = Warnings::default();
        let flood = |warnings: &mut Warnings| {
            (0..2000)
                .filter(|table| raise(warnings, &table.to_string(), Kind::Condition, 0))
                .count()
        };
        assert_eq!(flood(&mut warnings), 2000);
        let listed = warnings.current(|| 0);
        assert_eq!(
            (listed.list.len(), &*listed.list[MOST_LISTED].cause),
            (MOST_LISTED + 1, OVERFLOW)
        );
        assert_eq!(flood(&mut warnings), 0);
        assert!(Arc::ptr_eq(&listed, &warnings.current(|| 0)));
    }
}
