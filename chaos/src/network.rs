//! This module has every connection that a node makes, relayed under the rules of the moment.
//!
//! Servers listen on 127.0.0.1. A node's shim sends its connections to the same port at an address of the node's own,
//! where a proxy listens; so the proxy knows both ends, and no server or pipeline needs a special setting.

use std::net::Ipv4Addr;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

use testbed::wait::block_on;
use tokio::io::{self, AsyncReadExt, AsyncWriteExt};
use tokio::net::tcp::{OwnedReadHalf, OwnedWriteHalf};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::{mpsc, watch};
use tokio::time::{Instant, sleep_until};

const END_TRANSACTION: [u8; 2] = 26_i16.to_be_bytes();

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Party {
    Node(usize),
    Database,
    Broker,
    Stream,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Effect {
    /// Bytes wait until the rule is lifted, as TCP's retries make them.
    Hold,
    Delay(Duration),
    /// A connection that carries anything falls silent for good, as when a NAT forgets it.
    Swallow,
    /// Connections are closed.
    Reset,
    /// Kafka gets a commit, and the connection closes before the reply.
    LoseCommitReply,
    /// The connection closes, and Kafka gets the commit only when the rule is lifted.
    DelayCommit,
}

/// This is what happens to bytes that go from one party to another, whichever of them made the connection.
pub struct Rule {
    effect: Effect,
    routes: Vec<(Party, Party)>,
    hits: AtomicUsize,
    is_catching: AtomicBool,
}

#[derive(Clone, Default)]
pub struct Network {
    rules: watch::Sender<Vec<Arc<Rule>>>,
}

/// This type lifts its rule when dropped.
pub struct Imposed {
    network: Network,
    rule: Arc<Rule>,
}

pub fn gateway(node: usize) -> Ipv4Addr {
    Ipv4Addr::new(127, 0, 1, node as u8 + 1)
}

impl Network {
    /// This method lets a node reach the server at a port of 127.0.0.1.
    pub fn connect(&self, node: usize, server: Party, port: u16) {
        let network = self.clone();
        block_on(async move {
            let listener = TcpListener::bind((gateway(node), port))
                .await
                .expect("the port is free on all of loopback");
            tokio::spawn(async move {
                while let Ok((client, _)) = listener.accept().await {
                    tokio::spawn(network.clone().relay(client, Party::Node(node), server, port));
                }
            });
        });
    }

    pub fn impose(&self, effect: Effect, routes: Vec<(Party, Party)>) -> Imposed {
        let rule = Arc::new(Rule {
            effect,
            routes,
            hits: 0.into(),
            is_catching: true.into(),
        });
        self.rules.send_modify(|rules| rules.push(rule.clone()));
        Imposed {
            network: self.clone(),
            rule,
        }
    }

    async fn relay(self, client: TcpStream, node: Party, server: Party, port: u16) -> io::Result<()> {
        let upstream = TcpStream::connect((Ipv4Addr::LOCALHOST, port)).await?;
        client.set_nodelay(true).and(upstream.set_nodelay(true))?;
        let ((from_client, to_client), (from_server, to_server)) = (client.into_split(), upstream.into_split());
        let is_cut = watch::Sender::new(false);
        let up = Flow {
            network: self.clone(),
            route: (node, server),
            is_cut: is_cut.clone(),
        };
        let down = Flow {
            network: self,
            route: (server, node),
            is_cut: is_cut.clone(),
        };
        let mut cut = is_cut.subscribe();
        tokio::join!(up.carry(from_client, to_server), async {
            tokio::select! {
                biased;
                _ = cut.wait_for(|is_cut| *is_cut) => {}
                () = down.carry(from_server, to_client) => {}
            }
        });
        Ok(())
    }
}

impl Imposed {
    /// This function returns how often the rule has caught something.
    pub fn hits(&self) -> usize {
        self.rule.hits.load(Relaxed)
    }

    /// What it holds stays held.
    pub fn catch_no_more(&self) {
        self.rule.is_catching.store(false, Relaxed);
    }
}

impl Drop for Imposed {
    fn drop(&mut self) {
        self.network
            .rules
            .send_modify(|rules| rules.retain(|rule| !Arc::ptr_eq(rule, &self.rule)));
    }
}

/// This is one direction of a connection.
struct Flow {
    network: Network,
    route: (Party, Party),
    /// The relay closes the node's end.
    is_cut: watch::Sender<bool>,
}

impl Flow {
    async fn carry(&self, mut from: OwnedReadHalf, mut to: OwnedWriteHalf) {
        // The queue is what lets a delay slow each byte without slowing the rate.
        let (sender, mut queue) = mpsc::channel(256);
        let receive = async {
            loop {
                // An empty chunk is the end of the stream, and meets the same faults as the rest.
                let chunk = self.next_chunk(&mut from).await.unwrap_or_default();
                let is_last = chunk.is_empty();
                if sender.send((Instant::now(), chunk)).await.is_err() || is_last {
                    return std::future::pending().await;
                }
            }
        };
        let deliver = async {
            while let Some((sent, chunk)) = queue.recv().await {
                if !self.lets_pass(sent, &chunk).await || chunk.is_empty() || to.write_all(&chunk).await.is_err() {
                    return;
                }
                if *self.is_cut.borrow() {
                    // Kafka drops what it has not read when a connection closes.
                    return tokio::time::sleep(Duration::from_secs(1)).await;
                }
            }
        };
        tokio::select! {
            () = receive => {}
            () = deliver => {}
        }
    }

    /// Requests to Kafka are taken whole, so that a commit can be told from the rest.
    async fn next_chunk(&self, from: &mut OwnedReadHalf) -> io::Result<Vec<u8>> {
        if self.route.1 != Party::Broker {
            let mut chunk = Vec::with_capacity(16 << 10);
            return from.read_buf(&mut chunk).await.map(|_| chunk);
        }
        let length = from.read_u32().await?;
        let mut request = vec![0; 4 + length as usize];
        request[..4].copy_from_slice(&length.to_be_bytes());
        from.read_exact(&mut request[4..]).await.map(|_| request)
    }

    async fn lets_pass(&self, sent: Instant, chunk: &[u8]) -> bool {
        let is_commit = self.route.1 == Party::Broker && chunk.get(4..6) == Some(&END_TRANSACTION);
        let rules = self.network.rules.borrow().clone();
        for rule in rules
            .iter()
            .filter(|rule| rule.routes.contains(&self.route) && rule.is_catching.load(Relaxed))
        {
            if matches!(rule.effect, Effect::LoseCommitReply | Effect::DelayCommit) && !is_commit {
                continue;
            }
            rule.hits.fetch_add(1, Relaxed);
            match rule.effect {
                Effect::Hold => self.until_lifted(rule).await,
                Effect::Delay(delay) => sleep_until(sent + delay).await,
                Effect::Swallow => std::future::pending().await,
                Effect::Reset => {
                    self.is_cut.send_replace(true);
                    return false;
                }
                Effect::LoseCommitReply => drop(self.is_cut.send_replace(true)),
                Effect::DelayCommit => {
                    self.is_cut.send_replace(true);
                    self.until_lifted(rule).await;
                }
            }
        }
        true
    }

    async fn until_lifted(&self, rule: &Arc<Rule>) {
        let mut rules = self.network.rules.subscribe();
        let _ = rules
            .wait_for(|rules| !rules.iter().any(|other| Arc::ptr_eq(other, rule)))
            .await;
    }
}

#[cfg(test)]
mod tests {
    use std::io::{Read, Write};
    use std::net::{TcpListener, TcpStream};

    use testbed::{machine, wait};

    use super::*;

    const NODE: Party = Party::Node(0);
    const COMMIT: [u8; 6] = [0, 0, 0, 2, 0, 26];
    const OTHER_REQUEST: [u8; 6] = [0, 0, 0, 2, 0, 3];

    /// The node's end and the broker's.
    fn connection() -> (Network, TcpStream, TcpStream) {
        let (network, port) = (Network::default(), machine::free_port());
        let listener = TcpListener::bind(("127.0.0.1", port)).unwrap();
        network.connect(0, Party::Broker, port);
        let node = TcpStream::connect((gateway(0), port)).unwrap();
        (network, node, listener.accept().unwrap().0)
    }

    fn take(stream: &mut TcpStream) -> [u8; 6] {
        let mut bytes = [0; 6];
        stream.read_exact(&mut bytes).unwrap();
        bytes
    }

    fn has_nothing(stream: &TcpStream) -> bool {
        stream.set_nonblocking(true).unwrap();
        let is_empty = stream.peek(&mut [0]).is_err();
        stream.set_nonblocking(false).unwrap();
        is_empty
    }

    #[test]
    fn a_one_way_partition_holds_one_direction_until_it_heals() {
        let (network, mut node, mut broker) = connection();
        let rule = network.impose(Effect::Hold, vec![(NODE, Party::Broker)]);
        node.write_all(&OTHER_REQUEST).unwrap();
        wait::until("the request is held", || rule.hits() == 1);
        broker.write_all(b"answer").unwrap();
        assert_eq!(&take(&mut node), b"answer");
        assert!(has_nothing(&broker));
        drop(rule);
        assert_eq!(take(&mut broker), OTHER_REQUEST);
    }

    #[test]
    fn a_commit_arrives_though_its_reply_is_lost() {
        let (network, mut node, mut broker) = connection();
        let _rule = network.impose(Effect::LoseCommitReply, vec![(NODE, Party::Broker)]);
        node.write_all(&[OTHER_REQUEST, COMMIT].concat()).unwrap();
        assert_eq!([take(&mut broker), take(&mut broker)], [OTHER_REQUEST, COMMIT]);
        broker.write_all(b"answer").unwrap();
        assert!(!matches!(node.read(&mut [0]), Ok(1)));
    }

    #[test]
    fn a_delayed_commit_arrives_after_its_sender_has_gone() {
        let (network, mut node, mut broker) = connection();
        let rule = network.impose(Effect::DelayCommit, vec![(NODE, Party::Broker)]);
        node.write_all(&COMMIT).unwrap();
        assert_eq!(node.read(&mut [0]).unwrap(), 0);
        drop(node);
        assert!(has_nothing(&broker));
        drop(rule);
        assert_eq!(take(&mut broker), COMMIT);
    }
}
