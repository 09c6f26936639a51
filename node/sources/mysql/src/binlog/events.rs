//! The event reader gives each event of the binlog once and in order, whichever connection it comes from.

use std::ops::Deref;
use std::path::Path;

use futures_util::FutureExt;
use tailrace_change::{Error, ErrorKind, Result};

use super::connection::{Connection, explain};
use super::cursor::Cursor;
use super::event::Event;
use super::shared::{End, Handover, Member, Sharing};
use super::stream::StreamEvent;
use crate::executed_set::ExecutedSet;
use crate::server::{Host, Session};

pub struct Events {
    feed: Feed,
    host: Host,
    cursor: Cursor,
    /// A new feed may begin with events that have been given out already. It has come this far among them.
    repeating: Option<Box<Cursor>>,
    sharing: Option<Box<Sharing>>,
}

pub enum Feed {
    Own(Box<Connection>),
    Shared(Member),
    /// The task has left a shared log, and its own connection is being made.
    Awaited(Handover),
    Failed(Box<Error>),
}

impl Deref for Events {
    type Target = Cursor;

    #[inline]
    fn deref(&self) -> &Cursor {
        &self.cursor
    }
}

impl Events {
    /// This function asks for all that `executed_set` does not hold. Large compressed transactions wait in `spill_dir`.
    pub async fn open(session: Session, executed_set: &ExecutedSet, spill_dir: &Path) -> Result<Self> {
        let host = session.host.clone();
        Ok(Self::new(
            Connection::open(session, executed_set, spill_dir).await?,
            host,
        ))
    }

    pub(super) fn new(connection: Connection, host: Host) -> Self {
        Self {
            feed: Feed::Own(connection.into()),
            host,
            cursor: Cursor::default(),
            repeating: None,
            sharing: None,
        }
    }

    pub(super) fn allow_sharing(&mut self, sharing: Option<Sharing>) {
        self.sharing = sharing.map(Box::new);
    }

    /// This method joins or offers a shared log, if that is due. The task has read the transactions in `executed_set`.
    #[inline]
    pub(super) fn share(&mut self, executed_set: &ExecutedSet) {
        if let Some(sharing) = &mut self.sharing
            && self.repeating.is_none()
            && let Some(start) = sharing.step(&mut self.feed, &self.cursor, executed_set)
        {
            self.feed_starts_at(start);
        }
    }

    /// This method returns the next event, if it has already arrived.
    #[inline]
    pub fn ready(&mut self) -> Option<Result<Event>> {
        match &mut self.feed {
            Feed::Own(connection) if self.repeating.is_none() => Some(match connection.ready()? {
                Ok(item) => Ok(self.cursor.advance(item)),
                Err(failure) => Err(explain(&failure, &self.host, &self.cursor.log_position)),
            }),
            _ => self.ready_in_any_feed(),
        }
    }

    fn ready_in_any_feed(&mut self) -> Option<Result<Event>> {
        loop {
            let item = match &mut self.feed {
                Feed::Own(connection) => connection.ready()?.map_err(End::from),
                Feed::Shared(member) => member.ready()?,
                Feed::Awaited(handover) => {
                    let handed = handover.now_or_never()?;
                    self.take_over(handed.ok());
                    continue;
                }
                Feed::Failed(error) => return Some(Err((**error).clone())),
            };
            if let Some(event) = self.accept(item) {
                return Some(Ok(event));
            }
        }
    }

    /// The call may be cancelled.
    pub async fn wait(&mut self) -> Result<Event> {
        loop {
            let item = match &mut self.feed {
                Feed::Own(connection) => connection.wait().await.map_err(End::from),
                Feed::Shared(member) => member.wait().await,
                Feed::Awaited(handover) => {
                    let handed = handover.await;
                    self.take_over(handed.ok());
                    continue;
                }
                Feed::Failed(error) => return Err((**error).clone()),
            };
            if let Some(event) = self.accept(item) {
                return Ok(event);
            }
        }
    }

    /// This method returns the event if it is a new one, and changes the feed if that has ended.
    #[inline]
    fn accept(&mut self, item: Result<StreamEvent, End>) -> Option<Event> {
        match item {
            Ok(item) if self.is_repeat(&item) => {}
            Ok(item) => return Some(self.cursor.advance(item)),
            Err(End::Left(handover)) => self.feed = Feed::Awaited(handover),
            Err(End::Failed(failure)) => {
                self.feed = Feed::Failed(explain(&failure, &self.host, &self.cursor.log_position).into());
            }
        }
        None
    }

    #[inline]
    fn is_repeat(&mut self, item: &StreamEvent) -> bool {
        let Some(repeating) = &mut self.repeating else {
            return false;
        };
        repeating.advance(item.clone());
        // The feed may leap over the cursor, where it leaves out transactions that the task has.
        let is_repeat = self.cursor.has_reached(repeating);
        if repeating.has_reached(&self.cursor) {
            self.repeating = None;
        }
        is_repeat
    }

    fn take_over(&mut self, handed: Option<Result<(Connection, Cursor)>>) {
        let lost = || Error::of(ErrorKind::Interrupted, "no connection has replaced the shared one");
        match handed.unwrap_or_else(|| Err(lost())) {
            Ok((connection, start)) => {
                self.feed = Feed::Own(connection.into());
                self.feed_starts_at(start);
            }
            Err(error) => self.feed = Feed::Failed(error.into()),
        }
        if let Some(sharing) = &mut self.sharing {
            sharing.back_off();
        }
    }

    /// A feed never starts beyond the cursor.
    fn feed_starts_at(&mut self, start: Cursor) {
        self.repeating = (!start.has_reached(&self.cursor)).then(|| start.into());
    }
}
