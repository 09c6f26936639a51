//! One tokio task owns a producer and commits the deliveries of a pipeline's tasks. It ends at the first failure.

use std::sync::Arc;
use std::time::Duration;

use tailrace_change::{Error, Result};
use tailrace_connector::{CoordinatorClient, first_failure};
use tailrace_supervision::contained;
use tokio::sync::{mpsc, oneshot, watch};

use crate::chunk::Delivery;
use crate::commit_loop::{Command, CommitLoop};
use crate::producer::Producer;
use crate::topic::Topic;
use crate::topic_monitor::{WatchedTopics, watch_topics};
use crate::topics::Topics;

const LONGEST_ABORT: Duration = Duration::from_millis(500);

/// This is a handle to the task. Its queue needs no bound of its own, since each delivery holds a part of the memory
/// budget.
#[derive(Clone)]
pub struct Transactions {
    pub cluster_id: Arc<str>,
    pub watched: Arc<WatchedTopics>,
    commands: mpsc::UnboundedSender<Command>,
    failure: watch::Receiver<Option<Error>>,
}

impl Transactions {
    pub async fn start(
        Producer {
            mut transactional,
            client,
        }: Producer,
        checkpoint_topic: Arc<Topic>,
        coordinator: Arc<dyn CoordinatorClient>,
        topics: Arc<Topics>,
    ) -> Result<Self> {
        let cluster_id = client.client.cluster_id().await;
        let cluster_id =
            cluster_id.map_err(|error| topics.clients.explain_producer("learn the cluster's id", &error))?;
        let (commands, mut queue) = mpsc::unbounded_channel();
        let (announce, failure) = watch::channel(None);
        let handle = Self {
            cluster_id: cluster_id.into(),
            watched: Arc::default(),
            commands,
            failure,
        };
        let watched = handle.watched.clone();
        let commit_loop = CommitLoop::new(client.clone(), checkpoint_topic, coordinator, topics.clone());
        tokio::spawn(contained(async move {
            let outcome = tokio::select! {
                outcome = commit_loop.run(&mut queue, &mut transactional) => outcome,
                error = watch_topics(&watched, &client.client) => Err(error),
            };
            if let Err(error) = outcome {
                topics.clients.discard_producer_client();
                announce.send_replace(Some(error));
                // Whether the abort works matters only to readers.
                let _ = tokio::time::timeout(LONGEST_ABORT, transactional.abort()).await;
            }
            // Those who wait for a drain may go on only once the producer is gone.
            drop(queue);
        }));
        Ok(handle)
    }

    /// If the task has ended, the delivery is dropped without an ack and [`Self::failure`] says why.
    pub fn deliver(&self, delivery: Delivery) {
        let _ = self.commands.send(Command::Deliver(delivery.into()));
    }

    /// This method returns once all earlier deliveries are committed, or the producer is gone.
    pub async fn drain(&self) {
        let (done, drained) = oneshot::channel();
        let _ = self.commands.send(Command::Drain(done));
        if drained.await.is_err() {
            self.commands.closed().await;
        }
    }

    pub fn has_failed(&self) -> bool {
        self.failure.borrow().is_some() || self.failure.has_changed().is_err()
    }

    pub async fn failure(&self) -> Error {
        first_failure(self.failure.clone()).await
    }
}
