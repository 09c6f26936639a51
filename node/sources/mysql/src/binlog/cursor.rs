//! A cursor names a place between two events of one server's binlog. It is the same on every connection to that server,
//! so a reader can change connections anywhere, even inside a compressed transaction.

use super::event::{Event, FORMAT_DESCRIPTION, HEARTBEAT, PAYLOAD, ROTATE};
use super::stream::StreamEvent;
use crate::executed_set::BinlogPosition;

#[derive(Debug, Clone, Default)]
pub struct Cursor {
    /// The last event ends here. Offsets on the wire wrap at 4 GiB; this one does not.
    pub log_position: BinlogPosition,
    /// The file was begun at this time, which tells it from one of the same name before a reset. The time is unknown
    /// until the file's first event has come.
    pub file_began: Option<u32>,
    last_start: u64,
    /// The last event with a position was a compressed transaction.
    is_in_payload: bool,
    /// So many of the log's events have come since the last one with a position.
    unpositioned: u64,
}

impl Cursor {
    #[inline]
    pub fn advance(&mut self, StreamEvent { bytes, size }: StreamEvent) -> Event {
        let mut event = Event::new(bytes);
        let step = event.end().wrapping_sub(self.log_position.offset as u32);
        match (event.code(), event.data().split_first_chunk()) {
            (ROTATE, Some((offset, file))) => self.rotate(BinlogPosition {
                file: String::from_utf8_lossy(event.without_checksum(file)).into(),
                offset: u64::from_le_bytes(*offset),
            }),
            (HEARTBEAT, _) if event.data() != self.log_position.file.as_bytes() || step > i32::MAX as u32 => {}
            // Events that the server makes up, and those inside a compressed transaction, have no position.
            _ if event.end() == 0 => self.unpositioned += u64::from(!event.is_of_connection()),
            _ if step == 0 => {}
            (code, _) => {
                self.log_position.offset += u64::from(step);
                self.last_start = self.log_position.offset.saturating_sub(size.into());
                self.is_in_payload = code == PAYLOAD;
                self.unpositioned = 0;
            }
        }
        if event.code() == FORMAT_DESCRIPTION {
            self.file_began = Some(event.seconds());
        }
        event.offset = self.last_start;
        event
    }

    #[cold]
    fn rotate(&mut self, log_position: BinlogPosition) {
        *self = Self {
            log_position,
            last_start: self.last_start,
            ..Self::default()
        };
    }

    pub fn has_reached(&self, other: &Self) -> bool {
        if self.log_position == other.log_position {
            self.unpositioned >= other.unpositioned
        } else {
            self.log_position.has_reached(&other.log_position)
        }
    }

    /// This method returns the bytes between two cursors, if they are known to be in one file.
    pub fn distance(&self, other: &Self) -> Option<u64> {
        let (ours, theirs) = (&self.log_position, &other.log_position);
        let is_same_file = ours.file == theirs.file && self.file_began.is_some() && self.file_began == other.file_began;
        is_same_file.then(|| ours.offset.abs_diff(theirs.offset))
    }

    /// This method returns the last position before the cursor at which a server can begin to send.
    pub fn resume_position(&self) -> BinlogPosition {
        let BinlogPosition { file, offset } = self.log_position.clone();
        let offset = if self.is_in_payload { self.last_start } else { offset };
        BinlogPosition { file, offset }
    }
}
