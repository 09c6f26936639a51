//! This module decides what follows a panic.
//!
//! A panic ends the node, on whichever thread or task it happens and in a library too, unless it happens within
//! [`contained`] work. So a job that nobody watches cannot die unnoticed. Either way it is kept for `tailrace status`.

use std::{
    collections::BTreeMap,
    fs,
    panic::{self, AssertUnwindSafe},
    path::{Path, PathBuf},
    sync::{LazyLock, Once},
    time::{Duration, SystemTime},
};

use futures_util::FutureExt;
use parking_lot::Mutex;
use tokio::sync::watch;

/// This file in the data folder tells the next start where the node panicked.
const LAST_PANIC: &str = "last-panic";
const SHOWN_FOR: Duration = Duration::from_secs(24 * 3600);

tokio::task_local! {
    static CONTAINED: bool;
}

static RECORD: Mutex<Record> = Mutex::new(Record {
    file: None,
    panics: BTreeMap::new(),
});
static FATAL: LazyLock<watch::Sender<Option<String>>> = LazyLock::new(watch::Sender::default);

struct Record {
    file: Option<PathBuf>,
    /// The key is the place, and whether the panics ended the node.
    panics: BTreeMap<(String, bool), Panics>,
}

/// This record counts the panics at one place. Their messages may quote a row, so only the log has those.
#[derive(Clone, Debug)]
pub struct Panics {
    /// The place is a file and a line.
    pub place: String,
    pub ended_node: bool,
    pub count: u64,
    pub last: SystemTime,
}

impl Panics {
    pub fn age(&self) -> Duration {
        self.last.elapsed().unwrap_or_default()
    }
}

/// This function begins to supervise this process, as the node of that data folder.
pub fn start(data_dir: &Path) {
    let file = data_dir.join(LAST_PANIC);
    let earlier = read_last_panic(&file).map(|it| ((it.place.clone(), true), it));
    *RECORD.lock() = Record {
        file: Some(file),
        panics: earlier.into_iter().collect(),
    };
    FATAL.send_replace(None);

    static HOOK: Once = Once::new();
    HOOK.call_once(|| {
        let print = panic::take_hook();
        panic::set_hook(Box::new(move |panic| {
            print(panic);
            record_panic(panic.location().map_or("an unknown place".to_owned(), |it| {
                format!("{}:{}", it.file(), it.line())
            }));
        }));
    });
}

fn read_last_panic(file: &Path) -> Option<Panics> {
    let (place, last) = (
        fs::read_to_string(file).ok()?,
        fs::metadata(file).ok()?.modified().ok()?,
    );
    Some(Panics {
        place,
        ended_node: true,
        count: 1,
        last,
    })
}

fn record_panic(place: String) {
    let ended_node = !CONTAINED.try_with(|is_contained| *is_contained).unwrap_or(false);
    let last = SystemTime::now();
    let mut record = RECORD.lock();
    let first = Panics {
        place: place.clone(),
        ended_node,
        count: 0,
        last,
    };
    let panics = record.panics.entry((place.clone(), ended_node)).or_insert(first);
    panics.count += 1;
    panics.last = last;

    // Later panics are likely to follow from the first.
    if ended_node && FATAL.borrow().is_none() {
        // The node must end even if its disk is full.
        if let Some(file) = &record.file {
            let _ = fs::write(file, &place);
        }
        FATAL.send_replace(Some(place));
    }
}

/// This function resolves to the place of a panic that the node must not outlive.
pub async fn fatal_panic() -> String {
    let mut fatal = FATAL.subscribe();
    let place = fatal
        .wait_for(Option::is_some)
        .await
        .ok()
        .and_then(|place| place.clone());
    place.unwrap_or_default()
}

/// This function returns the panics of the last day.
pub fn recent_panics() -> Vec<Panics> {
    RECORD
        .lock()
        .panics
        .values()
        .filter(|it| it.age() < SHOWN_FOR)
        .cloned()
        .collect()
}

/// This function lets the node outlive a panic in `work`, though not in tasks that it spawns. The panic still unwinds,
/// and whoever catches it or joins the task must fail or restart what it cut short.
pub fn contained<F: Future>(work: F) -> impl Future<Output = F::Output> {
    CONTAINED.scope(true, work)
}

/// This function makes a panic in `work` end the node, even within [`contained`] work such as a supervised job.
pub fn uncontained<F: Future>(work: F) -> impl Future<Output = F::Output> {
    CONTAINED.scope(false, work)
}

/// This function does what [`contained`] does, for work that blocks.
pub fn contained_blocking<T>(work: impl FnOnce() -> T) -> T {
    CONTAINED.sync_scope(true, work)
}

/// This function gives `None` if the work panics.
pub fn catching<F: Future>(work: F) -> impl Future<Output = Option<F::Output>> {
    AssertUnwindSafe(contained(work)).catch_unwind().map(Result::ok)
}
