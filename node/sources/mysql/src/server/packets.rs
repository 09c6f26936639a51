//! This module reads and writes MySQL's frames. A packet is given out in pieces as it arrives, so that a huge one need
//! not be held whole.

use std::io;

use bytes::{Buf, Bytes, BytesMut};
use mysql_async::{Result, ServerError};
use mysql_common::proto::MySerialize;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};

/// A frame of this length is followed by another of the same packet.
const FULL_FRAME: usize = 0xff_ffff;
/// A busy log is read in pieces of this size.
const BUFFER: usize = 64 << 10;
/// A node may have thousands of quiet connections, which get little but heartbeats.
const QUIET_BUFFER: usize = 2 << 10;
/// A connection is quiet after this many reads in a row that did not fill such a buffer.
const QUIET_READS: u8 = 4;
/// No answer before the binlog comes near this.
const LARGEST_ANSWER: usize = 1 << 20;

pub const OK: u8 = 0;
pub const END: u8 = 0xfe;
pub const ERROR: u8 = 0xff;

pub trait Socket: AsyncRead + AsyncWrite + Send + Sync + Unpin {}

impl<S: AsyncRead + AsyncWrite + Send + Sync + Unpin> Socket for S {}

pub struct Packets<S = Box<dyn Socket>> {
    socket: S,
    /// Pieces share this buffer. It is used again once they are all dropped.
    buffer: BytesMut,
    small_reads: u8,
    frame: Option<Frame>,
    /// The next packet that is written gets this number.
    sequence: u8,
}

struct Frame {
    left: usize,
    ends_packet: bool,
}

pub struct Piece {
    pub bytes: Bytes,
    pub ends_packet: bool,
}

impl<S: AsyncRead + AsyncWrite + Unpin> Packets<S> {
    pub fn new(socket: S) -> Self {
        Self {
            socket,
            buffer: BytesMut::new(),
            small_reads: QUIET_READS,
            frame: None,
            sequence: 0,
        }
    }

    /// This method gives the socket up, with the number of the next packet. Whatever has come and was not read is
    /// dropped.
    pub fn into_parts(self) -> (S, u8) {
        (self.socket, self.sequence)
    }

    pub fn from_parts(socket: S, sequence: u8) -> Self {
        Self {
            sequence,
            ..Self::new(socket)
        }
    }

    /// This method returns the next piece, if any of it has arrived.
    #[inline]
    pub fn piece(&mut self) -> Option<Piece> {
        if self.frame.is_none() {
            let [low, middle, high, sequence] = *self.buffer.first_chunk()?;
            let length = u32::from_le_bytes([low, middle, high, 0]) as usize;
            self.buffer.advance(4);
            self.sequence = sequence.wrapping_add(1);
            self.frame = Some(Frame {
                left: length,
                ends_packet: length < FULL_FRAME,
            });
        }
        let frame = self.frame.as_mut()?;
        let length = frame.left.min(self.buffer.len());
        if length == 0 && frame.left > 0 {
            return None;
        }
        frame.left -= length;
        let ends_packet = self
            .frame
            .take_if(|frame| frame.left == 0)
            .is_some_and(|frame| frame.ends_packet);
        Some(Piece {
            bytes: self.buffer.split_to(length).freeze(),
            ends_packet,
        })
    }

    /// This method waits for more, once [`Self::piece`] has none. It may be cancelled.
    pub async fn fill(&mut self) -> io::Result<()> {
        let size = if self.small_reads < QUIET_READS {
            BUFFER
        } else {
            QUIET_BUFFER
        };
        self.buffer.reserve(size.saturating_sub(self.buffer.len()));
        let read = self.socket.read_buf(&mut self.buffer).await?;
        if read == 0 {
            return Err(io::ErrorKind::UnexpectedEof.into());
        }
        if self.buffer.len() >= QUIET_BUFFER {
            self.small_reads = 0;
        } else if self.small_reads < QUIET_READS {
            self.small_reads += 1;
            if self.small_reads == QUIET_READS {
                self.buffer = BytesMut::from(&self.buffer[..]);
            }
        }
        Ok(())
    }

    /// This method reads a small packet whole.
    pub async fn read(&mut self) -> Result<Vec<u8>> {
        let mut packet = Vec::new();
        while packet.len() <= LARGEST_ANSWER {
            let Some(piece) = self.piece() else {
                self.fill().await?;
                continue;
            };
            packet.extend_from_slice(&piece.bytes);
            if piece.ends_packet {
                return if packet.first() == Some(&ERROR) {
                    Err(server_error(&packet))
                } else {
                    Ok(packet)
                };
            }
        }
        Err(unexpected())
    }

