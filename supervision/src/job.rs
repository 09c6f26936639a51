//! This module runs one future as an actor, so that its supervisor learns how it ends.

use std::marker::PhantomData;

use futures_util::future::BoxFuture;
use ractor::{Actor, ActorCell, ActorProcessingErr, ActorRef, SpawnErr, SupervisionEvent};

use crate::catching;

/// This type says why a child has ended.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Exit<E> {
    Finished,
    /// Its supervisor has stopped or killed it.
    Stopped,
    Failed(E),
    /// The log has the panic's message, and `status` has its place.
    Panicked,
}

impl<E: Send + 'static> Exit<E> {
    /// This function returns the child that has ended and why, or `None` for another kind of event. A child that is no
    /// job has either been stopped or has panicked.
    pub fn of(event: SupervisionEvent) -> Option<(ActorCell, Self)> {
        match event {
            SupervisionEvent::ActorTerminated(child, state, _) => {
                let exit = state.and_then(|mut state| state.take::<Self>().ok());
                Some((child, exit.unwrap_or(Self::Stopped)))
            }
            SupervisionEvent::ActorFailed(child, _) => Some((child, Self::Panicked)),
            _ => None,
        }
    }
}

/// This function starts `work` as a child of `supervisor`. Killing the child drops the future, and so does the
/// supervisor's end.
pub async fn spawn_job<E: Send + 'static>(
    supervisor: ActorCell,
    work: impl Future<Output = Result<(), E>> + Send + 'static,
) -> Result<ActorCell, SpawnErr> {
    let (job, _) = Actor::spawn_linked(None, Job(PhantomData), (), supervisor).await?;
    // A job that is gone already has told its supervisor.
    let _ = job.cast(Box::pin(work));
    Ok(job.get_cell())
}

struct Job<E>(PhantomData<fn() -> E>);

impl<E: Send + 'static> Actor for Job<E> {
    type Msg = BoxFuture<'static, Result<(), E>>;
    /// ractor hands the last state to the supervisor.
    type State = Exit<E>;
    type Arguments = ();

    async fn pre_start(&self, _: ActorRef<Self::Msg>, (): ()) -> Result<Exit<E>, ActorProcessingErr> {
        Ok(Exit::Stopped)
    }

    async fn handle(
        &self,
        myself: ActorRef<Self::Msg>,
        work: Self::Msg,
        exit: &mut Exit<E>,
    ) -> Result<(), ActorProcessingErr> {
        *exit = match catching(work).await {
            Some(Ok(())) => Exit::Finished,
            Some(Err(error)) => Exit::Failed(error),
            None => Exit::Panicked,
        };
        myself.stop(None);
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use tokio::sync::mpsc;

    use super::*;

    struct Observer;

    impl Actor for Observer {
        type Msg = ();
        type State = mpsc::UnboundedSender<Exit<u8>>;
        type Arguments = Self::State;

        async fn pre_start(&self, _: ActorRef<()>, exits: Self::State) -> Result<Self::State, ActorProcessingErr> {
            Ok(exits)
        }

        async fn handle_supervisor_evt(
            &self,
            _: ActorRef<()>,
            event: SupervisionEvent,
            exits: &mut Self::State,
        ) -> Result<(), ActorProcessingErr> {
            if let Some((_, exit)) = Exit::of(event) {
                exits.send(exit)?;
            }
            Ok(())
        }
    }

    #[tokio::test]
    async fn a_supervisor_learns_each_way_in_which_a_job_ends() {
        let (sender, mut exits) = mpsc::unbounded_channel();
        let parent = Actor::spawn(None, Observer, sender).await.unwrap().0.get_cell();

        spawn_job::<u8>(parent.clone(), async { Ok(()) }).await.unwrap();
        assert_eq!(exits.recv().await, Some(Exit::Finished));
        spawn_job::<u8>(parent.clone(), async { Err(7) }).await.unwrap();
        assert_eq!(exits.recv().await, Some(Exit::Failed(7)));
        spawn_job::<u8>(parent.clone(), async { panic!("on purpose") })
            .await
            .unwrap();
        assert_eq!(exits.recv().await, Some(Exit::Panicked));
        spawn_job::<u8>(parent, std::future::pending()).await.unwrap().kill();
        assert_eq!(exits.recv().await, Some(Exit::Stopped));
    }
}
