use std::time::{SystemTime, UNIX_EPOCH};

const MICROS_A_DAY: i64 = 86_400_000_000;
/// There are this many days from 0000-03-01 to 1970-01-01. Years counted from March put the leap day last.
const EPOCH_DAY: i64 = 719_468;
const DAYS_IN_400_YEARS: i64 = 146_097;

/// A local date and time has no zone, and is as the source stored it. Unlike a date library's, it may be an invalid
/// date, such as `0000-00-00` or `2019-07-00`.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Hash)]
pub struct LocalDateTime {
    pub year: u16,
    pub month: u8,
    pub day: u8,
    pub hour: u8,
    pub minute: u8,
    pub second: u8,
    pub micros: u32,
}

impl LocalDateTime {
    /// This method returns the days since 1970, if the date is valid.
    pub fn epoch_days(&self) -> Option<i64> {
        epoch_day(self.year.into(), self.month, self.day)
    }

    /// This method returns the microseconds since 1970, read as UTC, if the date is valid.
    pub fn epoch_micros(&self) -> Option<i64> {
        let seconds = i64::from(self.hour) * 3600 + i64::from(self.minute) * 60 + i64::from(self.second);
        Some(self.epoch_days()? * MICROS_A_DAY + seconds * 1_000_000 + i64::from(self.micros))
    }

    pub fn from_epoch_micros(micros: i64) -> Self {
        let (year, month, day) = civil_date(micros.div_euclid(MICROS_A_DAY));
        let of_day = micros.rem_euclid(MICROS_A_DAY);
        Self {
            year: year as u16,
            month,
            day,
            hour: (of_day / 3_600_000_000) as u8,
            minute: (of_day / 60_000_000 % 60) as u8,
            second: (of_day / 1_000_000 % 60) as u8,
            micros: (of_day % 1_000_000) as u32,
        }
    }
}

/// This function returns the days since 1970, if the date is valid. The year before 1 is 0.
#[inline]
pub fn epoch_day(year: i64, month: u8, day: u8) -> Option<i64> {
    let (month, day) = (i64::from(month), i64::from(day));
    let days_in_month = match month {
        2 if year % 4 == 0 && (year % 100 != 0 || year % 400 == 0) => 29,
        2 => 28,
        4 | 6 | 9 | 11 => 30,
        1..=12 => 31,
        _ => return None,
    };
    if !(1..=days_in_month).contains(&day) {
        return None;
    }
    let year = year - i64::from(month <= 2);
    let day_of_year = (153 * ((month + 9) % 12) + 2) / 5 + day - 1;
    Some(year * 365 + year.div_euclid(4) - year.div_euclid(100) + year.div_euclid(400) + day_of_year - EPOCH_DAY)
}

#[inline]
fn civil_date(epoch_day: i64) -> (i64, u8, u8) {
    let days = epoch_day + EPOCH_DAY;
    let of_era = days.rem_euclid(DAYS_IN_400_YEARS);
    let year_of_era = (of_era - of_era / 1460 + of_era / 36_524 - of_era / 146_096) / 365;
    let day_of_year = of_era - (365 * year_of_era + year_of_era / 4 - year_of_era / 100);
    let from_march = (5 * day_of_year + 2) / 153;
    let month = (from_march + 2) % 12 + 1;
    let year = days.div_euclid(DAYS_IN_400_YEARS) * 400 + year_of_era + i64::from(month <= 2);
    (year, month as u8, (day_of_year - (153 * from_march + 2) / 5 + 1) as u8)
}

/// This function formats any count of days since 1970 in ISO 8601, which gives a sign to years beyond four digits.
pub fn distant_date(epoch_day: i64) -> String {
    match (i32::try_from(epoch_day), civil_date(epoch_day)) {
        (Ok(i32::MAX), _) => "infinity".into(),
        (Ok(i32::MIN), _) => "-infinity".into(),
        (_, (year @ 0..=9999, month, day)) => format!("{year:04}-{month:02}-{day:02}"),
        (_, (year, month, day)) => format!("{year:+05}-{month:02}-{day:02}"),
    }
}

/// This function formats an instant in ISO 8601, unless it lies in the years 0 to 9999, which a [`LocalDateTime`] holds.
#[inline]
pub fn distant_instant(micros: i64) -> Option<String> {
    match micros {
        -62_167_219_200_000_000..253_402_300_800_000_000 => None,
        i64::MAX => Some("infinity".into()),
        i64::MIN => Some("-infinity".into()),
        _ => {
            let LocalDateTime {
                hour,
                minute,
                second,
                micros: fraction,
                ..
            } = LocalDateTime::from_epoch_micros(micros);
            let date = distant_date(micros.div_euclid(MICROS_A_DAY));
            Some(format!("{date}T{hour:02}:{minute:02}:{second:02}.{fraction:06}Z"))
        }
    }
}

/// The text has the form `YYYY-MM-DD hh:mm:ss.ffffff`.
impl std::fmt::Display for LocalDateTime {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let Self {
            year,
            month,
            day,
            hour,
            minute,
            second,
            micros,
        } = self;
        write!(
            f,
            "{year:04}-{month:02}-{day:02} {hour:02}:{minute:02}:{second:02}.{micros:06}"
        )
    }
}

pub fn now_micros() -> i64 {
    SystemTime::now()
        .duration_since(UNIX_EPOCH)
        .map_or(0, |since| since.as_micros() as i64)
}

/// This function formats a time in microseconds since 1970, as in `2026-01-31T09:30:00.000001Z`.
pub fn rfc3339(micros: i64) -> String {
    const END_OF_9999: i64 = 253_402_300_799_999_999;
    let since_1970 = std::time::Duration::from_micros(micros.clamp(0, END_OF_9999) as u64);
    humantime::format_rfc3339_micros(std::time::UNIX_EPOCH + since_1970).to_string()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn date(year: u16, month: u8, day: u8) -> LocalDateTime {
        LocalDateTime {
            year,
            month,
            day,
            ..LocalDateTime::default()
        }
    }

    #[test]
    fn known_dates_have_their_day_numbers() {
        assert_eq!(date(1970, 1, 1).epoch_days(), Some(0));
        assert_eq!(date(2000, 2, 29).epoch_days(), Some(11_016));
        assert_eq!(date(1000, 1, 1).epoch_days(), Some(-354_285));
        assert_eq!(date(9999, 12, 31).epoch_days(), Some(2_932_896));
    }

    #[test]
    fn unreal_dates_have_none() {
        for unreal in [date(0, 0, 0), date(2019, 7, 0), date(1900, 2, 29), date(2021, 4, 31)] {
            assert_eq!(unreal.epoch_days(), None);
        }
    }

    #[test]
    fn instants_survive_a_round_trip() {
        for day in (-719_528..2_932_896).step_by(97) {
            let micros = day * MICROS_A_DAY + 45_296_000_007;
            assert_eq!(LocalDateTime::from_epoch_micros(micros).epoch_micros(), Some(micros));
        }
    }
}
