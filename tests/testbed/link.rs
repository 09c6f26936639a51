//! This module has a TCP relay that makes a server on loopback seem distant. It needs no privileges and no netem.

use std::io::{self, Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::mpsc::{Receiver, SyncSender, sync_channel};
use std::thread;
use std::time::{Duration, Instant};

const READ_BYTES: usize = 64 << 10;
/// A connection has at most 6 MB under way in each direction, as with Linux's largest default window.
const READS_UNDER_WAY: usize = 96;

pub struct DelayedLink {
    address: String,
    port: u16,
    is_closed: Arc<AtomicBool>,
}

struct Segment {
    due: Instant,
    bytes: Vec<u8>,
}

impl DelayedLink {
    /// Each direction gets half of the round trip, and a new connection first waits a whole one for its handshake.
    pub fn to(server: &str, round_trip: Duration) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let address = listener.local_addr().unwrap();
        let link = Self {
            address: address.to_string(),
            port: address.port(),
            is_closed: Arc::default(),
        };
        let (server, is_closed) = (server.to_owned(), link.is_closed.clone());
        thread::spawn(move || {
            for client in listener.incoming().flatten() {
                if is_closed.load(Relaxed) {
                    return;
                }
                let server = server.clone();
                thread::spawn(move || connect(client, &server, round_trip));
            }
        });
        link
    }

    pub fn address(&self) -> &str {
        &self.address
    }

    pub fn port(&self) -> u16 {
        self.port
    }
}

impl Drop for DelayedLink {
    fn drop(&mut self) {
        self.is_closed.store(true, Relaxed);
        // A last connection wakes the thread that accepts them.
        let _ = TcpStream::connect(&self.address);
    }
}

fn connect(client: TcpStream, server: &str, round_trip: Duration) -> io::Result<()> {
    thread::sleep(round_trip);
    let server = TcpStream::connect(server)?;
    relay(client.try_clone()?, server.try_clone()?, round_trip / 2)?;
    relay(server, client, round_trip / 2)
}

/// This function uses threads, since tokio's timers would add up to a millisecond to each delay.
fn relay(from: TcpStream, to: TcpStream, delay: Duration) -> io::Result<()> {
    to.set_nodelay(true)?;
    let (sender, receiver) = sync_channel(READS_UNDER_WAY);
    thread::spawn(move || read_segments(from, &sender, delay));
    thread::spawn(move || write_segments(to, &receiver));
    Ok(())
}

fn read_segments(mut from: TcpStream, segments: &SyncSender<Segment>, delay: Duration) {
    let mut buffer = vec![0; READ_BYTES];
    while let Ok(length @ 1..) = from.read(&mut buffer) {
        let segment = Segment {
            due: Instant::now() + delay,
            bytes: buffer[..length].to_vec(),
        };
        if segments.send(segment).is_err() {
            return;
        }
    }
}

fn write_segments(mut to: TcpStream, segments: &Receiver<Segment>) {
    for Segment { due, bytes } in segments {
        thread::sleep(due.saturating_duration_since(Instant::now()));
        if to.write_all(&bytes).is_err() {
            break;
        }
    }
    let _ = to.shutdown(Shutdown::Write);
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_link_passes_more_than_its_window_in_order_and_then_the_end() {
        let server = TcpListener::bind("127.0.0.1:0").unwrap();
        let link = DelayedLink::to(&server.local_addr().unwrap().to_string(), Duration::from_millis(2));
        thread::spawn(move || {
            let (socket, _) = server.accept().unwrap();
            io::copy(&mut &socket, &mut &socket).unwrap();
        });
        let pattern: Vec<u8> = (0..=250).collect();
        let sent = pattern.repeat(2 * READS_UNDER_WAY * READ_BYTES / pattern.len());
        let client = TcpStream::connect(link.address()).unwrap();
        let mut echoed = Vec::new();
        thread::scope(|scope| {
            scope.spawn(|| {
                (&client).write_all(&sent).unwrap();
                client.shutdown(Shutdown::Write).unwrap();
            });
            (&client).read_to_end(&mut echoed).unwrap();
        });
        assert!(echoed == sent);
    }
}
