//! This module limits how fast this node sends to one shard.
//!
//! The limiter starts at the shard's whole limit. Throttling means that others write there too, so the limiter cuts its
//! share and then grows it again, slowly at first. Writers that all do so come to share the limit, without knowing of
//! each other. The rates of growth were chosen by a search on a simulation like that of the tests below.

use std::time::{Duration, Instant};

pub const RECORDS_A_SECOND: f64 = 1000.0;
pub const BYTES_A_SECOND: f64 = 1_048_576.0;
/// Credit comes in portions, so that calls are few and full: eight shards' portions make one.
pub const TICK: Duration = Duration::from_micros(62_500);

/// Credit is measured in seconds at the present rate. A shard forgives about one second's excess.
const MOST_CREDIT: f64 = 0.25;
/// Without this bound, a large record at a small share would silence the shard for minutes.
const MOST_DEBT: f64 = 10.0;
const LEAST_SHARE: f64 = 0.005;
/// The throttled part of the answers means something only after this many of them, or after this long.
const SAMPLE_RECORDS: usize = 20;
const SAMPLE_TIME: Duration = Duration::from_secs(1);

/// A sample counts the answers since the rate was last judged.
#[derive(Debug, Clone, Copy)]
struct Sample {
    since: Instant,
    records: usize,
    throttled: usize,
}

impl Sample {
    fn starting_at(since: Instant) -> Self {
        Self {
            since,
            records: 0,
            throttled: 0,
        }
    }
}

#[derive(Debug, Clone)]
pub struct RateLimiter {
    share: f64,
    /// The credits for records and for bytes are in seconds at the shard's whole limit.
    credit: [f64; 2],
    refilled_at: Instant,
    cut_at: Instant,
    /// Since the last cut, calls have gone unthrottled for this long, less the time that an answer takes.
    unthrottled: Duration,
    sample: Sample,
    /// This was the share before the present run of cuts.
    before_cuts: Option<f64>,
    /// This part of the records is throttled even when fewer are sent.
    background: f64,
}

pub fn cost(bytes: usize) -> [f64; 2] {
    [1.0 / RECORDS_A_SECOND, bytes as f64 / BYTES_A_SECOND]
}

impl RateLimiter {
    pub fn new(now: Instant) -> Self {
        let sample = Sample::starting_at(now);
        Self {
            share: 1.0,
            credit: [MOST_CREDIT; 2],
            refilled_at: now,
            cut_at: now,
            unthrottled: Duration::ZERO,
            sample,
            before_cuts: None,
            background: 0.0,
        }
    }

    pub fn share(&self) -> f64 {
        self.share
    }

    pub fn refill(&mut self, now: Instant) {
        let elapsed = now.duration_since(self.refilled_at).as_secs_f64();
        self.refilled_at = now;
        self.share = (self.share + elapsed * self.growth(now)).min(1.0);
        self.credit = self
            .credit
            .map(|credit| (credit + elapsed * self.share).min(MOST_CREDIT * self.share));
    }

    /// This method returns by how much the share grows in a second.
    fn growth(&self, now: Instant) -> f64 {
        let share = self.share;
        let calm = now.duration_since(self.cut_at).as_secs_f64().min(10.0);
        // The root and the constant let small shares gain on large ones.
        let steady = (0.07 * share + 0.005 * share.sqrt() + 0.0005) * (1.0 + calm);
        // A shard that is full throttles each writer again soon, though later the smaller its share is. If that does not
        // happen, another writer has stopped, and its share is taken before the shard's allowance of a second is lost.
        let overdue = self.unthrottled.as_secs_f64() - (0.3 + 0.035 / share);
        steady + share * (20.0 * overdue).clamp(0.0, 5.0)
    }

    /// An urgent record may use the next portion early.
    pub fn allows(&self, is_urgent: bool) -> bool {
        let least = if is_urgent {
            -TICK.as_secs_f64() * self.share
        } else {
            0.0
        };
        self.credit.iter().all(|credit| *credit > least)
    }

    pub fn spend(&mut self, bytes: usize) {
        for (credit, cost) in self.credit.iter_mut().zip(cost(bytes)) {
            *credit = (*credit - cost).max(-MOST_DEBT * self.share);
        }
    }

    /// This method takes in what became of the records of one call.
    pub fn answered(&mut self, sent_at: Instant, now: Instant, records: usize, throttled: usize) {
        // A call from before the last cut cannot show whether that was enough.
        if sent_at < self.cut_at {
            return;
        }
        self.sample.records += records;
        self.sample.throttled += throttled;
        let Sample {
            since,
            records,
            throttled,
        } = self.sample;
        if records < SAMPLE_RECORDS && now.duration_since(since) < SAMPLE_TIME {
            return;
        }
        self.sample = Sample::starting_at(now);
        let part = throttled as f64 / records as f64;
        if part > self.background {
            self.cut(now, part);
        } else if throttled > 0 {
            // The estimate decays, so that it is put to the test again.
            self.background *= 0.998;
        } else {
            self.background *= 0.9;
            self.unthrottled = sent_at
                .duration_since(self.cut_at)
                .saturating_sub(now.duration_since(sent_at));
            if now.duration_since(self.cut_at) > SAMPLE_TIME {
                self.before_cuts = None;
            }
        }
    }

