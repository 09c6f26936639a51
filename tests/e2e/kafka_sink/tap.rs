//! Stands before a lone broker, and notes the kind of each request that passes.

use std::io::{self, Read, Write};
use std::net::{Shutdown, SocketAddr, TcpListener, TcpStream};
use std::sync::{Arc, Mutex};
use std::thread;

use testbed::Kafka;

pub const DESCRIBE_CONFIGS: i16 = 32;

pub struct Tap {
    pub address: String,
    api_keys: Arc<Mutex<Vec<i16>>>,
}

impl Tap {
    pub fn before(kafka: &Kafka) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let (own, broker) = (listener.local_addr().unwrap(), kafka.address().parse().unwrap());
        let tap = Self { address: own.to_string(), api_keys: Arc::default() };
        let api_keys = tap.api_keys.clone();
        thread::spawn(move || {
            for client in listener.incoming().flatten() {
                let (server, api_keys) = (TcpStream::connect(broker).unwrap(), api_keys.clone());
                relay(&client, &server, move |it| api_keys.lock().unwrap().push(i16::from_be_bytes([it[0], it[1]])));
                relay(&server, &client, move |answer| redirect(answer, broker, own));
            }
        });
        tap
    }

    pub fn count(&self, api_key: i16) -> usize {
        self.api_keys.lock().unwrap().iter().filter(|key| **key == api_key).count()
    }
}

/// A client goes wherever the broker says that it is.
fn redirect(answer: &mut [u8], from: SocketAddr, to: SocketAddr) {
    let [from, to] =
        [from, to].map(|it| [it.ip().to_string().as_bytes(), &i32::from(it.port()).to_be_bytes()].concat());
    while let Some(at) = answer.windows(from.len()).position(|bytes| bytes == from) {
        answer[at..at + to.len()].copy_from_slice(&to);
    }
}

fn relay(from: &TcpStream, to: &TcpStream, visit: impl Fn(&mut [u8]) + Send + 'static) {
    let (mut from, mut to) = (from.try_clone().unwrap(), to.try_clone().unwrap());
    thread::spawn(move || {
        let mut pass_one = || -> io::Result<()> {
            let mut length = [0; 4];
            from.read_exact(&mut length)?;
            let mut message = vec![0; u32::from_be_bytes(length) as usize];
            from.read_exact(&mut message)?;
            visit(&mut message);
            to.write_all(&[&length[..], &message].concat())
        };
        while pass_one().is_ok() {}
        let _ = to.shutdown(Shutdown::Both);
    });
}
