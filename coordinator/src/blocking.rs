//! All work that would block a runtime's thread goes through this module, so that the simulation can put it in order.
//! Each caller treats a panic in the work as its failure.

use tailrace_supervision::contained_blocking;
use tokio::{
    runtime::Handle,
    task::{JoinError, JoinHandle},
};

pub(crate) fn spawn<T: Send + 'static>(work: impl FnOnce() -> T + Send + 'static) -> JoinHandle<T> {
    let work = move || contained_blocking(work);
    #[cfg(test)]
    if let Some(delay) = crate::simulation::blocking_delay() {
        return tokio::spawn(async move {
            tokio::time::sleep(delay).await;
            work()
        });
    }
    tokio::task::spawn_blocking(work)
}

/// A new thread inherits the priority of the one that makes it, so the other runtime starts the work itself.
pub(crate) async fn spawn_on<T: Send + 'static>(
    runtime: &Handle,
    work: impl FnOnce() -> T + Send + 'static,
) -> Result<T, JoinError> {
    runtime.spawn(async { spawn(work).await }).await?
}
