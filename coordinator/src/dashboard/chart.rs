//! The charts show throughput and lag over time.

use maud::{Markup, html};
use tailrace_proto::Flow;

use super::text;
use crate::flow::{KEPT_SECONDS, STEP_SECONDS, Sample};

const SPANS: [u64; 4] = [120, 600, 1800, KEPT_SECONDS];
/// The scales are in seconds. Each is a round number, and so is its half.
const LAG_SCALES: [f64; 12] = [
    0.2, 1.0, 2.0, 10.0, 30.0, 60.0, 120.0, 600.0, 1800.0, 3600.0, 7200.0, 21_600.0,
];
const HEIGHT: f64 = 100.0;

pub(super) fn charts(history: &[Sample]) -> Markup {
    let oldest = history.first().map_or(0, |sample| sample.seconds_ago);
    let span = SPANS.into_iter().find(|span| *span >= oldest).unwrap_or(KEPT_SECONDS);
    let points = |value: fn(&Flow) -> Option<f64>| -> Vec<_> {
        history
            .iter()
            .filter_map(|it| Some((span.saturating_sub(it.seconds_ago), value(&it.flow)?)))
            .collect()
    };
    let (rates, lags) = (
        points(|flow| Some(flow.rows_per_second)),
        points(|flow| flow.max_lag_seconds),
    );
    html! {
        div.pair {
            section #throughput {
                h2 { "Throughput" small { "rows a second" } }
                (chart(&rates, span, rate_scale, text::rounded))
            }
            section #lag {
                h2 { "Lag" small { "of the task furthest behind" } }
                (chart(&lags, span, lag_scale, text::duration))
            }
        }
    }
}

fn rate_scale(peak: f64) -> f64 {
    let power = 10f64.powf(peak.max(10.0).log10().floor());
    [1.0, 2.0, 4.0, 6.0, 8.0]
        .into_iter()
        .map(|digit| digit * power)
        .find(|top| *top >= peak)
        .unwrap_or(10.0 * power)
}

fn lag_scale(peak: f64) -> f64 {
    LAG_SCALES
        .into_iter()
        .find(|top| *top >= peak)
        .unwrap_or((peak / 86_400.0).ceil() * 86_400.0)
}

/// `points` are seconds from the left edge, and values.
fn chart(points: &[(u64, f64)], span: u64, scale: fn(f64) -> f64, label: fn(f64) -> String) -> Markup {
    let top = scale(points.iter().map(|(_, value)| *value).fold(0.0, f64::max));
    let ago = |seconds: u64| format!("{} ago", text::duration(seconds as f64));
    let corner = |(x, value): &(u64, f64)| format!("L{x} {:.1}", HEIGHT * (1.0 - value / top));
    let (mut line, mut area) = (String::new(), String::new());
    // A time without a leader is left as a gap.
    for run in points.chunk_by(|(left, _), (right, _)| right - left <= STEP_SECONDS) {
        let corners: String = run.iter().map(corner).collect();
        line += &format!("M{}h0", &corners[1..]);
        area += &format!("M{} {HEIGHT}{corners}V{HEIGHT}z", run[0].0);
    }
    html! {
        div.chart {
            div.levels { @for level in [top, top / 2.0, 0.0] { span { (label(level)) } } }
            svg viewBox={ "0 0 " (span) " " (HEIGHT) } preserveAspectRatio="none" role="img"
                aria-label={ "Latest: " (points.last().map_or(text::ABSENT.to_owned(), |(_, it)| label(*it))) } {
                path.grid d={ "M0 0H" (span) "M0 " (HEIGHT / 2.0) "H" (span) "M0 " (HEIGHT) "H" (span) } {}
                path.area d=(area) {}
                path.line d=(line) {}
            }
            div.times { span { (ago(span)) } span { (ago(span / 2)) } span { "now" } }
        }
    }
}
