//! A shared log keeps a queue of chunks for each of its tasks. The [pump](super::pump) fills the queues, and each task
//! empties its own through a [`Member`].

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;

use futures_util::FutureExt;
use parking_lot::Mutex;
use tailrace_change::Result;
use tailrace_connector::TaskContext;
use tokio::sync::{Notify, oneshot};
use tokio::time::Instant;

use super::chunk::{self, Chunk};
use crate::binlog::connection::Connection;
use crate::binlog::cursor::Cursor;
use crate::binlog::stream::{Failure, StreamEvent};
use crate::executed_set::ExecutedSet;
use crate::server::Host;

/// A task joins a log that is at most this many bytes ahead of it or behind it.
const NEAR: u64 = 2 << 20;
/// The pump reads on while any task has less than this in its queue.
pub const READ_AHEAD: usize = 2 * chunk::FULL;

/// A task that leaves a log gets its own connection through this, with the cursor at which that starts.
pub type Handover = oneshot::Receiver<Result<(Connection, Cursor)>>;

/// An end follows a queue's last chunk.
pub enum End {
    Left(Handover),
    Failed(Arc<Failure>),
}

impl From<Failure> for End {
    fn from(failure: Failure) -> Self {
        Self::Failed(failure.into())
    }
}

/// A log needs this much of a task, to report on it and to connect for it.
pub struct Reader {
    pub task: Arc<TaskContext>,
    pub host: Host,
    pub identity: String,
    pub span: tracing::Span,
}

/// Only members keep a log alive, so its connection closes when the last of them goes.
pub struct SharedLog {
    pub queues: Arc<Queues>,
    /// The log's connection leaves these transactions out.
    pub left_out: Option<ExecutedSet>,
    /// The pump stops when this is dropped.
    pub _keeps_pump: oneshot::Sender<()>,
}

#[derive(Default)]
pub struct Queues {
    pub state: Mutex<State>,
    /// The pump waits on this while every queue is full.
    pub demand: Notify,
}

#[derive(Default)]
pub struct State {
    /// The last chunk ends here.
    pub cursor: Cursor,
    pub is_closed: bool,
    pub queues: BTreeMap<u64, Queue>,
    next_id: u64,
}

pub struct Queue {
    pub reader: Arc<Reader>,
    pub role: Role,
    pub chunks: VecDeque<Arc<Chunk>>,
    pub bytes: usize,
    /// The task has taken nothing since this time, at which another was ahead of it.
    pub stalled_since: Option<Instant>,
    end: Option<End>,
    filled: Arc<Notify>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Role {
    /// The task still reads its old feed.
    Joining,
    Reading,
    /// The task reads too. It has no group mates left, and would take the connection for itself.
    Alone,
    /// The queue gets no more chunks.
    Ended,
}

impl State {
    pub fn reading(&self) -> impl Iterator<Item = &Queue> {
        self.queues.values().filter(|queue| queue.is_reading())
    }

    pub fn report_sharing(&self) {
        let others = self.reading().count().saturating_sub(1);
        for queue in self.reading() {
            queue.reader.task.progress.share_log_with(others);
        }
    }
}

impl Queue {
    pub fn is_reading(&self) -> bool {
        matches!(self.role, Role::Reading | Role::Alone)
    }

    pub fn push(&mut self, chunk: &Arc<Chunk>) {
        self.bytes += chunk.bytes;
        self.chunks.push_back(chunk.clone());
        self.filled.notify_one();
    }

    /// The task gets the first `kept` chunks of the queue, and then the end.
    pub fn end(&mut self, kept: usize, end: Option<End>) {
        if self.is_reading() {
            self.reader.task.progress.share_log_with(0);
        }
        self.chunks.truncate(kept);
        self.chunks.shrink_to_fit();
        self.bytes = self.chunks.iter().map(|chunk| chunk.bytes).sum();
        self.role = Role::Ended;
        self.end = end;
        self.filled.notify_one();
    }
}

impl SharedLog {
    /// This method begins to queue events for a task at `cursor` that has the transactions in `executed_set`. It also
    /// returns the cursor at which the queue starts.
    pub fn subscribe_if_near(
        self: &Arc<Self>,
        reader: &Arc<Reader>,
        cursor: &Cursor,
        executed_set: &ExecutedSet,
    ) -> Option<(Member, Cursor)> {
        let mut state = self.queues.state.lock();
        let is_near = !state.is_closed && state.cursor.distance(cursor).is_some_and(|bytes| bytes <= NEAR);
        let misses_nothing = || self.left_out.as_ref().is_none_or(|set| executed_set.covers(set));
        (is_near && misses_nothing()).then(|| (self.subscribe(&mut state, reader), state.cursor.clone()))
    }

