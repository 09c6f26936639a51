//! The tasks of a node that read one server with one account share a connection, while they are close together.
//!
//! Only the events are shared. Each task keeps its own position, filter, catalog and checks, and each starts on a
//! connection of its own, so the server has accepted its account and its position before it shares anything. A task
//! that has no [`group`] mates keeps that connection and pays nothing. Otherwise it joins a [`log`] that is near its
//! place, or else offers its own connection as one. Of two logs that meet, the older takes the other's tasks.
//!
//! A log goes at the pace of its fastest task. A task that falls too far behind is given a new connection, which starts
//! at the first event that it has not taken. It joins again like any other.
//!
//! Nothing is lost or repeated when a task changes feeds, for three reasons.
//!
//! - Both feeds come from one file of one server, where a [`Cursor`] means the same. A task changes only to a feed that
//!   starts at or before its cursor, and drops that feed's events up to there. To join a log that is ahead, it first has
//!   the log queue events for it, and reads its old feed up to the first of those.
//! - A connection that was opened by GTID leaves some transactions out, and they may lie ahead. A task joins it only if
//!   it has all of those itself.
//! - A new feed may bring transactions that the task's first connection would have left out. The reader knows those by
//!   their GTIDs. On MariaDB it cannot, so there a task shares only once it has passed them.

mod chunk;
mod group;
mod log;
mod pump;
#[cfg(test)]
mod tests;

use std::sync::Arc;
use std::time::Duration;

use group::Group;
use log::Reader;
pub use log::{End, Handover, Member};
use pump::Pump;
use tailrace_change::Result;
use tailrace_connector::TaskContext;
use tokio::time::Instant;

use super::cursor::Cursor;
use super::events::Feed;
use crate::executed_set::{BinlogPosition, ExecutedSet};
use crate::server::{Flavor, Host, Server, binlog_end};

/// A task looks for a log to join this often.
const LOOK_INTERVAL: Duration = Duration::from_millis(500);
/// A task that keeps falling behind stays away ever longer, since each time costs the server two connections.
const FIRST_ABSENCE: Duration = Duration::from_secs(1);
const LONGEST_ABSENCE: Duration = Duration::from_secs(60);

pub struct Sharing {
    group: Arc<Group>,
    reader: Arc<Reader>,
    /// The task shares nothing before it has come this far.
    earliest: Option<BinlogPosition>,
    /// This log queues its events for the task from this cursor on, which the task has yet to reach.
    joining: Option<(Member, Cursor)>,
    next_look: Instant,
    absence: Duration,
    /// The task started, or last left a log, at this time.
    left_at: Instant,
}

impl Sharing {
    /// Only a task's owner shares. The other readers, such as that of `verify`, stop and go as they are asked.
    pub async fn of(server: &mut Server, task: &Arc<TaskContext>) -> Result<Option<Self>> {
        if !task.is_owner {
            return Ok(None);
        }
        let earliest = match server.flavor() {
            Flavor::Mariadb => Some(binlog_end(&mut server.session, Flavor::Mariadb).await?),
            Flavor::Mysql => None,
        };
        Self::new(&server.host, server.info.settings.identity(), task, earliest).map(Some)
    }

    fn new(host: &Host, identity: &str, task: &Arc<TaskContext>, earliest: Option<BinlogPosition>) -> Result<Self> {
        Ok(Self {
            group: Group::enter(host, identity)?,
            reader: Arc::new(Reader {
                task: task.clone(),
                host: host.clone(),
                identity: identity.into(),
                span: tracing::Span::current(),
            }),
            earliest,
            joining: None,
            next_look: Instant::now() + FIRST_ABSENCE,
            absence: FIRST_ABSENCE,
            left_at: Instant::now(),
        })
    }

    /// If this method changes the feed, it returns the cursor at which the new one starts.
    #[inline]
    pub fn step(&mut self, feed: &mut Feed, cursor: &Cursor, executed_set: &ExecutedSet) -> Option<Cursor> {
        let has_nothing_to_do = self.joining.is_none() && self.group.has_one_task() && matches!(feed, Feed::Own(_));
        if has_nothing_to_do {
            return None;
        }
        if self.joining.is_none() && Instant::now() >= self.next_look {
            self.look(feed, cursor, executed_set);
        }
        let (member, start) = self.joining.take_if(|(_, start)| cursor.has_reached(start))?;
        if !member.begin_reading() {
            self.back_off();
            return None;
        }
        *feed = Feed::Shared(member);
        // Leaving the old log has cleared the task's count.
        if let Feed::Shared(member) = feed {
            member.report_sharing();
        }
        Some(start)
    }

    fn look(&mut self, feed: &mut Feed, cursor: &Cursor, executed_set: &ExecutedSet) {
        self.next_look = Instant::now() + LOOK_INTERVAL;
        let is_early = |earliest| !cursor.log_position.has_reached(earliest);
        if self.earliest.as_ref().is_some_and(is_early) || cursor.file_began.is_none() {
            return;
        }
        let present = match feed {
            Feed::Own(_) => None,
            Feed::Shared(member) if self.group.has_one_task() => return member.ask_for_connection(),
            Feed::Shared(member) => Some(member.log()),
            Feed::Awaited(_) | Feed::Failed(_) => return,
        };
        // The lock keeps two tasks from offering their connections at once.
        let mut logs = self.group.logs();
        let live = logs.iter().filter_map(|log| log.upgrade());
        let mut older = live.take_while(|log| present.is_none_or(|present| !Arc::ptr_eq(log, present)));
        self.joining = older.find_map(|log| log.subscribe_if_near(&self.reader, cursor, executed_set));
        if self.joining.is_none()
            && let Feed::Own(connection) = feed
        {
            let (member, pump) = Pump::new(&self.reader, cursor, connection.left_out.clone());
            logs.push(Arc::downgrade(member.log()));
            if let Feed::Own(connection) = std::mem::replace(feed, Feed::Shared(member)) {
                pump.spawn(*connection);
            }
        }
    }

    /// The task has left a log, or has failed to reach one.
    pub fn back_off(&mut self) {
        let has_stayed_long = self.left_at.elapsed() > self.absence + LONGEST_ABSENCE;
        self.absence = match has_stayed_long {
            true => FIRST_ABSENCE,
            false => (self.absence * 2).min(LONGEST_ABSENCE),
        };
        self.left_at = Instant::now();
        self.next_look = self.left_at + self.absence;
    }
}
