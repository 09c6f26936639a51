//! A shared log hands its events on in chunks, which all of its tasks read and which are held in memory once.

use std::sync::Arc;

use bytes::BytesMut;
use tailrace_connector::{MemoryQuota, Reservation};

use crate::binlog::cursor::Cursor;
use crate::binlog::stream::StreamEvent;

/// A chunk takes no more events once it has this size.
pub const FULL: usize = 64 << 10;

pub struct Chunk {
    /// The first event follows this cursor.
    pub start: Cursor,
    pub events: Box<[StreamEvent]>,
    /// The chunk takes this much memory.
    pub bytes: usize,
    _memory: Reservation,
}

pub fn memory_of(event: &StreamEvent) -> usize {
    size_of::<StreamEvent>() + event.bytes.len()
}

impl Chunk {
    /// Small events are copied, since each would keep the socket's whole buffer alive.
    pub fn new(start: Cursor, mut events: Vec<StreamEvent>, quota: &Arc<MemoryQuota>) -> Self {
        let is_small = |length: &usize| *length < FULL;
        let small_bytes = events.iter().map(|event| event.bytes.len()).filter(is_small).sum();
        let mut copies = BytesMut::with_capacity(small_bytes);
        for event in events.iter_mut().filter(|event| is_small(&event.bytes.len())) {
            copies.extend_from_slice(&event.bytes);
            event.bytes = copies.split().freeze();
        }
        let bytes = size_of::<Self>() + events.iter().map(memory_of).sum::<usize>();
        let mut memory = quota.reserve_nothing();
        memory.resize(bytes);
        Self {
            start,
            events: events.into(),
            bytes,
            _memory: memory,
        }
    }
}