    pub async fn write(&mut self, packet: &[u8]) -> Result<()> {
        if packet.len() >= FULL_FRAME {
            return Err(io::Error::other("the request is too large").into());
        }
        let [low, middle, high, _] = (packet.len() as u32).to_le_bytes();
        self.socket
            .write_all(&[&[low, middle, high, self.sequence][..], packet].concat())
            .await?;
        self.sequence = self.sequence.wrapping_add(1);
        Ok(self.socket.flush().await?)
    }

    pub async fn command(&mut self, packet: &[u8]) -> Result<()> {
        self.sequence = 0;
        self.write(packet).await
    }

    /// This method runs one statement, and returns its rows' packets.
    pub async fn query(&mut self, sql: &str) -> Result<Vec<Vec<u8>>> {
        const QUERY: u8 = 3;
        self.command(&[&[QUERY][..], sql.as_bytes()].concat()).await?;
        if self.read().await?.first() == Some(&OK) {
            return Ok(Vec::new());
        }
        let _columns = self.read_to_end().await?;
        self.read_to_end().await
    }

    async fn read_to_end(&mut self) -> Result<Vec<Vec<u8>>> {
        const MAX_PACKETS: usize = 16;
        let mut packets = Vec::new();
        while packets.len() < MAX_PACKETS {
            match self.read().await? {
                packet if packet.first() == Some(&END) => return Ok(packets),
                packet => packets.push(packet),
            }
        }
        Err(unexpected())
    }
}

pub fn serialized(packet: &impl MySerialize) -> Vec<u8> {
    let mut bytes = Vec::new();
    packet.serialize(&mut bytes);
    bytes
}

/// This function reads a packet that starts with [`ERROR`].
pub fn server_error(packet: &[u8]) -> mysql_async::Error {
    let Some(([_, low, high], rest)) = packet.split_first_chunk() else {
        return unexpected();
    };
    let (state, message) = rest
        .strip_prefix(b"#")
        .and_then(|rest| rest.split_at_checked(5))
        .unwrap_or((&[], rest));
    let text = |bytes| String::from_utf8_lossy(bytes).into_owned();
    let code = u16::from_le_bytes([*low, *high]);
    mysql_async::Error::Server(ServerError {
        code,
        message: text(message),
        state: text(state),
    })
}

pub fn unexpected() -> mysql_async::Error {
    io::Error::other("it sent an unexpected packet").into()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn the_buffer_grows_for_a_burst_and_shrinks_once_the_connection_is_quiet() {
        let (ours, mut theirs) = tokio::io::duplex(BUFFER);
        let mut packets = Packets::new(ours);
        let mut room_after = async |length: u16, times| {
            let packet = vec![7; length.into()];
            for _ in 0..times {
                let frame = [&length.to_le_bytes()[..], &[0, 0], &packet].concat();
                theirs.write_all(&frame).await.unwrap();
                assert_eq!(packets.read().await.unwrap(), packet);
            }
            packets.buffer.capacity()
        };
        assert!(room_after(50, 1).await <= QUIET_BUFFER);
        assert!(room_after(10_000, 1).await > QUIET_BUFFER);
        assert!(room_after(50, QUIET_READS + 1).await <= QUIET_BUFFER);
    }

    #[tokio::test]
    async fn a_packet_of_several_frames_comes_whole_in_small_pieces_however_it_is_cut() {
        let (ours, mut theirs) = tokio::io::duplex(50_003);
        let mut sent = vec![0xff, 0xff, 0xff, 0];
        sent.resize(4 + FULL_FRAME, 7);
        // A packet that fills its frame ends with an empty one.
        sent.extend([0, 0, 0, 1, 2, 0, 0, 2, 8, 9]);
        tokio::spawn(async move { theirs.write_all(&sent).await });
        let (mut packets, mut lengths) = (Packets::new(ours), vec![0]);
        loop {
            while let Some(piece) = packets.piece() {
                assert!(piece.bytes.len() <= BUFFER);
                *lengths.last_mut().unwrap() += piece.bytes.len();
                lengths.extend(piece.ends_packet.then_some(0));
            }
            if packets.fill().await.is_err() {
                break;
            }
        }
        assert_eq!(lengths, [FULL_FRAME, 2, 0]);
    }
}
