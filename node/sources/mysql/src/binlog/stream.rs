//! This module cuts the binlog's packets into events, in memory that does not depend on the size of a transaction.
//!
//! A compressed transaction is one event with one checksum at its end. So it is first stored, on disk if it is large.
//! Once it has proved intact, it is inflated one event at a time.

use std::io::{self, BufReader, Read, Seek, Write};
use std::path::PathBuf;
use std::time::Duration;

use bytes::{Buf, Bytes};
use mysql_async::binlog::events::{Event as RawEvent, FormatDescriptionEvent};
use mysql_async::binlog::{BinlogChecksumAlg, BinlogVersion};
use tempfile::SpooledTempFile;

use super::event::{CODE_AT, FORMAT_DESCRIPTION, HEADER, PAYLOAD};
use crate::server::packets::{END, ERROR, OK, Packets, Piece, server_error, unexpected};

const CHECKSUM: usize = 4;
/// Any bytes that end in their own CRC-32 have this CRC-32.
const INTACT: u32 = 0x2144_df1c;
/// A compressed transaction above this size goes to disk.
const KEPT_IN_MEMORY: usize = 256 << 10;

#[derive(Clone)]
pub struct StreamEvent {
    /// The checksum has been verified and removed. A compressed transaction comes without its data, and is followed by
    /// its events.
    pub bytes: Bytes,
    /// The event takes this many bytes in the binlog.
    pub size: u32,
}

pub enum Failure {
    Connection(mysql_async::Error),
    Silent,
    Damaged,
    Spill(io::Error),
}

pub struct Stream {
    packets: Packets,
    spill_dir: PathBuf,
    /// The last format description says so. The events within a compressed transaction never have any.
    has_checksums: bool,
    /// A new hasher would ask again what the processor can do, so this empty one is cloned.
    crc: crc32fast::Hasher,
    /// This much of the next event has arrived.
    partial: Vec<u8>,
    arriving: Option<Compressed>,
    inflating: Option<Box<dyn Read + Send + Sync>>,
}

struct Compressed {
    header: [u8; HEADER],
    body: SpooledTempFile,
    length: usize,
    crc: crc32fast::Hasher,
}

impl Stream {
    pub fn new(packets: Packets, spill_dir: PathBuf) -> Self {
        Self {
            packets,
            spill_dir,
            has_checksums: false,
            crc: crc32fast::Hasher::new(),
            partial: Vec::new(),
            arriving: None,
            inflating: None,
        }
    }

    /// This method returns the next event. The server may be silent for at most `timeout`. The call may be cancelled.
    pub async fn next(&mut self, timeout: Option<Duration>) -> Result<StreamEvent, Failure> {
        if self.inflating.is_some() {
            // Nothing else would make a long transaction give up its thread.
            tokio::task::coop::consume_budget().await;
            if let Some(arrival) = self.inflated()? {
                return Ok(arrival);
            }
        }
        loop {
            if let Some(arrival) = self.arrived()? {
                return Ok(arrival);
            }
            let filled = match timeout {
                Some(limit) => tokio::time::timeout(limit, self.packets.fill())
                    .await
                    .or(Err(Failure::Silent))?,
                None => self.packets.fill().await,
            };
            filled.map_err(|error| Failure::Connection(error.into()))?;
        }
    }

    /// This method returns the next event, if all of it has been read and it needs no inflating.
    #[inline]
    pub fn arrived(&mut self) -> Result<Option<StreamEvent>, Failure> {
        if self.inflating.is_some() {
            return Ok(None);
        }
        while let Some(Piece { bytes, ends_packet }) = self.packets.piece() {
            if let Some(compressed) = &mut self.arriving {
                compressed.add(&bytes)?;
            } else if ends_packet && self.partial.is_empty() && compressed_header(&bytes).is_none() {
                return self.read_packet(bytes).map(Some);
            } else {
                self.partial.extend_from_slice(&bytes);
                self.store_if_compressed()?;
            }
            if ends_packet {
                let packet = std::mem::take(&mut self.partial);
                return match self.arriving.take() {
                    Some(compressed) => self.start_inflating(compressed).map(Some),
                    None => self.read_packet(packet.into()).map(Some),
                };
            }
        }
        Ok(None)
    }

