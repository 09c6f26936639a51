//! The network carries messages between hosts, late or not at all. As with TCP, a pipe keeps its order and loses
//! nothing in the middle: over a link that is cut it stalls, and then either resumes or breaks.

use std::{
    collections::BTreeMap,
    hash::{DefaultHasher, Hash, Hasher},
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicU64, Ordering::Relaxed},
    },
};

use parking_lot::Mutex;
use tokio::sync::mpsc;

/// The world counts its time in milliseconds.
pub type Millis = u64;

/// A path is one direction of one call.
#[derive(Clone, Copy, Debug, Hash)]
pub struct Path {
    pub from: usize,
    pub to: usize,
    pub is_reply: bool,
}

pub enum LinkFault {
    Cut,
    /// Each message is delayed by up to this long.
    Delay(Millis),
    /// Pipes that are opened meanwhile stay this slow, so later ones overtake them.
    Lag(Millis),
}

struct Rule {
    applies: Box<dyn Fn(Path) -> bool + Send>,
    harm: LinkFault,
}

struct Packet {
    path: Path,
    /// The packets of a pipe share this flag.
    is_broken: Arc<AtomicBool>,
    /// The function is told whether the pipe is still whole, and returns whether anyone was listening.
    arrive: Box<dyn FnOnce(bool) -> bool + Send>,
}

#[derive(Default)]
struct Wires {
    now: Millis,
    sent: u64,
    bytes: usize,
    /// The packets are sorted by when they are due, and then in the order sent.
    under_way: BTreeMap<(Millis, u64), Packet>,
    stalled: Vec<(u64, Packet)>,
    rules: BTreeMap<u64, Rule>,
    last_rule: u64,
    digest: DefaultHasher,
}

impl Wires {
    fn harms(&self, path: Path) -> impl Iterator<Item = &LinkFault> {
        self.rules
            .values()
            .filter(move |rule| (rule.applies)(path))
            .map(|rule| &rule.harm)
    }

    fn is_cut(&self, path: Path) -> bool {
        self.harms(path).any(|harm| matches!(harm, LinkFault::Cut))
    }

    fn latency(&self, path: Path) -> Millis {
        let longest = self
            .harms(path)
            .map(|harm| {
                if let LinkFault::Delay(longest) = harm {
                    *longest
                } else {
                    0
                }
            })
            .max();
        rand::random_range(1..=longest.unwrap_or(0).max(4))
    }

    fn lag(&self, path: Path) -> Millis {
        self.harms(path)
            .map(|harm| if let LinkFault::Lag(lag) = harm { *lag } else { 0 })
            .sum()
    }
}

#[derive(Clone, Default)]
pub struct Network(Arc<Mutex<Wires>>);

impl Network {
    /// This method returns the number by which to lift it.
    pub fn harm(&self, harm: LinkFault, applies: impl Fn(Path) -> bool + Send + 'static) -> u64 {
        let wires = &mut *self.0.lock();
        wires.last_rule += 1;
        wires.rules.insert(
            wires.last_rule,
            Rule {
                applies: Box::new(applies),
                harm,
            },
        );
        wires.last_rule
    }

    /// What had stalled arrives now, unless its pipes break.
    pub fn lift(&self, rule: u64, breaks_pipes: bool) {
        let wires = &mut *self.0.lock();
        wires.rules.remove(&rule);
        for (number, packet) in std::mem::take(&mut wires.stalled) {
            if breaks_pipes && !wires.is_cut(packet.path) {
                packet.is_broken.store(true, Relaxed);
            }
            wires.under_way.insert((wires.now, number), packet);
        }
    }

    pub fn next_due(&self) -> Option<Millis> {
        self.0.lock().under_way.first_key_value().map(|((due, _), _)| *due)
    }

    /// This method returns the hosts that have something to do.
    pub fn advance_to(&self, now: Millis) -> Vec<usize> {
        let mut due = Vec::new();
        {
            let wires = &mut *self.0.lock();
            wires.now = now;
            while let Some(first) = wires.under_way.first_entry().filter(|first| first.key().0 <= now) {
                let ((_, number), packet) = first.remove_entry();
                if wires.is_cut(packet.path) {
                    wires.stalled.push((number, packet));
                } else {
                    (now, number, packet.path).hash(&mut wires.digest);
                    due.push(packet);
                }
            }
        }
        // The packets arrive outside the lock, since an arrival may send.
        due.into_iter()
            .filter_map(|it| (it.arrive)(!it.is_broken.load(Relaxed)).then_some(it.path.to))
            .collect()
    }

    /// This method returns how many messages were sent, and a hash of when and where each arrived.
    pub fn digest(&self) -> (u64, u64) {
        let wires = self.0.lock();
        (wires.sent, wires.digest.finish())
    }

    /// This method returns the size of all requests and replies so far.
    pub fn bytes(&self) -> usize {
        self.0.lock().bytes
    }

    pub fn pipe<T: Send + 'static>(&self, path: Path) -> (Pipe<T>, mpsc::UnboundedReceiver<Option<T>>) {
        let (inbox, received) = mpsc::unbounded_channel();
        let (last_sent, last_due, is_broken) = (AtomicU64::new(Millis::MAX), AtomicU64::new(0), Arc::default());
        let lag = self.0.lock().lag(path);
        (
            Pipe {
                network: self.clone(),
                path,
                lag,
                last_sent,
                last_due,
                is_broken,
                inbox,
            },
            received,
        )
    }
}

/// A pipe's receiver gets `None` when the pipe is dropped or breaks.
pub struct Pipe<T: Send + 'static> {
    network: Network,
    path: Path,
    lag: Millis,
    last_sent: AtomicU64,
    last_due: AtomicU64,
    is_broken: Arc<AtomicBool>,
    inbox: mpsc::UnboundedSender<Option<T>>,
}

impl<T: Send + 'static> Pipe<T> {
    pub fn send(&self, item: T) {
        self.deliver(Some(item));
    }

    pub fn count(&self, bytes: usize) {
        self.network.0.lock().bytes += bytes;
    }

    fn deliver(&self, item: Option<T>) {
        let inbox = self.inbox.clone();
        self.on_arrival(move |is_whole| inbox.send(item.filter(|_| is_whole)).is_ok());
    }

    /// This method runs `arrive` at the far end, in its turn among the items.
    pub fn on_arrival(&self, arrive: impl FnOnce(bool) -> bool + Send + 'static) {
        let wires = &mut *self.network.0.lock();
        // What is sent together travels together.
        if self.last_sent.swap(wires.now, Relaxed) != wires.now || self.last_due.load(Relaxed) <= wires.now {
            self.last_due
                .fetch_max(wires.now + self.lag + wires.latency(self.path), Relaxed);
        }
        wires.sent += 1;
        let packet = Packet {
            path: self.path,
            is_broken: self.is_broken.clone(),
            arrive: Box::new(arrive),
        };
        wires
            .under_way
            .insert((self.last_due.load(Relaxed), wires.sent), packet);
    }
}

impl<T: Send + 'static> Drop for Pipe<T> {
    fn drop(&mut self) {
        if !self.inbox.is_closed() {
            self.deliver(None);
        }
    }
}
