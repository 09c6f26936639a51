//! This module reads dates and times in the ISO style. The session's zone is UTC, so an offset is always `+00`.

use tailrace_change::{Cell, LocalDateTime, epoch_day};

const MICROS_A_DAY: i64 = 86_400_000_000;

struct Civil {
    year: i64,
    month: u8,
    day: u8,
    micros_of_day: i64,
}

impl Civil {
    fn parse(text: &str) -> Option<Self> {
        let (text, is_bc) = text.strip_suffix(" BC").map_or((text, false), |text| (text, true));
        let text = text.strip_suffix("+00").unwrap_or(text);
        let (year, rest) = text.split_at(text.bytes().position(|byte| byte == b'-')?);
        let year = i64::from(year.parse::<u32>().ok()?);
        Some(Self {
            year: if is_bc { 1 - year } else { year },
            month: pair(rest, 1)?,
            day: pair(rest, 4)?,
            micros_of_day: rest.get(7..).map_or(Some(0), of_day)?,
        })
    }

    fn epoch_day(&self) -> Option<i64> {
        epoch_day(self.year, self.month, self.day)
    }

    fn epoch_micros(&self) -> Option<i64> {
        self.epoch_day()?
            .checked_mul(MICROS_A_DAY)?
            .checked_add(self.micros_of_day)
    }

    fn ordinary(&self) -> Option<Cell> {
        let seconds = self.micros_of_day / 1_000_000;
        (1..=9999)
            .contains(&self.year)
            .then_some(Cell::LocalDateTime(LocalDateTime {
                year: self.year as u16,
                month: self.month,
                day: self.day,
                hour: (seconds / 3600) as u8,
                minute: (seconds / 60 % 60) as u8,
                second: (seconds % 60) as u8,
                micros: (self.micros_of_day % 1_000_000) as u32,
            }))
    }
}

fn pair(text: &str, at: usize) -> Option<u8> {
    match *text.as_bytes().get(at..at + 2)? {
        [tens @ b'0'..=b'9', ones @ b'0'..=b'9'] => Some((tens - b'0') * 10 + (ones - b'0')),
        _ => None,
    }
}

pub fn of_day(text: &str) -> Option<i64> {
    let [hour, minute, second] = [pair(text, 0)?, pair(text, 3)?, pair(text, 6)?].map(i64::from);
    let fraction = match text.get(8..)? {
        "" => 0,
        rest => {
            let digits = rest.strip_prefix('.')?;
            i64::from(digits.parse::<u32>().ok()?) * 10i64.pow(6u32.checked_sub(digits.len() as u32)?)
        }
    };
    Some((hour * 3600 + minute * 60 + second) * 1_000_000 + fraction)
}

pub fn date(text: &str) -> Option<Cell> {
    match text {
        "infinity" => Some(Cell::Int(i32::MAX.into())),
        "-infinity" => Some(Cell::Int(i32::MIN.into())),
        _ => Civil::parse(text).and_then(|date| date.ordinary().or_else(|| date.epoch_day().map(Cell::Int))),
    }
}

pub fn local(text: &str) -> Option<Cell> {
    Civil::parse(text)
        .and_then(|time| time.ordinary())
        .or_else(|| instant(text).map(Cell::Micros))
}

pub fn instant(text: &str) -> Option<i64> {
    match text {
        "infinity" => Some(i64::MAX),
        "-infinity" => Some(i64::MIN),
        _ => Civil::parse(text)?.epoch_micros().filter(|micros| *micros != i64::MAX),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_instant_is_exact_or_refused() {
        for (text, expected) in [
            ("1970-01-01 00:00:00.5+00", Some(500_000)),
            ("1969-12-31 23:59:59.999999", Some(-1)),
            ("0001-12-31 00:00:00+00 BC", Some(-62_135_683_200_000_000)),
            ("10000-01-01 00:00:00", Some(253_402_300_800_000_000)),
            ("294276-12-31 23:59:59", None),
            ("2031-04-04 23:02:03+02", None),
            ("04.04.2031 23:02:03", None),
        ] {
            assert_eq!(instant(text), expected, "{text}");
        }
    }
}
