//! Keeps the catalog in step with the log, and the selection with the catalog.

use std::time::{Duration, Instant};

use tailrace_change::{ControlEvent, Result};

use super::Follower;
use crate::config::Start;
use crate::history::Place;
use crate::schema::{Listing, Tracker};

/// It lets a run of DDL end first, and a table that has made way for another be told from one that is gone.
const LISTING_DELAY: Duration = Duration::from_secs(10);

impl Follower<'_> {
    pub fn await_listing(&mut self, listing: Listing) {
        self.holds_goal = !self.position.schema.listed_lookalikes(&self.maps.selection, &listing).is_empty();
        self.maps.checks_grants = self.host.login.config.start == Start::Copy && !listing.is_complete;
        self.catalog.await_listing(listing);
    }

    pub(super) fn tracker(&mut self) -> Tracker<'_> {
        let requirements = self.sender.task.requirements;
        Tracker::new(&mut self.catalog, &mut self.position.schema, &mut self.maps.selection, requirements)
    }

    pub(super) fn track(&mut self, step: impl FnOnce(&mut Tracker)) {
        self.track_and_copy(step, false);
    }

    /// `copies`: a table that comes into the selection has rows that the log has not brought.
    fn track_and_copy(&mut self, step: impl FnOnce(&mut Tracker), copies: bool) {
        let lookalikes = self.maps.selection.lookalikes.clone();
        let mut tracker = self.tracker();
        step(&mut tracker);
        let Tracker { notes, wants_listing, .. } = tracker;
        for note in notes {
            if let ControlEvent::Lineage(descent) = &note {
                self.renamed.extend(descent.receiver().cloned());
            }
            self.batch.add_event(note);
        }
        if wants_listing {
            self.listing_due.get_or_insert_with(|| Instant::now() + LISTING_DELAY);
        }
        if lookalikes != self.maps.selection.lookalikes {
            let has_gained = !self.maps.selection.lookalikes.is_subset(&lookalikes);
            self.position.copy.select(self.maps.selection.clone(), copies && has_gained);
            self.maps.forget();
        }
    }

    pub(super) fn catch_up(&mut self, reached: &Place) {
        if self.catalog.awaited().is_some_and(|listing| reached.has_reached(&listing.end)) {
            let known = self.position.schema.clone();
            self.track_and_copy(|tracker| tracker.catch_up(reached), self.host.login.config.start == Start::Copy);
            self.moved |= known != self.position.schema;
            self.holds_goal = false;
        }
    }

    #[inline]
    pub(super) fn is_catalog_behind(&self) -> bool {
        !self.maps.learnt.is_empty() || self.listing_due.is_some() || self.catalog.awaited().is_some()
    }

    /// It is called between transactions.
    pub(super) async fn keep_catalog(&mut self) -> Result<()> {
        for (name, shape) in std::mem::take(&mut self.maps.learnt) {
            self.tracker().learn(&name, shape);
        }
        let is_due = self.catalog.awaited().is_none() && self.listing_due.is_some_and(|due| due <= Instant::now());
        if is_due {
            self.listing_due = None;
            let listing = async {
                let mut session = self.host.connect().await?;
                Listing::read(&mut session, self.dictionary.flavor, &self.maps.selection).await
            };
            let listing = Box::pin(listing).await?;
            self.await_listing(listing);
        }
        if self.catalog.awaited().is_some() {
            self.catch_up(&self.events.place.clone());
        }
        Ok(())
    }
}