    #[inline]
    fn read_packet(&mut self, mut packet: Bytes) -> Result<StreamEvent, Failure> {
        match packet.first() {
            Some(&OK) => packet.advance(1),
            Some(&ERROR) => return Err(Failure::Connection(server_error(&packet))),
            Some(&END) => {
                return Err(Failure::Connection(
                    io::Error::from(io::ErrorKind::UnexpectedEof).into(),
                ));
            }
            _ => return Err(Failure::Connection(unexpected())),
        }
        let header = packet.first_chunk().ok_or(Failure::Damaged)?;
        let size = size_of_event(header);
        let event = packet.get(..size as usize).ok_or(Failure::Damaged)?;
        let length = if header[CODE_AT] == FORMAT_DESCRIPTION {
            self.read_format(event)?
        } else if !self.has_checksums {
            event.len()
        } else if self.checksum_of(event) == INTACT {
            event.len().saturating_sub(CHECKSUM)
        } else {
            return Err(Failure::Damaged);
        };
        if length < HEADER {
            return Err(Failure::Damaged);
        }
        packet.truncate(length);
        Ok(StreamEvent { bytes: packet, size })
    }

    #[inline]
    fn checksum_of(&self, event: &[u8]) -> u32 {
        let mut crc = self.crc.clone();
        crc.update(event);
        crc.finalize()
    }

    /// This method notes whether the events that follow have checksums. It returns the event's length without its own.
    #[cold]
    fn read_format(&mut self, event: &[u8]) -> Result<usize, Failure> {
        // The library panics on an event that is shorter than its checksum.
        if event.len() < HEADER + 1 + CHECKSUM {
            return Err(Failure::Damaged);
        }
        let raw = RawEvent::read(&FormatDescriptionEvent::new(BinlogVersion::Version4), event);
        let raw = raw.or(Err(Failure::Damaged))?;
        raw.read_event::<FormatDescriptionEvent>().or(Err(Failure::Damaged))?;
        let crc32 = BinlogChecksumAlg::BINLOG_CHECKSUM_ALG_CRC32;
        self.has_checksums = raw.footer().get_checksum_alg().or(Err(Failure::Damaged))? == Some(crc32);
        // Where checksums are off, the server alters this event as it sends it and leaves its checksum be.
        if self.has_checksums && raw.checksum() != Some(raw.calc_checksum(crc32).to_le_bytes()) {
            return Err(Failure::Damaged);
        }
        Ok(HEADER + raw.data().len())
    }

    fn store_if_compressed(&mut self) -> Result<(), Failure> {
        let Some(header) = compressed_header(&self.partial) else {
            return Ok(());
        };
        let body = SpooledTempFile::new_in(KEPT_IN_MEMORY, &self.spill_dir);
        let compressed = self.arriving.insert(Compressed {
            header,
            body,
            length: 0,
            crc: crc32fast::Hasher::new(),
        });
        compressed.crc.update(&header);
        compressed.add(&self.partial[1 + HEADER..])
    }

    fn start_inflating(&mut self, compressed: Compressed) -> Result<StreamEvent, Failure> {
        let Compressed {
            header,
            mut body,
            length,
            crc,
        } = compressed;
        let size = size_of_event(&header);
        if size as usize != HEADER + length || self.has_checksums && crc.finalize() != INTACT {
            return Err(Failure::Damaged);
        }
        body.rewind().map_err(Failure::Spill)?;
        self.inflating = Some(inflate(BufReader::new(body)).or(Err(Failure::Damaged))?);
        let bytes = Bytes::copy_from_slice(&header);
        Ok(StreamEvent { bytes, size })
    }

    fn inflated(&mut self) -> Result<Option<StreamEvent>, Failure> {
        let Some(events) = &mut self.inflating else {
            return Ok(None);
        };
        let mut read = |bytes: usize, into: &mut Vec<u8>| {
            events
                .by_ref()
                .take(bytes as u64)
                .read_to_end(into)
                .or(Err(Failure::Damaged))
        };
        let mut event = Vec::new();
        if read(HEADER, &mut event)? == 0 {
            self.inflating = None;
            return Ok(None);
        }
        let size = event.first_chunk().map(size_of_event).ok_or(Failure::Damaged)?;
        event.reserve((size as usize).min(KEPT_IN_MEMORY));
        read((size as usize).saturating_sub(HEADER), &mut event)?;
        if event.len() != size as usize {
            return Err(Failure::Damaged);
        }
        let bytes = event.into();
        Ok(Some(StreamEvent { bytes, size }))
    }
}

impl Compressed {
    fn add(&mut self, bytes: &[u8]) -> Result<(), Failure> {
        self.length += bytes.len();
        self.crc.update(bytes);
        self.body.write_all(bytes).map_err(Failure::Spill)
    }
}

/// This function returns the header of the compressed transaction with which this packet starts.
fn compressed_header(packet: &[u8]) -> Option<[u8; HEADER]> {
    packet
        .strip_prefix(&[OK])?
        .first_chunk()
        .copied()
        .filter(|header| header[CODE_AT] == PAYLOAD)
}

fn size_of_event(header: &[u8; HEADER]) -> u32 {
    u32::from_le_bytes([header[9], header[10], header[11], header[12]])
}

