//! openraft's tokio runtime, with more patience for calls, and with random numbers that the simulation can seed.

use std::time::Duration;

use openraft::{AsyncRuntime, OptionalSend, TokioRuntime as Tokio, async_runtime::TokioOneShotSender};
use rand08::{SeedableRng, rngs::StdRng};
use tokio::{
    sync::oneshot,
    task::{JoinError, JoinHandle},
    time::{Instant, Sleep, Timeout, error::Elapsed},
};

/// openraft gives a call one heartbeat interval, and has no setting for it. On a busy machine all take longer, so no
/// quorum would be confirmed and every lease would lapse. A late answer proves as much as a prompt one.
const SHORTEST_TIMEOUT: Duration = Duration::from_secs(1);

#[derive(Debug, Default, PartialEq, Eq)]
pub struct Runtime;

impl AsyncRuntime for Runtime {
    type JoinError = JoinError;
    type JoinHandle<T: OptionalSend + 'static> = JoinHandle<T>;
    type Sleep = Sleep;
    type Instant = Instant;
    type TimeoutError = Elapsed;
    type Timeout<R, T: Future<Output = R> + OptionalSend> = Timeout<T>;
    type ThreadLocalRng = StdRng;
    type OneshotSender<T: OptionalSend> = TokioOneShotSender<T>;
    type OneshotReceiver<T: OptionalSend> = oneshot::Receiver<T>;
    type OneshotReceiverError = oneshot::error::RecvError;

    fn thread_rng() -> StdRng {
        StdRng::seed_from_u64(rand::random())
    }

    fn spawn<T: Future<Output: OptionalSend + 'static> + OptionalSend + 'static>(future: T) -> JoinHandle<T::Output> {
        Tokio::spawn(future)
    }

    fn sleep(duration: Duration) -> Sleep {
        Tokio::sleep(duration)
    }

    fn sleep_until(deadline: Instant) -> Sleep {
        Tokio::sleep_until(deadline)
    }

    fn timeout<R, F: Future<Output = R> + OptionalSend>(duration: Duration, future: F) -> Timeout<F> {
        Tokio::timeout(duration.max(SHORTEST_TIMEOUT), future)
    }

    fn timeout_at<R, F: Future<Output = R> + OptionalSend>(deadline: Instant, future: F) -> Timeout<F> {
        Tokio::timeout_at(deadline, future)
    }

    fn is_panic(error: &JoinError) -> bool {
        Tokio::is_panic(error)
    }

    fn oneshot<T: OptionalSend>() -> (TokioOneShotSender<T>, oneshot::Receiver<T>) {
        Tokio::oneshot()
    }
}
