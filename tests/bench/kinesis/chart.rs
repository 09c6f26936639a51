use std::path::Path;

use super::Point;

const PANEL: (f64, f64) = (330.0, 220.0);
const TOP: f64 = 50.0;
/// A series has a name, a colour, dashes and a value.
type Series = (&'static str, &'static str, &'static str, fn(&Point) -> f64);
const SERIES: [Series; 3] = [
    ("Limit, with order kept", "#888888", "2 3", Point::ceiling),
    ("Tailrace, measured", "#0b6bcb", "none", |point| point.measured),
    (
        "DMS's formula for 8 threads of 4 queues, not measured",
        "#c2570c",
        "7 4",
        Point::formula,
    ),
];

pub fn draw(path: &Path, by_round_trip: &[Point], by_skew: &[Point], limit: f64) {
    let mut svg = String::from(
        r#"<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 820 330" font-family="sans-serif" font-size="12">
<rect width="820" height="330" fill="white"/>
<text transform="translate(14 160) rotate(-90)" text-anchor="middle">records a second</text>
"#,
    );
    for ((name, colour, dashes, _), x) in SERIES.into_iter().zip([70, 260, 430]) {
        svg += &format!(
            "<path d='M{x} 18h26' stroke='{colour}' stroke-width='2' stroke-dasharray='{dashes}'/><text x='{}' y='22'>{name}</text>\n",
            x + 32
        );
    }
    svg += &panel(
        70.0,
        "round trip in ms, with even keys",
        by_round_trip,
        limit,
        |point| point.round_trip_ms as f64,
    );
    svg += &panel(
        470.0,
        "% of the changes that one key gets, at 20 ms",
        by_skew,
        limit,
        |point| point.hot * 100.0,
    );
    std::fs::create_dir_all(path.parent().unwrap()).unwrap();
    std::fs::write(path, svg + "</svg>\n").unwrap();
}

/// Its horizontal axis is logarithmic.
fn panel(left: f64, title: &str, points: &[Point], limit: f64, along: fn(&Point) -> f64) -> String {
    let (least, most) = (along(&points[0]).ln(), along(&points[points.len() - 1]).ln());
    let x = |point: &Point| (left + (along(point).ln() - least) / (most - least) * PANEL.0).round();
    let y = |rate: f64| (TOP + PANEL.1 * (1.0 - rate / limit)).round();
    let mut svg = format!(
        "<text x='{}' y='{}' text-anchor='middle'>{title}</text>\n",
        left + PANEL.0 / 2.0,
        y(0.0) + 42.0
    );
    for rate in (0..=4).map(|quarter| limit * f64::from(quarter) / 4.0) {
        svg += &format!(
            "<path d='M{left} {0}h{1}' stroke='#e3e3e3'/><text x='{2}' y='{0}' dy='4' text-anchor='end'>{rate}</text>\n",
            y(rate),
            PANEL.0,
            left - 8.0
        );
    }
    for point in points {
        svg += &format!(
            "<text x='{}' y='{}' text-anchor='middle'>{}</text>",
            x(point),
            y(0.0) + 20.0,
            along(point) as f32
        );
        svg += &format!(
            "<circle cx='{}' cy='{}' r='3' fill='{}'/>\n",
            x(point),
            y(point.measured),
            SERIES[1].1
        );
    }
    for (_, colour, dashes, value) in SERIES {
        let line: Vec<_> = points
            .iter()
            .map(|point| format!("{},{}", x(point), y(value(point))))
            .collect();
        svg += &format!(
            "<polyline points='{}' fill='none' stroke='{colour}' stroke-width='2' stroke-dasharray='{dashes}'/>\n",
            line.join(" ")
        );
    }
    svg
}