/// This function reads the fields before a transaction's compressed bytes. Each has a type, a length and a value.
fn inflate(mut body: BufReader<SpooledTempFile>) -> io::Result<Box<dyn Read + Send + Sync>> {
    use mysql_common::io::ReadMysqlExt;
    const LAST: u64 = 0;
    const SIZE: u64 = 1;
    const ALGORITHM: u64 = 2;
    const ZSTD: u64 = 0;
    const UNCOMPRESSED: u64 = 255;
    let (mut size, mut algorithm) = (None, None);
    loop {
        let field = body.read_lenenc_int()?;
        if field == LAST {
            break;
        }
        let length = body.read_lenenc_int()?;
        let mut value = body.by_ref().take(length);
        match field {
            SIZE => size = Some(value.read_lenenc_int()?),
            ALGORITHM => algorithm = Some(value.read_lenenc_int()?),
            _ => {}
        }
        io::copy(&mut value, &mut io::sink())?;
    }
    match (size, algorithm) {
        (Some(size), Some(ZSTD)) => Ok(Box::new(zstd::Decoder::with_buffer(body.take(size))?)),
        (Some(size), Some(UNCOMPRESSED)) => Ok(Box::new(body.take(size))),
        _ => Err(io::ErrorKind::InvalidData.into()),
    }
}

#[cfg(test)]
mod tests {
    use tokio::io::AsyncWriteExt;

    use super::*;

    const COMMIT: u8 = 16;

    fn event(code: u8, data: &[u8]) -> Vec<u8> {
        let mut event = vec![0; HEADER];
        event[4] = code;
        event[9..13].copy_from_slice(&((HEADER + data.len()) as u32).to_le_bytes());
        [&event, data].concat()
    }

    /// A compressed transaction with a checksum, as a packet.
    fn transaction(events: &[u8]) -> Vec<u8> {
        let compressed = zstd::encode_all(events, 3).unwrap();
        let fields = [2, 1, 0, 1, 1, compressed.len() as u8, 0];
        let mut event = event(PAYLOAD, &[&fields[..], &compressed, &[0; CHECKSUM]].concat());
        event.truncate(event.len() - CHECKSUM);
        event.extend(crc32fast::hash(&event).to_le_bytes());
        [&[event.len() as u8 + 1, 0, 0, 0, OK], &event[..]].concat()
    }

    /// This function returns the codes of the events that come of these bytes, and whether damage ended them.
    async fn read(bytes: Vec<u8>) -> (Vec<u8>, bool) {
        let (ours, mut theirs) = tokio::io::duplex(7);
        tokio::spawn(async move { theirs.write_all(&bytes).await });
        let (mut stream, mut codes) = (
            Stream::new(Packets::new(Box::new(ours)), std::env::temp_dir()),
            Vec::new(),
        );
        stream.has_checksums = true;
        loop {
            match stream.next(None).await {
                Ok(arrival) => codes.push(arrival.bytes[CODE_AT]),
                Err(failure) => return (codes, matches!(failure, Failure::Damaged)),
            }
        }
    }

    #[tokio::test]
    async fn an_event_with_any_bit_changed_or_too_short_for_its_checksum_is_damaged() {
        let packet = |data: &[u8], length: usize| {
            let mut event = event(COMMIT, data);
            event.truncate(length);
            event.extend(crc32fast::hash(&event).to_le_bytes());
            [&[event.len() as u8 + 1, 0, 0, 0, OK], &event[..]].concat()
        };
        let intact = packet(&[0; 8 + CHECKSUM], HEADER + 8);
        assert_eq!(read(intact.clone()).await, (vec![COMMIT], false));
        for bit in 5 * 8..intact.len() * 8 {
            let mut damaged = intact.clone();
            damaged[bit / 8] ^= 1 << (bit % 8);
            assert_eq!(read(damaged).await, (Vec::new(), true), "bit {bit}");
        }
        assert_eq!(read(packet(&[0; 2], HEADER - 2)).await, (Vec::new(), true));
    }

    #[tokio::test]
    async fn no_event_of_a_compressed_transaction_comes_before_all_of_it_has_proved_intact() {
        let events = [event(30, &[5; 100]), event(COMMIT, &[0; 8])].concat();
        let packet = transaction(&events);
        assert_eq!(read(packet.clone()).await, (vec![PAYLOAD, 30, COMMIT], false));
        for index in 5 + HEADER..packet.len() {
            let mut damaged = packet.clone();
            damaged[index] ^= 1;
            assert_eq!(read(damaged).await, (Vec::new(), true), "byte {index}");
        }
        assert_eq!(
            read(transaction(&events[..events.len() - 1])).await,
            (vec![PAYLOAD, 30], true)
        );
    }
}
