//! A tap hands an operator copies of the changes that a pipeline's tasks on this node give to their sink.
//!
//! A task never waits for a listener. Without one, a batch costs it one atomic load. With one, it copies single changes for as
//! long as the listener's allowance of rows and bytes lasts, and only counts the rest. Encoding is left to the listener.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};

use parking_lot::RwLock;
use tailrace_change::{Batch, ControlEvent, TableName};
use tailrace_connector::Format;
use tokio::sync::{OwnedSemaphorePermit, Semaphore, mpsc};

/// Each listener slows the tasks a little, so their number is limited.
pub const MOST_LISTENERS: usize = 8;
/// This many bytes of changes may wait for one listener.
const QUEUE_BYTES: usize = 2 << 20;
const LARGEST_CHANGE_BYTES: usize = 1 << 20;
/// A change is charged this much for its batch and its origin.
const OVERHEAD_BYTES: usize = 1024;

type TableTest = Box<dyn Fn(&TableName) -> bool + Send + Sync>;

#[derive(Default)]
pub struct Tap {
    has_listeners: AtomicBool,
    listeners: RwLock<Vec<Arc<Shared>>>,
}

/// A batch comes from such a task.
#[derive(Clone, Copy)]
pub(crate) struct Sender<'a> {
    pub shard: &'a str,
    pub key_space: &'a str,
    pub format: Option<&'a Arc<dyn Format>>,
}

/// The batch has one change. The format, if there is one, has yet to hide its columns.
pub struct TappedChange {
    pub shard: String,
    pub key_space: String,
    pub batch: Batch,
    pub format: Option<Arc<dyn Format>>,
    _memory: OwnedSemaphorePermit,
}

struct Shared {
    shard: Option<String>,
    wants: TableTest,
    /// The tasks may copy this many more changes.
    allowance: AtomicU64,
    memory: Arc<Semaphore>,
    left_out: AtomicU64,
    changes: mpsc::UnboundedSender<TappedChange>,
}

/// Dropping a listener ends the copying.
pub struct Listener {
    tap: Arc<Tap>,
    shared: Arc<Shared>,
    changes: mpsc::UnboundedReceiver<TappedChange>,
}

impl Tap {
    /// This method returns `None` if the tap has [`MOST_LISTENERS`]. A listener gets nothing until it has an allowance.
    pub fn listen(self: &Arc<Self>, shard: Option<String>, wants: TableTest) -> Option<Listener> {
        let (sender, changes) = mpsc::unbounded_channel();
        let shared = Arc::new(Shared {
            shard,
            wants,
            allowance: AtomicU64::new(0),
            memory: Arc::new(Semaphore::new(QUEUE_BYTES)),
            left_out: AtomicU64::new(0),
            changes: sender,
        });
        let mut listeners = self.listeners.write();
        if listeners.len() >= MOST_LISTENERS {
            return None;
        }
        listeners.push(shared.clone());
        self.has_listeners.store(true, Relaxed);
        Some(Listener {
            tap: self.clone(),
            shared,
            changes,
        })
    }

    #[inline]
    pub(crate) fn offer(&self, sender: Sender, batch: &Batch) {
        if self.has_listeners.load(Relaxed) {
            // The lock is not held while changes are copied, since a new listener would then hold up other tasks.
            let listeners = self.listeners.read().clone();
            for listener in listeners {
                listener.copy(sender, batch);
            }
        }
    }
}

impl Shared {
    fn copy(&self, sender: Sender, batch: &Batch) {
        if self.shard.as_ref().is_some_and(|wanted| wanted != sender.shard) {
            return;
        }
        let mut left_out = 0;
        for (_, event) in &batch.events {
            // Only the sink can read a repair's deletes.
            if let ControlEvent::Stale { table, rows } = event
                && (self.wants)(&table.name)
            {
                left_out += rows.len() as u64;
            }
        }
        let is_wanted = Vec::from_iter(batch.tables.iter().map(|table| (self.wants)(&table.name)));
        let changes = batch.changes.iter();
        let mut wanted = changes.filter(|change| !change.is_repeat && is_wanted[change.table as usize]);
        for change in &mut wanted {
            let allowance = self.allowance.fetch_update(Relaxed, Relaxed, |it| it.checked_sub(1));
            if allowance.is_err() {
                left_out += 1;
                break;
            }
            let Some(memory) = self.reserve(batch.size_of(change)) else {
                left_out += 1;
                continue;
            };
            // The listener may have just gone.
            let _ = self.changes.send(TappedChange {
                shard: sender.shard.to_owned(),
                key_space: sender.key_space.to_owned(),
                batch: batch.excerpt(change),
                format: sender.format.cloned(),
                _memory: memory,
            });
        }
        self.left_out.fetch_add(left_out + wanted.count() as u64, Relaxed);
    }

