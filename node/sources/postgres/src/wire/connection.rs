//! A connection runs simple queries. One that was dropped in the middle of an answer must not be used again.

use std::io;
use std::os::fd::RawFd;
use std::time::Duration;

use bytes::BytesMut;
use postgres_protocol::message::frontend;
use serde::de::DeserializeOwned;
use tailrace_change::Result;
use tokio::io::{AsyncWriteExt, WriteHalf};
use tokio::time::timeout;

use super::{Cursor, Failure, Frame, Frames, Host, Socket};

pub struct Connection {
    pub host: Host,
    /// This is the server's major version.
    pub version: u32,
    pub frames: Frames,
    pub writer: Writer,
    /// The server may be silent for this long in the middle of an answer.
    pub patience: Duration,
}

pub struct Writer {
    host: Host,
    socket: WriteHalf<Box<dyn Socket>>,
}

impl Writer {
    /// `doing` completes "cannot ...".
    pub async fn send(&mut self, doing: &str, write: impl FnOnce(&mut BytesMut) -> io::Result<()>) -> Result<()> {
        let mut message = BytesMut::new();
        let sending = async {
            write(&mut message)?;
            self.socket.write_all(&message).await?;
            self.socket.flush().await
        };
        let sent = timeout(self.host.config().read_timeout, sending).await;
        sent.map_err(|_| self.host.silent(doing))?
            .map_err(|error| self.host.unavailable(doing, error))
    }
}

impl Connection {
    pub(super) fn new(host: Host, socket: Box<dyn Socket>, descriptor: RawFd) -> Self {
        let (reader, socket) = tokio::io::split(socket);
        Self {
            version: 0,
            frames: Frames::new(reader, descriptor),
            writer: Writer {
                host: host.clone(),
                socket,
            },
            patience: host.config().read_timeout,
            host,
        }
    }

    pub async fn next(&mut self, doing: &str) -> Result<Frame> {
        loop {
            if let Some(frame) = self.frames.ready() {
                return Ok(frame);
            }
            let filled = timeout(self.patience, self.frames.fill()).await;
            filled
                .map_err(|_| self.host.silent(doing))?
                .map_err(|error| self.host.unavailable(doing, error))?;
        }
    }

    /// The statements of one text run in one transaction, unless they begin their own.
    pub async fn start(&mut self, doing: &str, sql: &str) -> Result<()> {
        self.writer.send(doing, |out| frontend::query(sql, out)).await
    }

    /// This method returns the next row of any of the statements, or `None` once the server is ready again. It also
    /// returns `None` where replication begins.
    #[inline]
    pub async fn next_row(&mut self, doing: &str) -> Result<Option<BytesMut>, Failure> {
        loop {
            let frame = self.next(doing).await?;
            match frame.tag {
                b'D' => return Ok(Some(frame.body)),
                b'Z' | b'W' => return Ok(None),
                b'E' => {
                    // After a fatal error the server closes the connection instead.
                    while self.next(doing).await.is_ok_and(|frame| frame.tag != b'Z') {}
                    return Err(self.host.refused(doing, &frame.body));
                }
                _ => {}
            }
        }
    }

    /// This method returns all rows as text, with empty text for NULL.
    pub async fn query(&mut self, doing: &str, sql: &str) -> Result<Vec<Vec<String>>, Failure> {
        self.start(doing, sql).await?;
        let mut rows = Vec::new();
        while let Some(row) = self.next_row(doing).await? {
            let text = |field: Option<&[u8]>| String::from_utf8_lossy(field.unwrap_or_default()).into_owned();
            rows.push(fields(&row).map(text).collect());
        }
        Ok(rows)
    }

    /// This method runs statements that give one row of `N` values.
    pub async fn row<const N: usize>(&mut self, doing: &str, sql: &str) -> Result<[String; N], Failure> {
        let row = self.query(doing, sql).await?.pop().and_then(|row| row.try_into().ok());
        Ok(row.ok_or_else(|| self.host.unexpected(doing))?)
    }

    /// This method runs statements that give one value of JSON.
    pub async fn json<T: DeserializeOwned>(&mut self, doing: &str, sql: &str) -> Result<T> {
        let [json] = self.row(doing, sql).await?;
        serde_json::from_str(&json).map_err(|error| {
            self.host
                .unavailable(doing, format_args!("the answer has an unknown form: {error}"))
        })
    }
}

/// This function returns the fields of a DataRow, with `None` for NULL. A damaged row has too few.
#[inline]
pub fn fields(row: &[u8]) -> impl Iterator<Item = Option<&[u8]>> {
    let mut row = Cursor(row.get(2..).unwrap_or_default());
    std::iter::from_fn(move || match row.u32()? {
        u32::MAX => Some(None),
        length => row.take(length as usize).map(Some),
    })
}
