//! This module tells the server how far the task has come. It runs beside the stream, so that a sink which holds the
//! stream back does not make the server give up on us.

use std::convert::Infallible;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use bytes::BufMut;
use postgres_protocol::message::frontend::CopyData;
use tailrace_change::{Result, now_micros};
use tokio::sync::{Notify, watch};
use tokio::time::Instant;

use super::pgoutput::EPOCH_MICROS;
use crate::lsn::Lsn;
use crate::position::Position;
use crate::wire::Writer;

#[derive(Default)]
pub struct Received {
    pub lsn: AtomicU64,
    pub reply_due: Notify,
}

pub struct Feedback {
    pub writer: Writer,
    pub received: Arc<Received>,
    pub interval: Duration,
}

impl Feedback {
    /// The flushed LSN moves the slot, so it is only ever that of a durable position. Unless it has moved it is sent as 0,
    /// which leaves the slot alone and lets the server shut down once we have received all.
    pub async fn run(mut self, mut acknowledged: watch::Receiver<String>) -> Result<Infallible> {
        let (mut flushed, mut ping_at) = (Lsn(0), Instant::now() + self.interval);
        loop {
            let (mut moved, mut is_ping) = (Lsn(0), false);
            tokio::select! {
                Ok(()) = acknowledged.changed() => match Position::needed_from(&acknowledged.borrow_and_update()) {
                    Some(durable) if durable > flushed => (moved, flushed) = (durable, durable),
                    _ => continue,
                },
                () = self.received.reply_due.notified() => {}
                () = tokio::time::sleep_until(ping_at) => (is_ping, ping_at) = (true, Instant::now() + self.interval),
            }
            let mut status = vec![b'r'];
            for word in [
                self.received.lsn.load(Relaxed),
                moved.0,
                moved.0,
                (now_micros() - EPOCH_MICROS) as u64,
            ] {
                status.put_u64(word);
            }
            status.push(is_ping.into());
            self.writer
                .send("report its position", |out| {
                    CopyData::new(&status[..]).map(|message| message.write(out))
                })
                .await?;
        }
    }
}
