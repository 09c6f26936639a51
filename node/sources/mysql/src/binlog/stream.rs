//! This module cuts the binlog's packets into events, in memory that does not depend on the size of a transaction.
//!
//! A compressed transaction is one event with one checksum at its end. So it is first stored, on disk if it is large.
//! Once it has proved intact, it is inflated one event at a time.

use std::io::{self, BufReader, Read, Seek, Write};
use std::path::PathBuf;
use std::time::Duration;

use mysql_async::binlog::events::{Event as RawEvent, FormatDescriptionEvent};
use mysql_async::binlog::{BinlogChecksumAlg, BinlogVersion};
use tempfile::SpooledTempFile;

use super::events::{FORMAT_DESCRIPTION, HEADER, PAYLOAD};
use crate::server::packets::{END, ERROR, OK, Packets, server_error, unexpected};

const CHECKSUM: usize = 4;
/// Any bytes that end in their own CRC-32 have this CRC-32.
const INTACT: u32 = 0x2144_df1c;
/// A compressed transaction above this size goes to disk, and no larger buffer is kept between events.
const KEPT_IN_MEMORY: usize = 256 << 10;

pub struct StreamEvent {
    /// A compressed transaction comes without its data, and is followed by its events.
    pub raw: RawEvent,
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
    format: FormatDescriptionEvent<'static>,
    /// The events within a compressed transaction have no checksums.
    plain_format: FormatDescriptionEvent<'static>,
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
        let plain_format = FormatDescriptionEvent::new(BinlogVersion::Version4);
        Self {
            packets,
            spill_dir,
            format: plain_format.clone(),
            plain_format,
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

    fn arrived(&mut self) -> Result<Option<StreamEvent>, Failure> {
        while let Some(piece) = self.packets.piece() {
            let ends_packet = piece.ends_packet;
            if let Some(compressed) = &mut self.arriving {
                compressed.add(piece.bytes)?;
            } else if ends_packet && self.partial.is_empty() && compressed_header(piece.bytes).is_none() {
                return read_packet(&mut self.format, piece.bytes).map(Some);
            } else {
                self.partial.extend_from_slice(piece.bytes);
                self.store_if_compressed()?;
            }
            if !ends_packet {
                continue;
            }
            let arrival = match self.arriving.take() {
                Some(compressed) => self.start_inflating(compressed),
                None => read_packet(&mut self.format, &self.partial),
            };
            self.clear_partial();
            return arrival.map(Some);
        }
        Ok(None)
    }

    fn clear_partial(&mut self) {
        self.partial.clear();
        self.partial.shrink_to(KEPT_IN_MEMORY);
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
            mut header,
            mut body,
            length,
            crc,
        } = compressed;
        let size = size_of_event(&header);
        let algorithm = self.format.footer().get_checksum_alg().ok().flatten();
        let has_checksum = algorithm == Some(BinlogChecksumAlg::BINLOG_CHECKSUM_ALG_CRC32);
        if size as usize != HEADER + length || has_checksum && crc.finalize() != INTACT {
            return Err(Failure::Damaged);
        }
        body.rewind().map_err(Failure::Spill)?;
        self.inflating = Some(inflate(BufReader::new(body)).or(Err(Failure::Damaged))?);
        header[9..13].copy_from_slice(&(HEADER as u32).to_le_bytes());
        Ok(StreamEvent {
            raw: read_event(&self.plain_format, &header)?,
            size,
        })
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
        if read(HEADER, &mut self.partial)? == 0 {
            self.inflating = None;
            return Ok(None);
        }
        let size = self.partial.first_chunk().map(size_of_event).ok_or(Failure::Damaged)?;
        read((size as usize).saturating_sub(HEADER), &mut self.partial)?;
        let raw = read_event(&self.plain_format, &self.partial)?;
        self.clear_partial();
        Ok(Some(StreamEvent { raw, size }))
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
        .filter(|header| header[4] == PAYLOAD)
}

fn size_of_event(header: &[u8; HEADER]) -> u32 {
    u32::from_le_bytes([header[9], header[10], header[11], header[12]])
}

fn read_packet(format: &mut FormatDescriptionEvent<'static>, packet: &[u8]) -> Result<StreamEvent, Failure> {
    let raw = match packet {
        [OK, event @ ..] => read_event(format, event)?,
        [ERROR, ..] => return Err(Failure::Connection(server_error(packet))),
        [END, ..] => {
            return Err(Failure::Connection(
                io::Error::from(io::ErrorKind::UnexpectedEof).into(),
            ));
        }
        _ => return Err(Failure::Connection(unexpected())),
    };
    if raw.header().event_type_raw() == FORMAT_DESCRIPTION {
        let described: FormatDescriptionEvent = raw.read_event().or(Err(Failure::Damaged))?;
        *format = described.into_owned().with_footer(raw.footer());
    }
    Ok(StreamEvent {
        size: raw.header().event_size(),
        raw,
    })
}

/// The library panics on an event that is shorter than its header says, or than its checksum.
fn read_event(format: &FormatDescriptionEvent, event: &[u8]) -> Result<RawEvent, Failure> {
    let header = event.first_chunk().ok_or(Failure::Damaged)?;
    let has_checksum = format.footer().get_checksum_alg() != Ok(Some(BinlogChecksumAlg::BINLOG_CHECKSUM_ALG_OFF));
    let least = match header[4] {
        FORMAT_DESCRIPTION => HEADER + 1 + CHECKSUM,
        _ if has_checksum => HEADER + CHECKSUM,
        _ => HEADER,
    };
    if !(least..=event.len()).contains(&(size_of_event(header) as usize)) {
        return Err(Failure::Damaged);
    }
    RawEvent::read(format, event).or(Err(Failure::Damaged))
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
        let footer = mysql_async::binlog::events::BinlogEventFooter::new(BinlogChecksumAlg::BINLOG_CHECKSUM_ALG_CRC32);
        stream.format = stream.format.clone().with_footer(footer);
        loop {
            match stream.next(None).await {
                Ok(arrival) => codes.push(arrival.raw.header().event_type_raw()),
                Err(failure) => return (codes, matches!(failure, Failure::Damaged)),
            }
        }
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
