//! This module cuts the server's bytes into messages, and reads their fields.

use std::io;
use std::os::fd::RawFd;
use std::time::Duration;

use bytes::{Buf, BytesMut};
use futures_util::FutureExt;
use tokio::io::{AsyncReadExt, ReadHalf};

use super::Socket;
use super::low_water::RaisedLowWater;

pub const READ_BYTES: usize = 64 << 10;
const HEADER_BYTES: usize = 5;
/// The server builds no larger message.
const LARGEST_MESSAGE: usize = 1 << 30;

pub struct Frame {
    pub tag: u8,
    pub body: BytesMut,
}

pub struct Frames {
    socket: ReadHalf<Box<dyn Socket>>,
    /// The socket owns this descriptor, and keeps it open.
    descriptor: RawFd,
    buffer: BytesMut,
}

impl Frames {
    pub fn new(socket: ReadHalf<Box<dyn Socket>>, descriptor: RawFd) -> Self {
        Self {
            socket,
            descriptor,
            buffer: BytesMut::new(),
        }
    }

    /// This method returns the next message if all of it has been read.
    #[inline]
    pub fn ready(&mut self) -> Option<Frame> {
        let length = self
            .next_length()
            .filter(|length| (HEADER_BYTES..=self.buffer.len()).contains(length))?;
        let tag = self.buffer[0];
        self.buffer.advance(HEADER_BYTES);
        let body = self.buffer.split_to(length - HEADER_BYTES);
        if length > READ_BYTES {
            // The room of a large message goes with it.
            self.buffer = BytesMut::from(&self.buffer[..]);
        }
        Some(Frame { tag, body })
    }

    #[inline]
    fn next_length(&self) -> Option<usize> {
        let [_, length @ ..] = *self.buffer.first_chunk::<HEADER_BYTES>()?;
        Some(1 + u32::from_be_bytes(length) as usize)
    }

    /// This method takes the bytes that have come. If there are none, it lets some gather first.
    pub async fn fill_after(&mut self, delay: Duration) -> io::Result<()> {
        tokio::task::coop::consume_budget().await;
        if let Some(filled) = tokio::task::coop::unconstrained(self.fill()).now_or_never() {
            return filled;
        }
        if !delay.is_zero() {
            let _quiet = RaisedLowWater::of(self.descriptor);
            tokio::time::sleep(delay).await;
        }
        self.fill().await
    }

    /// This method waits for more bytes, and takes all that have come. It loses nothing if it is dropped.
    pub async fn fill(&mut self) -> io::Result<()> {
        let length = self.next_length().unwrap_or(HEADER_BYTES);
        if !(HEADER_BYTES..=LARGEST_MESSAGE).contains(&length) {
            return Err(io::Error::other("it does not speak PostgreSQL's protocol"));
        }
        self.buffer
            .reserve(length.saturating_sub(self.buffer.len()).max(READ_BYTES));
        if self.socket.read_buf(&mut self.buffer).await? == 0 {
            return Err(io::Error::other("the connection was closed"));
        }
        // TLS gives one record at a time, and the server puts each message in its own. An error shows again at the next call.
        while self.buffer.len() < self.buffer.capacity()
            && matches!(self.socket.read_buf(&mut self.buffer).now_or_never(), Some(Ok(1..)))
        {}
        Ok(())
    }
}

/// Each method returns `None` if the message is too short.
#[derive(Clone, Copy)]
pub struct Cursor<'a>(pub &'a [u8]);

impl<'a> Cursor<'a> {
    #[inline]
    pub fn take(&mut self, length: usize) -> Option<&'a [u8]> {
        self.0.split_off(..length)
    }

    #[inline]
    fn array<const N: usize>(&mut self) -> Option<[u8; N]> {
        self.take(N)?.try_into().ok()
    }

    #[inline]
    pub fn u8(&mut self) -> Option<u8> {
        self.array().map(u8::from_be_bytes)
    }

    #[inline]
    pub fn u16(&mut self) -> Option<u16> {
        self.array().map(u16::from_be_bytes)
    }

    #[inline]
    pub fn u32(&mut self) -> Option<u32> {
        self.array().map(u32::from_be_bytes)
    }

    #[inline]
    pub fn u64(&mut self) -> Option<u64> {
        self.array().map(u64::from_be_bytes)
    }

    pub fn terminated(&mut self) -> Option<&'a [u8]> {
        let text = self.take(self.0.iter().position(|byte| *byte == 0)?);
        self.take(1).and(text)
    }

    pub fn name(&mut self) -> Option<&'a str> {
        str::from_utf8(self.terminated()?).ok()
    }
}
