//! After the cut, a write to the wrong server reaches no shard that owns its row. A task looks for such writes for as
//! long as the list of shards says what it replaces.

use std::time::Duration;

use tailrace_change::{Error, ErrorKind};
use tailrace_connector::SuccessionSource;
use tailrace_supervision::Backoff;

use super::Task;

const PAUSES: Backoff = Backoff::new(Duration::from_secs(1), Duration::from_secs(30));
/// A server that takes writes may still be a replica. It counts as cut off if it gets nothing for this long.
const REPLICATION_GRACE: Duration = Duration::from_secs(5);

pub(super) async fn watch(task: &Task, source: &dyn SuccessionSource) -> Error {
    let succession = &task.succession;
    if succession.siblings.is_empty() && succession.predecessors.values().all(|it| it.hosts.is_empty()) {
        return std::future::pending().await;
    }
    let mut pauses = PAUSES;
    loop {
        tokio::time::sleep(pauses.next_pause()).await;
        let hosts = task.context.task_settings.borrow().hosts.clone();
        for (name, predecessor) in &succession.predecessors {
            for former in &predecessor.hosts {
                // A former host is expected to go away.
                if let Ok(Some(written)) = source.written_on(former, &hosts).await
                    && let Some(lost) = never_gets(source, &hosts, &written).await
                {
                    return Error::new(
                        ErrorKind::Rejected,
                        format!("{former} of shard {name} has taken writes that this shard does not get: {lost}"),
                        format!(
                            "Stop the writes to it. Then replicate those transactions to this shard and run `tailrace \
                             restart PIPELINE`; or, if they do not matter, take {name} out of `replaces`."
                        ),
                    );
                }
            }
        }
        warn_of_foreign_write(task, source).await;
    }
}

/// The shard's own rows are not in doubt, so its task goes on.
async fn warn_of_foreign_write(task: &Task, source: &dyn SuccessionSource) {
    let siblings = &task.succession.siblings;
    let taken = task.repair.foreign_write.lock().take();
    let Some(transaction) = taken.filter(|_| !siblings.is_empty()) else {
        return;
    };
    for hosts in siblings {
        if never_gets(source, hosts, &transaction).await.is_none() {
            return;
        }
    }
    task.context.progress.warn_of_event(Error::new(
        ErrorKind::Rejected,
        "rows outside the shard's `where` were written here and reach no other shard, so they are left out",
        format!("Send such writes to the shard that owns the rows. Transaction {transaction} is one of them."),
    ));
}

async fn never_gets(source: &dyn SuccessionSource, hosts: &[String], transactions: &str) -> Option<String> {
    let lacking = source.lacking(hosts, transactions).await.ok()??;
    tokio::time::sleep(REPLICATION_GRACE).await;
    let still = source.lacking(hosts, transactions).await.ok()??;
    (still == lacking).then_some(still)
}
