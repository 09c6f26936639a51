//! This module merges the questions that callers ask at the same time into one request.

use std::collections::{HashMap, HashSet};
use std::hash::Hash;

use parking_lot::Mutex;
use tailrace_change::Result;
use tokio::sync::oneshot;

pub struct Coalescer<K, V> {
    waiting: Mutex<Vec<(K, oneshot::Sender<Result<V>>)>>,
    turn: tokio::sync::Mutex<()>,
}

impl<K, V> Default for Coalescer<K, V> {
    fn default() -> Self {
        Self {
            waiting: Mutex::default(),
            turn: Default::default(),
        }
    }
}

impl<K: Clone + Eq + Hash, V: Clone> Coalescer<K, V> {
    /// The answer comes from a request that starts after this call. `ask_all` must answer at least one key. The others,
    /// and those of a caller that is stopped in its turn, are asked again.
    pub async fn ask<F>(&self, key: K, ask_all: impl Fn(Vec<K>) -> F) -> Result<V>
    where
        F: Future<Output = Result<HashMap<K, V>>>,
    {
        loop {
            let (sender, mut answer) = oneshot::channel();
            self.waiting.lock().push((key.clone(), sender));
            let _turn = self.turn.lock().await;
            match answer.try_recv() {
                Ok(answer) => return answer,
                Err(oneshot::error::TryRecvError::Closed) => continue,
                Err(oneshot::error::TryRecvError::Empty) => {}
            }
            let mut waiting = std::mem::take(&mut *self.waiting.lock());
            waiting.retain(|(_, sender)| !sender.is_closed());
            let mut seen = HashSet::new();
            let keys = waiting.iter().map(|(key, _)| key).filter(|key| seen.insert(*key));
            let keys = keys.cloned().collect();
            let answers = ask_all(keys).await;
            for (key, sender) in waiting {
                let answer = answers.as_ref().map(|all| all.get(&key).cloned()).map_err(Clone::clone);
                if let Some(answer) = answer.transpose() {
                    let _ = sender.send(answer);
                }
            }
            if let Ok(answer) = answer.try_recv() {
                return answer;
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use futures_util::future::join_all;

    use super::*;

    #[tokio::test(start_paused = true)]
    async fn callers_share_requests_and_outlast_one_that_is_stopped() {
        let (coalescer, requests) = (Coalescer::default(), Mutex::new(Vec::new()));
        let at_most_ten = async |keys: Vec<u32>| {
            requests.lock().push(keys.len());
            tokio::time::sleep(Duration::from_secs(1)).await;
            Ok(keys.into_iter().take(10).map(|key| (key, key * 2)).collect())
        };
        let ask = |key| coalescer.ask(key, at_most_ten);
        let stopped = tokio::time::timeout(Duration::from_millis(1500), ask(99));
        let (_, stopped, answers) = tokio::join!(biased; ask(98), stopped, join_all((0..50).map(|n| ask(n % 25))));
        assert!(stopped.is_err());
        assert!(answers.into_iter().map(Result::unwrap).eq((0..50).map(|n| n % 25 * 2)));
        assert_eq!(*requests.lock(), [1, 26, 25, 15, 5]);
    }
}
