//! This module has a TCP proxy in front of a testbed server, which can hold back, cut or silence its connections.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use parking_lot::Mutex;
use tokio::io::{self, AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::{Notify, oneshot};
use tokio::task::JoinHandle;

use crate::wait::block_on;

pub struct Proxy {
    address: String,
    state: Arc<Mutex<State>>,
    acceptor: JoinHandle<()>,
}

struct State {
    /// This field says where new connections go.
    server: String,
    /// This field says how many more bytes may pass from the server to its clients.
    allowance: usize,
    allowance_changed: Arc<Notify>,
    is_refusing: bool,
    /// The keys are the connections' numbers.
    connections: BTreeMap<u64, oneshot::Sender<Fate>>,
    /// Sockets that stay open and are never used again.
    silenced: Vec<TcpStream>,
}

enum Fate {
    Cut,
    Silenced,
}

impl Proxy {
    pub fn to(server: &str) -> Self {
        Self::at("127.0.0.1:0", server)
    }

    pub fn at(address: &str, server: &str) -> Self {
        let state = Arc::new(Mutex::new(State {
            server: server.to_owned(),
            allowance: usize::MAX,
            allowance_changed: Arc::default(),
            is_refusing: false,
            connections: BTreeMap::new(),
            silenced: vec![],
        }));
        block_on(async {
            let listener = TcpListener::bind(address).await.unwrap();
            let address = listener.local_addr().unwrap().to_string();
            let acceptor = tokio::spawn(accept(listener, state.clone()));
            Self {
                address,
                state,
                acceptor,
            }
        })
    }

    pub fn address(&self) -> String {
        self.address.clone()
    }

    /// New connections go to another server, as when its name moves. The open ones stay.
    pub fn lead_to(&self, server: &str) {
        self.state.lock().server = server.to_owned();
    }

    /// This method lets `bytes` more through from the server, and holds back the rest.
    pub fn allow(&self, bytes: usize) {
        let mut state = self.state.lock();
        state.allowance = bytes;
        state.allowance_changed.notify_waiters();
    }

    pub fn allow_all(&self) {
        self.allow(usize::MAX);
    }

    pub fn is_holding_back(&self) -> bool {
        self.state.lock().allowance == 0
    }

    /// The numbers of the connections that are open. No number is used twice.
    pub fn open_connections(&self) -> BTreeSet<u64> {
        let state = self.state.lock();
        state
            .connections
            .iter()
            .filter(|(_, fate)| !fate.is_closed())
            .map(|(number, _)| *number)
            .collect()
    }

    /// This method closes the open connections, and says how many there were.
    pub fn cut(&self) -> usize {
        self.end_connections(|| Fate::Cut)
    }

    /// While it refuses, the server cannot be reached through it.
    pub fn set_refusing(&self, is_refusing: bool) {
        self.state.lock().is_refusing = is_refusing;
        self.cut();
    }

    /// This method makes the open connections pass nothing more, without closing them, and says how many there were.
    pub fn black_hole(&self) -> usize {
        self.end_connections(|| Fate::Silenced)
    }

    fn end_connections(&self, fate: impl Fn() -> Fate) -> usize {
        let connections = std::mem::take(&mut self.state.lock().connections);
        connections
            .into_values()
            .filter_map(|connection| connection.send(fate()).ok())
            .count()
    }
}

impl Drop for Proxy {
    fn drop(&mut self) {
        self.acceptor.abort();
        self.cut();
    }
}

async fn accept(listener: TcpListener, state: Arc<Mutex<State>>) {
    for number in 0.. {
        let Ok((mut client, _)) = listener.accept().await else {
            return;
        };
        if state.lock().is_refusing {
            continue;
        }
        let server = state.lock().server.clone();
        let Ok(mut server) = TcpStream::connect(&server).await else {
            continue;
        };
        let (sender, fate) = oneshot::channel();
        state.lock().connections.insert(number, sender);
        let state = state.clone();
        tokio::spawn(async move {
            let fate = tokio::select! {
                biased;
                fate = fate => fate.unwrap_or(Fate::Cut),
                _ = relay(&mut client, &mut server, &state) => Fate::Cut,
            };
            if let Fate::Silenced = fate {
                state.lock().silenced.extend([client, server]);
            }
        });
    }
}

async fn relay(client: &mut TcpStream, server: &mut TcpStream, state: &Mutex<State>) -> io::Result<()> {
    client.set_nodelay(true)?;
    server.set_nodelay(true)?;
    let ((mut from_client, mut to_client), (mut from_server, mut to_server)) = (client.split(), server.split());
    let allowance_changed = state.lock().allowance_changed.clone();
    let downstream = async {
        let mut buffer = vec![0; 64 << 10];
        loop {
            let length = from_server.read(&mut buffer).await?;
            if length == 0 {
                return Ok(());
            }
            let mut rest = &buffer[..length];
            while !rest.is_empty() {
                let changed = allowance_changed.notified();
                let allowed = take_allowance(state, rest.len());
                if allowed == 0 {
                    changed.await;
                }
                to_client.write_all(&rest[..allowed]).await?;
                rest = &rest[allowed..];
            }
        }
    };
    tokio::select! {
        result = downstream => result,
        result = io::copy(&mut from_client, &mut to_server) => result.map(drop),
    }
}

fn take_allowance(state: &Mutex<State>, wanted: usize) -> usize {
    let mut state = state.lock();
    let allowed = wanted.min(state.allowance);
    state.allowance -= allowed;
    allowed
}
