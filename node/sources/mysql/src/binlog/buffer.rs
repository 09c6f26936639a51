//! Table maps and rows wait here for their transaction's outcome. They stay in memory while they are small, and then go
//! to disk.

use std::collections::HashMap;
use std::io::{self, Read, Seek, SeekFrom, Write};

use tailrace_change::{Error, ErrorKind, Result};
use tailrace_connector::BatchSender;
use tempfile::SpooledTempFile;

pub struct BufferedEvent {
    pub code: u8,
    pub offset: u64,
    pub data: Vec<u8>,
}

pub struct TransactionBuffer {
    file: SpooledTempFile,
    length: u64,
    read: u64,
    savepoints: HashMap<String, u64>,
}

impl TransactionBuffer {
    pub fn new(sender: &BatchSender) -> Self {
        Self {
            file: SpooledTempFile::new_in(sender.task.batch_bytes(), &sender.task.spill_dir),
            length: 0,
            read: 0,
            savepoints: HashMap::new(),
        }
    }

    pub fn set_savepoint(&mut self, name: &str) {
        self.savepoints.insert(name.to_owned(), self.length);
    }

    /// This method returns false if there is no such savepoint.
    pub fn roll_back_to(&mut self, name: &str) -> bool {
        let Some(&length) = self.savepoints.get(name) else {
            return false;
        };
        self.length = length;
        true
    }

    pub fn push(&mut self, code: u8, offset: u64, data: &[u8]) -> Result<()> {
        let header = [&[code][..], &offset.to_le_bytes(), &(data.len() as u32).to_le_bytes()].concat();
        self.file.seek(SeekFrom::Start(self.length)).map_err(spill_failed)?;
        self.file
            .write_all(&header)
            .and_then(|()| self.file.write_all(data))
            .map_err(spill_failed)?;
        self.length += (header.len() + data.len()) as u64;
        Ok(())
    }

    /// This method returns the next event, in the order in which they were pushed.
    pub fn pop(&mut self) -> Result<Option<BufferedEvent>> {
        if self.read >= self.length {
            return Ok(None);
        }
        self.read_event().map(Some).map_err(spill_failed)
    }

    fn read_event(&mut self) -> io::Result<BufferedEvent> {
        let mut header = [0; 13];
        self.file.seek(SeekFrom::Start(self.read))?;
        self.file.read_exact(&mut header)?;
        let [code, offset @ .., a, b, c, d] = header;
        let mut data = vec![0; u32::from_le_bytes([a, b, c, d]) as usize];
        self.file.read_exact(&mut data)?;
        self.read += (header.len() + data.len()) as u64;
        Ok(BufferedEvent {
            code,
            offset: u64::from_le_bytes(offset),
            data,
        })
    }
}

fn spill_failed(error: io::Error) -> Error {
    Error::new(
        ErrorKind::Unavailable,
        format!("cannot keep an undecided transaction in the data folder: {error}"),
        "Free space on its disk.",
    )
}