    pub fn subscribe(self: &Arc<Self>, state: &mut State, reader: &Arc<Reader>) -> Member {
        let (id, filled) = (state.next_id, Arc::<Notify>::default());
        state.next_id += 1;
        let queue = Queue {
            reader: reader.clone(),
            role: Role::Joining,
            chunks: VecDeque::new(),
            bytes: 0,
            stalled_since: None,
            end: None,
            filled: filled.clone(),
        };
        state.queues.insert(id, queue);
        Member {
            log: self.clone(),
            id,
            filled,
            current: None,
        }
    }
}

/// A member is one task's end of its queue. The task leaves the log by dropping it.
pub struct Member {
    log: Arc<SharedLog>,
    id: u64,
    filled: Arc<Notify>,
    /// The next event has this index in this chunk.
    current: Option<(Arc<Chunk>, usize)>,
}

impl Member {
    pub fn log(&self) -> &Arc<SharedLog> {
        &self.log
    }

    /// This method turns a queue that is joining into one that is read. It returns false if the queue has ended.
    pub fn begin_reading(&self) -> bool {
        self.change_role(Role::Joining, Role::Reading)
    }

    pub fn ask_for_connection(&self) {
        self.change_role(Role::Reading, Role::Alone);
    }

    fn change_role(&self, from: Role, to: Role) -> bool {
        let mut state = self.log.queues.state.lock();
        let Some(queue) = state.queues.get_mut(&self.id).filter(|queue| queue.role == from) else {
            return false;
        };
        queue.role = to;
        self.log.queues.demand.notify_one();
        true
    }

    pub fn report_sharing(&self) {
        self.log.queues.state.lock().report_sharing();
    }

    /// This method returns the next event, if it has already arrived.
    #[inline]
    pub fn ready(&mut self) -> Option<Result<StreamEvent, End>> {
        if self.current.is_none() {
            // Nothing else would make a task whose queue never runs dry give up its thread.
            tokio::task::coop::consume_budget().now_or_never()?;
        }
        self.next()
    }

    /// The call may be cancelled. It needs no deadline, since the pump has one.
    pub async fn wait(&mut self) -> Result<StreamEvent, End> {
        tokio::task::coop::consume_budget().await;
        loop {
            match self.next() {
                Some(item) => return item,
                None => self.filled.notified().await,
            }
        }
    }

    #[inline]
    fn next(&mut self) -> Option<Result<StreamEvent, End>> {
        let (chunk, index) = match self.current.take() {
            Some(current) => current,
            None => match self.next_chunk()? {
                Ok(chunk) => (chunk, 0),
                Err(end) => return Some(Err(end)),
            },
        };
        let event = chunk.events.get(index).cloned();
        self.current = (index + 1 < chunk.events.len()).then_some((chunk, index + 1));
        event.map(Ok)
    }

    fn next_chunk(&self) -> Option<Result<Arc<Chunk>, End>> {
        let mut state = self.log.queues.state.lock();
        let queue = state.queues.get_mut(&self.id)?;
        let Some(chunk) = queue.chunks.pop_front() else {
            return queue.end.take().map(Err);
        };
        let was_full = queue.bytes >= READ_AHEAD;
        queue.bytes -= chunk.bytes;
        queue.stalled_since = None;
        if was_full && queue.bytes < READ_AHEAD {
            self.log.queues.demand.notify_one();
        }
        Some(Ok(chunk))
    }
}

impl Drop for Member {
    fn drop(&mut self) {
        let mut state = self.log.queues.state.lock();
        if let Some(queue) = state.queues.remove(&self.id).filter(Queue::is_reading) {
            queue.reader.task.progress.share_log_with(0);
            state.report_sharing();
        }
    }
}
