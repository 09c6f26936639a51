//! This module compresses the records of a batch.

use std::io::{self, Write};

use bytes::BufMut;
use lz4_flex::block::{CompressTable, compress_into_with_table, get_maximum_output_size};

/// These bytes start a frame of independent blocks of up to 64 kB, which every consumer reads.
const LZ4_FRAME_HEADER: [u8; 7] = [0x04, 0x22, 0x4d, 0x18, 0x60, 0x40, 0x82];
const LZ4_BLOCK_BYTES: usize = 64 << 10;
const LZ4_STORED_BLOCK: u32 = 1 << 31;

/// The numbers are those of a batch's attributes.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub enum Codec {
    None = 0,
    Gzip = 1,
    Snappy = 2,
    #[default]
    Lz4 = 3,
    Zstd = 4,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Compression {
    pub codec: Codec,
    /// Only gzip and zstd have levels.
    pub level: Option<u32>,
}

/// The compressor keeps its tables and its buffer from one batch to the next.
pub struct Compressor {
    compression: Compression,
    output: Vec<u8>,
    lz4_table: CompressTable,
    zstd: Option<zstd::bulk::Compressor<'static>>,
}

impl Compressor {
    pub fn new(compression: Compression) -> Self {
        Self {
            compression,
            output: Vec::new(),
            // The large table passes over matches of four bytes. On change records that is half as fast again, for 5% more
            // output.
            lz4_table: CompressTable::large(),
            zstd: None,
        }
    }

    /// Input that does not shrink is left as it is, so a batch that fits its topic still does afterwards.
    pub fn compress<'a>(&'a mut self, input: &'a [u8]) -> io::Result<(Codec, &'a [u8])> {
        let Compression { codec, level } = self.compression;
        let length = match codec {
            Codec::None => input.len(),
            Codec::Gzip => self.gzip(input, level)?,
            Codec::Snappy => {
                let output = room(&mut self.output, snap::raw::max_compress_len(input.len()));
                snap::raw::Encoder::new().compress(input, output)?
            }
            Codec::Lz4 => self.lz4(input)?,
            Codec::Zstd => self.zstd(input, level)?,
        };
        Ok(if length < input.len() {
            (codec, &self.output[..length])
        } else {
            (Codec::None, input)
        })
    }

    fn gzip(&mut self, input: &[u8], level: Option<u32>) -> io::Result<usize> {
        let level = level.map_or_else(flate2::Compression::default, |it| flate2::Compression::new(it.min(9)));
        self.output.clear();
        let mut encoder = flate2::write::GzEncoder::new(&mut self.output, level);
        encoder.write_all(input)?;
        Ok(encoder.finish()?.len())
    }

    fn zstd(&mut self, input: &[u8], level: Option<u32>) -> io::Result<usize> {
        let compressor = match &mut self.zstd {
            Some(compressor) => compressor,
            // Level 0 stands for zstd's default.
            none => none.insert(zstd::bulk::Compressor::new(level.unwrap_or(0) as i32)?),
        };
        let output = room(&mut self.output, zstd::zstd_safe::compress_bound(input.len()));
        compressor.compress_to_buffer(input, output)
    }

    /// The library's own frame encoder copies its input first, and allocates for each frame.
    fn lz4(&mut self, input: &[u8]) -> io::Result<usize> {
        const PREFIX: usize = size_of::<u32>();
        let most_for_blocks = input
            .chunks(LZ4_BLOCK_BYTES)
            .map(|it| PREFIX + get_maximum_output_size(it.len()));
        let most = LZ4_FRAME_HEADER.len() + most_for_blocks.sum::<usize>() + PREFIX;
        let mut rest = room(&mut self.output, most);
        rest.put_slice(&LZ4_FRAME_HEADER);
        for block in input.chunks(LZ4_BLOCK_BYTES) {
            let length = compress_into_with_table(block, &mut rest[PREFIX..], &mut self.lz4_table);
            let length = length.map_err(io::Error::other)?;
            if length < block.len() {
                rest.put_u32_le(length as u32);
                rest = &mut rest[length..];
            } else {
                rest.put_u32_le(block.len() as u32 | LZ4_STORED_BLOCK);
                rest.put_slice(block);
            }
        }
        rest.put_u32_le(0);
        Ok(most - rest.len())
    }
}

/// The buffer only grows, so that it is not zeroed for each batch.
fn room(buffer: &mut Vec<u8>, length: usize) -> &mut [u8] {
    if buffer.len() < length {
        buffer.resize(length, 0);
    }
    &mut buffer[..length]
}
