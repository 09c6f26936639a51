//! Starts a task's two actors, and decides what follows when either ends: both go, the sink settles, and then the task
//! stops, fails, or starts again from its checkpoint.

use std::sync::Arc;
use std::time::{Duration, Instant};

use ractor::{Actor, ActorCell, ActorProcessingErr, ActorRef, SupervisionEvent};
use tailrace_change::{Error, asks_to_copy_again};
use tailrace_connector::BatchSender;
use tokio::sync::oneshot;

use super::Task;
use super::actors::{Apply, Capture};

const FIRST_BACKOFF: Duration = Duration::from_millis(50);
/// Short enough to notice a promoted replica within seconds.
const LONGEST_BACKOFF: Duration = Duration::from_secs(3);
/// An attempt that lasted this long starts the backoff anew.
const STEADY: Duration = Duration::from_secs(15);
/// How long apply may take over the batches that capture left it.
const DRAIN: Duration = Duration::from_secs(5);
/// How long a stop waits for the cluster to record the task's progress. Otherwise its next start does that.
const LAST_RECORD: Duration = Duration::from_secs(1);

pub struct Supervisor;

pub enum Control {
    Start,
    /// Checkpoint what has been read, and end.
    Stop,
}

pub struct State {
    task: Arc<Task>,
    capture: Option<ActorCell>,
    apply: Option<ActorCell>,
    started: Instant,
    backoff: Duration,
    is_stopping: bool,
}

impl Actor for Supervisor {
    type Msg = Control;
    type State = State;
    type Arguments = Arc<Task>;

    async fn pre_start(&self, myself: ActorRef<Control>, task: Arc<Task>) -> Result<State, ActorProcessingErr> {
        myself.cast(Control::Start)?;
        Ok(State {
            task,
            capture: None,
            apply: None,
            started: Instant::now(),
            backoff: FIRST_BACKOFF,
            is_stopping: false,
        })
    }

    async fn handle(
        &self,
        myself: ActorRef<Control>,
        control: Control,
        state: &mut State,
    ) -> Result<(), ActorProcessingErr> {
        match control {
            Control::Start if state.is_stopping => {}
            Control::Start => state.start(&myself).await?,
            Control::Stop => {
                state.is_stopping = true;
                state.capture.iter().for_each(ActorCell::kill);
                if state.is_idle() {
                    myself.stop(None);
                }
            }
        }
        Ok(())
    }

    async fn handle_supervisor_evt(
        &self,
        myself: ActorRef<Control>,
        event: SupervisionEvent,
        state: &mut State,
    ) -> Result<(), ActorProcessingErr> {
        let ended = match event {
            SupervisionEvent::ActorTerminated(ended, ..) => ended,
            SupervisionEvent::ActorFailed(ended, error) => {
                let defect = |panic| Error::passing(format!("a defect in Tailrace: {panic}"), "Please report it.");
                state.task.health.note(error.downcast().map_or_else(defect, |error| *error));
                ended
            }
            _ => return Ok(()),
        };
        for child in [&mut state.capture, &mut state.apply] {
            child.take_if(|child| child.get_id() == ended.get_id());
        }
        match (&state.capture, state.apply.clone()) {
            (Some(capture), _) => capture.kill(),
            (None, Some(apply)) => drop(ractor::time::kill_after(DRAIN, apply)),
            (None, None) => state.conclude(&myself).await,
        }
        Ok(())
    }
}

impl State {
    fn is_idle(&self) -> bool {
        self.capture.is_none() && self.apply.is_none()
    }

    async fn start(&mut self, myself: &ActorRef<Control>) -> Result<(), ActorProcessingErr> {
        let (sender, batches) = BatchSender::new(self.task.context.clone());
        let scans = sender.scans.clone();
        let (position, start) = oneshot::channel();
        let (capture, _) = Actor::spawn_linked(None, Capture, self.task.clone(), myself.get_cell()).await?;
        let (apply, _) = Actor::spawn_linked(None, Apply, self.task.clone(), myself.get_cell()).await?;
        // A child that is already gone has told its supervisor.
        let _ = (capture.cast((sender, start)).is_ok(), apply.cast((batches, scans, position)).is_ok());
        (self.capture, self.apply, self.started) = (Some(capture.get_cell()), Some(apply.get_cell()), Instant::now());
        Ok(())
    }

    async fn conclude(&mut self, myself: &ActorRef<Control>) {
        let task = &self.task;
        task.sink.drain().await;
        task.context.progress.disconnected();
        let _ = tokio::time::timeout(LAST_RECORD, super::record::update(task)).await;
        if self.is_stopping {
            return myself.stop(None);
        }
        let reading = task.context.progress.read();
        let is_gap = |error: &Error| error.is_fatal() && asks_to_copy_again(&error.fix);
        if let Some(error) = task.health.dismiss_if(|error| is_gap(error) && task.record.leave_log(&reading)) {
            task.span().in_scope(|| tracing::warn!("the copy follows the log from now on, since {error}"));
            myself.send_after(Duration::ZERO, || Control::Start);
            return;
        }
        let (error, is_news) = task.health.conclude(reading.signed);
        let (_named, fix) = (task.span().entered(), super::spell_out(&error.fix, &task.key));
        if error.is_fatal() {
            return tracing::error!("stopped: {error}. Fix: {fix}");
        }
        if is_news {
            tracing::warn!("retrying: {error}. {fix}");
        }
        if self.started.elapsed() > STEADY {
            self.backoff = FIRST_BACKOFF;
        }
        // Tasks that failed together should not all come back together.
        myself.send_after(self.backoff.mul_f64(rand::random_range(0.5..1.0)), || Control::Start);
        self.backoff = (self.backoff * 2).min(LONGEST_BACKOFF);
    }
}
