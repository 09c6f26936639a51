//! A JVM gets faster over several passes of the same work, so a peer is measured only once it has stopped doing so.

use std::time::Duration;

use crate::contenders::Cost;

/// Two passes agree when their CPU times differ by no more than this share.
const TOLERANCE: f64 = 0.1;
const MOST_PASSES: u64 = 8;

/// This function repeats `pass`, which is given its number from 1, until two passes in a row agree.
pub fn warm_up(peer: &str, mut pass: impl FnMut(u64) -> Cost) {
    let mut earlier: Option<Duration> = None;
    for number in 1..=MOST_PASSES {
        let cpu = pass(number).usage.cpu;
        eprintln!(
            "  {peer} warms up: pass {number} took {:.1} CPU seconds",
            cpu.as_secs_f64()
        );
        if earlier.is_some_and(|earlier| earlier.abs_diff(cpu) <= cpu.mul_f64(TOLERANCE)) {
            return;
        }
        earlier = Some(cpu);
    }
    panic!("no two of {MOST_PASSES} passes of {peer} agreed; run the benchmark on a quiet machine, or make it larger");
}
