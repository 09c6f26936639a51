//! The pump reads a shared log's connection at the pace of its fastest task, and sends away those that fall behind.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use tailrace_connector::MemoryQuota;
use tokio::sync::oneshot;
use tokio::time::Instant;

use super::chunk::{self, Chunk};
use super::log::{End, Handover, Member, Queue, Queues, READ_AHEAD, Reader, Role, SharedLog};
use crate::binlog::FILL_DELAY;
use crate::binlog::connection::Connection;
use crate::binlog::cursor::Cursor;
use crate::binlog::stream::Failure;
use crate::executed_set::ExecutedSet;

/// A queue may always hold the first size. It may hold up to the second while the node's memory budget has room.
const LEAST_LAG: usize = 4 * READ_AHEAD;
pub const MOST_LAG: usize = 8 << 20;
/// A server keeps a file from being purged only for a connection that reads it, so a stalled task soon needs its own.
pub const LONGEST_STALL: Duration = Duration::from_secs(10);

pub struct Pump {
    queues: Arc<Queues>,
    cursor: Cursor,
    /// The chunks count against a quota of their own. A task that waits for memory could not give them back.
    memory: Arc<MemoryQuota>,
    log_dropped: Option<oneshot::Receiver<()>>,
}

impl Pump {
    /// This function makes a log whose first member is the task at `cursor`.
    pub fn new(reader: &Arc<Reader>, cursor: &Cursor, left_out: Option<ExecutedSet>) -> (Member, Self) {
        let (queues, (keeps_pump, log_dropped)) = (Arc::<Queues>::default(), oneshot::channel());
        let log = Arc::new(SharedLog {
            queues: queues.clone(),
            left_out,
            _keeps_pump: keeps_pump,
        });
        queues.state.lock().cursor = cursor.clone();
        let member = log.subscribe(&mut queues.state.lock(), reader);
        member.begin_reading();
        let pump = Self {
            queues,
            cursor: cursor.clone(),
            memory: reader.task.memory.sibling(),
            log_dropped: Some(log_dropped),
        };
        (member, pump)
    }

    pub fn spawn(mut self, connection: Connection) {
        let Some(log_dropped) = self.log_dropped.take() else {
            return;
        };
        tokio::spawn(tailrace_supervision::contained(async move {
            tokio::select! {
                biased;
                _ = log_dropped => {}
                () = self.run(connection) => {}
            }
        }));
    }

    async fn run(&mut self, mut connection: Connection) {
        loop {
            while !self.has_demand() {
                self.queues.demand.notified().await;
            }
            connection = match self.hand_over_if_alone(connection) {
                Some(connection) => connection,
                None => return,
            };
            if let Err(failure) = self.read_chunk(&mut connection).await {
                return self.fail(failure);
            }
        }
    }

    fn has_demand(&self) -> bool {
        self.queues.state.lock().reading().any(|queue| queue.bytes < READ_AHEAD)
    }

    /// This method returns the connection if it is still the log's.
    fn hand_over_if_alone(&self, connection: Connection) -> Option<Connection> {
        let state = &mut *self.queues.state.lock();
        let is_last = state.queues.len() == 1;
        let Some(queue) = (state.queues.values_mut().next()).filter(|queue| is_last && queue.role == Role::Alone)
        else {
            return Some(connection);
        };
        let (hand, handover) = oneshot::channel();
        // The receiver is still here, so this cannot fail.
        let _ = hand.send(Ok((connection, self.cursor.clone())));
        queue.end(usize::MAX, Some(End::Left(handover)));
        state.is_closed = true;
        None
    }

    /// The events before a failure are handed on all the same.
    async fn read_chunk(&mut self, connection: &mut Connection) -> Result<(), Failure> {
        let (start, mut events, mut bytes) = (self.cursor.clone(), Vec::new(), 0);
        let mut next = Some(Ok(connection.wait().await?));
        while let Some(Ok(event)) = next {
            self.cursor.advance(event.clone());
            bytes += chunk::memory_of(&event);
            events.push(event);
            next = if bytes < chunk::FULL { connection.ready() } else { None };
        }
        self.publish(Chunk::new(start, events, &self.memory).into());
        next.transpose()?;
        // The socket also seems dry once the pump has used up its turn on the thread.
        if bytes < chunk::FULL && tokio::task::coop::has_budget_remaining() {
            tokio::time::sleep(FILL_DELAY).await;
        }
        Ok(())
    }

    fn publish(&self, chunk: Arc<Chunk>) {
        let mut state = self.queues.state.lock();
        let shortest = state.reading().map(|queue| queue.bytes).min().unwrap_or(0);
        let most_bytes = if self.memory.admits(0) { MOST_LAG } else { LEAST_LAG };
        let (now, mut has_lost_tasks) = (Instant::now(), false);
        for queue in state.queues.values_mut().filter(|queue| queue.role != Role::Ended) {
            if queue.bytes > shortest {
                let stalled_for = now - *queue.stalled_since.get_or_insert(now);
                if (queue.bytes > most_bytes || stalled_for > LONGEST_STALL) && send_away(queue) {
                    has_lost_tasks = true;
                    continue;
                }
            }
            queue.push(&chunk);
        }
        state.cursor.clone_from(&self.cursor);
        if has_lost_tasks {
            state.report_sharing();
        }
    }

    /// Each task meets the failure as it would on a connection of its own, after the events that came before it.
    fn fail(&self, failure: Failure) {
        let (mut state, failure) = (self.queues.state.lock(), Arc::new(failure));
        state.is_closed = true;
        for queue in state.queues.values_mut().filter(|queue| queue.role != Role::Ended) {
            let kept = if queue.is_reading() { usize::MAX } else { 0 };
            queue.end(kept, Some(End::Failed(failure.clone())));
        }
    }
}

impl Drop for Pump {
    /// Even after a panic, no task may be left waiting.
    fn drop(&mut self) {
        let error = io::Error::other("the reader of the shared connection has stopped");
        self.fail(Failure::Connection(error.into()));
    }
}

/// This function frees a queue, and has a connection made in its place. It returns false if that must wait for a chunk.
fn send_away(queue: &mut Queue) -> bool {
    if !queue.is_reading() {
        queue.end(0, None);
        return true;
    }
    // The new connection must be able to tell that it reads the same file.
    let mut chunks = queue.chunks.iter().enumerate();
    let Some((kept, first_lost)) = chunks.find(|(_, chunk)| chunk.start.file_began.is_some()) else {
        return false;
    };
    let handover = connect(queue.reader.clone(), first_lost.start.clone());
    queue.end(kept, Some(End::Left(handover)));
    true
}

/// The task may be waiting for its sink, so the connection is made for it.
fn connect(reader: Arc<Reader>, cursor: Cursor) -> Handover {
    let (mut hand, handover) = oneshot::channel();
    tokio::spawn(tailrace_supervision::contained(async move {
        let Reader {
            task,
            host,
            identity,
            span,
        } = &*reader;
        tracing::info!(
            parent: span,
            "{}: the task has fallen behind the others that read this binlog, and goes on alone at {}",
            host.address,
            cursor.log_position
        );
        let connecting = async {
            let _turn = task.turn_to_connect().await;
            Connection::resume(host, identity, &cursor, &task.spill_dir).await
        };
        tokio::select! {
            connected = connecting => drop(hand.send(connected)),
            () = hand.closed() => {}
        }
    }));
    handover
}
