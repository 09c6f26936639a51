//! The change model holds some types as text, which loses nothing. Debezium writes them in forms of its own.

use std::io::Write;

use tailrace_format_json::{self as json, put};

const MICROS_A_SECOND: i128 = 1_000_000;
const SECONDS_A_DAY: i128 = 86_400;
/// Debezium gives a month 30.4375 days.
const SECONDS_A_MONTH: i128 = 2_629_800;

/// These are the parts of an ISO 8601 duration, each with its own sign.
#[derive(Default)]
pub struct Interval {
    years: i128,
    months: i128,
    days: i128,
    hours: i128,
    minutes: i128,
    micros: i128,
}

impl Interval {
    /// This function returns `None` for an infinite interval.
    pub fn parse(text: &str) -> Option<Self> {
        let body = text.strip_prefix('P')?;
        let (date, time) = body.split_once('T').unwrap_or((body, ""));
        let mut interval = Self::default();
        for (part, is_time) in [(date, false), (time, true)] {
            for field in part.split_inclusive(|letter: char| letter.is_ascii_uppercase()) {
                let (number, unit) = field.split_at_checked(field.len() - 1)?;
                let whole = || number.parse::<i64>().ok().map(i128::from);
                match (unit, is_time) {
                    ("Y", false) => interval.years = whole()?,
                    ("M", false) => interval.months = whole()?,
                    ("D", false) => interval.days = whole()?,
                    ("H", true) => interval.hours = whole()?,
                    ("M", true) => interval.minutes = whole()?,
                    ("S", true) => interval.micros = micros_of_seconds(number)?,
                    _ => return None,
                }
            }
        }
        Some(interval)
    }

    pub fn write_micros(&self, out: &mut Vec<u8>) {
        let of_date = (self.years * 12 + self.months) * SECONDS_A_MONTH + self.days * SECONDS_A_DAY;
        let seconds = of_date + self.hours * 3600 + self.minutes * 60;
        json::integer(out, seconds * MICROS_A_SECOND + self.micros);
    }

    /// Debezium writes each part, zeros too.
    pub fn write_iso(&self, out: &mut Vec<u8>) {
        let Self {
            years,
            months,
            days,
            hours,
            minutes,
            micros,
        } = self;
        let sign = if *micros < 0 { "-" } else { "" };
        let _ = write!(
            out,
            "\"P{years}Y{months}M{days}DT{hours}H{minutes}M{sign}{}",
            micros.abs() / MICROS_A_SECOND
        );
        write_fraction(out, micros.abs());
        put(out, "S\"");
    }
}

fn micros_of_seconds(text: &str) -> Option<i128> {
    let (whole, fraction) = text.split_once('.').unwrap_or((text, ""));
    format!("{whole}{fraction:0<6.6}").parse::<i64>().ok().map(i128::from)
}

fn write_fraction(out: &mut Vec<u8>, micros: i128) {
    let fraction = format!(".{:06}", micros % MICROS_A_SECOND);
    put(out, fraction.trim_end_matches('0').trim_end_matches('.'));
}

/// This function writes a time such as `21:32:03.5+02` in UTC.
pub fn zoned_time(out: &mut Vec<u8>, text: &str) {
    let micros_of = |clock: &str| {
        let parts = clock.split(':').zip([3600, 60, 1]);
        parts
            .map(|(part, unit)| Some(micros_of_seconds(part)? * unit))
            .sum::<Option<i128>>()
    };
    let in_utc = || {
        let (local, east) = text.split_once(['+', '-'])?;
        let east = micros_of(east)? * if text.contains('-') { -1 } else { 1 };
        Some((micros_of(local)? - east).rem_euclid(SECONDS_A_DAY * MICROS_A_SECOND))
    };
    let Some(micros) = in_utc() else {
        return json::string(out, text);
    };
    let seconds = micros / MICROS_A_SECOND;
    let _ = write!(
        out,
        "\"{:02}:{:02}:{:02}",
        seconds / 3600,
        seconds / 60 % 60,
        seconds % 60
    );
    write_fraction(out, micros);
    put(out, "Z\"");
}

/// This function writes the bits as a little-endian number in the fewest bytes.
pub fn bits(out: &mut Vec<u8>, digits: &str) {
    let byte = |digits: &[u8]| digits.iter().fold(0, |byte, digit| byte << 1 | digit & 1);
    let significant = digits.trim_start_matches('0').as_bytes();
    json::base64(out, &Vec::from_iter(significant.rchunks(8).map(byte)));
}