    fn cut(&mut self, now: Instant, throttled_part: f64) {
        // If under half was throttled, then halving the rate cures it, unless the rate is not the cause.
        let before = self.before_cuts.take().unwrap_or(self.share);
        if throttled_part < 0.5 && self.share < before / 2.5 {
            self.share = before;
            self.background = (throttled_part * 1.5 + 0.1).min(0.6);
            return;
        }
        self.before_cuts = (throttled_part < 0.5).then_some(before);
        self.share = (self.share * (1.0 - 1.3 * throttled_part).max(0.45)).max(LEAST_SHARE);
        self.credit = self.credit.map(|credit| credit.min(0.0));
        self.cut_at = now;
        self.unthrottled = Duration::ZERO;
    }
}

#[cfg(test)]
mod tests {
    use std::collections::VecDeque;

    use rand::rngs::StdRng;
    use rand::{RngExt, SeedableRng};

    use super::*;

    /// Writers with a backlog share a shard for two minutes of made-up time. Gives the part of its limit that was used,
    /// and the part of the records that was throttled, both after the first ten seconds.
    fn contend(writers: usize, round_trip: u32, background: f64) -> (f64, f64) {
        let start = Instant::now();
        let mut random = StdRng::seed_from_u64(1);
        let mut limiters = vec![RateLimiter::new(start); writers];
        let mut in_flight = VecDeque::new();
        let mut room = RECORDS_A_SECOND;
        let mut sent = 0;
        let mut taken = 0;
        for millisecond in 0..120_000 {
            let now = start + Duration::from_millis(millisecond.into());
            room = (room + 1.0).min(RECORDS_A_SECOND);
            while let Some((_, writer, sent_at, records, throttled)) =
                in_flight.pop_front_if(|it: &mut (u32, usize, _, _, _)| it.0 <= millisecond)
            {
                limiters[writer].answered(sent_at, now, records, throttled);
            }
            for (writer, limiter) in limiters
                .iter_mut()
                .enumerate()
                .filter(|(writer, _)| (millisecond as usize + writer * 17).is_multiple_of(63))
            {
                limiter.refill(now);
                let records = std::iter::from_fn(|| limiter.allows(false).then(|| limiter.spend(100))).count();
                let accepted = (0..records)
                    .filter(|_| !random.random_bool(background))
                    .count()
                    .min(room as usize);
                room -= accepted as f64;
                if records > 0 {
                    in_flight.push_back((millisecond + round_trip, writer, now, records, records - accepted));
                }
                if millisecond >= 10_000 {
                    sent += records;
                    taken += accepted;
                }
            }
        }
        (taken as f64 / 110_000.0, 1.0 - taken as f64 / sent as f64)
    }

    #[test]
    fn writers_that_share_a_shard_fill_it_and_are_seldom_throttled() {
        for (writers, round_trip) in [(1, 20), (2, 20), (3, 100), (10, 20), (10, 300)] {
            let (used, throttled) = contend(writers, round_trip, 0.0);
            assert!(
                used > 0.9 && throttled < 0.05,
                "{writers} writers, {round_trip} ms: {used} used, {throttled} throttled"
            );
        }
        let (used, throttled) = contend(50, 20, 0.0);
        assert!(used > 0.9 && throttled < 0.15, "{used} used, {throttled} throttled");
    }

    #[test]
    fn a_writer_takes_the_whole_shard_within_a_second_and_a_half_of_its_last_throttle() {
        let start = Instant::now();
        let mut limiter = RateLimiter::new(start);
        for tick in 0..24 {
            let (sent_at, throttled) = (start + TICK * tick, if tick < 2 { 50 } else { 0 });
            limiter.refill(sent_at);
            limiter.answered(sent_at, sent_at + Duration::from_millis(20), 50, throttled);
            assert!(tick != 2 || limiter.share() < 0.25);
        }
        assert_eq!(limiter.share(), 1.0);
    }

    #[test]
    fn throttling_that_the_rate_does_not_cause_does_not_choke_it() {
        for (background, least) in [(0.01, 0.2), (0.1, 0.7), (0.3, 0.4)] {
            let (used, _) = contend(1, 20, background);
            assert!(used > least, "{background} throttled: {used} used");
        }
    }
}