    fn reserve(&self, bytes: usize) -> Option<OwnedSemaphorePermit> {
        let permits = (bytes <= LARGEST_CHANGE_BYTES).then_some((bytes + OVERHEAD_BYTES) as u32)?;
        self.memory.clone().try_acquire_many_owned(permits).ok()
    }
}

impl Listener {
    /// The tasks may copy this many changes from now on.
    pub fn allow(&self, changes: u64) {
        self.shared.allowance.store(changes, Relaxed);
    }

    pub async fn next(&mut self) -> Option<TappedChange> {
        self.changes.recv().await
    }

    pub fn next_waiting(&mut self) -> Option<TappedChange> {
        self.changes.try_recv().ok()
    }

    /// This method returns how many changes were left out since the last call.
    pub fn take_left_out(&self) -> u64 {
        self.shared.left_out.swap(0, Relaxed)
    }
}

impl Drop for Listener {
    fn drop(&mut self) {
        let mut listeners = self.tap.listeners.write();
        listeners.retain(|other| !Arc::ptr_eq(other, &self.shared));
        self.tap.has_listeners.store(!listeners.is_empty(), Relaxed);
    }
}

#[cfg(test)]
mod tests {
    use tailrace_change::{Change, Column, DataType, Op, TableSchema, Value};

    use super::*;

    const SENDER: Sender = Sender {
        shard: "s1",
        key_space: "s1",
        format: None,
    };

    fn inserts(count: u32, bytes: usize) -> Batch {
        let column = Column {
            name: "v".into(),
            kind: DataType::Text,
            nullable: true,
        };
        let mut batch = Batch::default();
        let table = batch.add_table(&TableSchema::new(TableName::new("d", "t"), vec![column], Vec::new()));
        for row in 0..count {
            batch.add_value(Value::Text(&"x".repeat(bytes)));
            batch.changes.push(Change::new(Op::Insert, table, 0, row));
        }
        batch
    }

    #[test]
    fn a_listener_that_does_not_read_holds_bounded_memory_and_learns_what_it_missed() {
        let tap = Arc::<Tap>::default();
        let mut listener = tap.listen(None, Box::new(|_| true)).unwrap();
        listener.allow(u64::MAX);
        tap.offer(SENDER, &inserts(100, 100_000));
        let held = Vec::from_iter(std::iter::from_fn(|| listener.next_waiting()));
        let bytes: usize = held.iter().map(|change| change.batch.size()).sum();
        assert!((QUEUE_BYTES / 2..=QUEUE_BYTES).contains(&bytes), "{bytes}");
        assert_eq!(held.len() as u64 + listener.take_left_out(), 100);

        drop(held);
        listener.allow(3);
        tap.offer(SENDER, &inserts(1, LARGEST_CHANGE_BYTES));
        tap.offer(SENDER, &inserts(10, 1));
        assert_eq!(std::iter::from_fn(|| listener.next_waiting()).count(), 2);
        assert_eq!(listener.take_left_out(), 9);
    }

    #[test]
    fn listeners_are_limited_and_the_last_to_leave_ends_the_copying() {
        let tap = Arc::<Tap>::default();
        let listeners = Vec::from_iter((0..20).map_while(|_| tap.listen(None, Box::new(|_| true))));
        assert_eq!(listeners.len(), MOST_LISTENERS);
        drop(listeners);
        assert!(!tap.has_listeners.load(Relaxed));
    }
}
