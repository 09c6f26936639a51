//! The fields of dates and times are packed into bits, with a fraction of one byte for every two digits.

use tailrace_change::{Cell, LocalDateTime};

use super::{Parsed, Reader};

const FRACTION_BITS: u32 = 24;

fn fraction_bytes(precision: u8) -> usize {
    usize::from(precision.min(6)).div_ceil(2)
}

fn micros_per_unit(precision: u8) -> u64 {
    [0, 10_000, 100, 1][fraction_bytes(precision)]
}

fn fraction(input: &mut Reader, precision: u8) -> Parsed<u64> {
    Ok(input.big(fraction_bytes(precision))? * micros_per_unit(precision))
}

pub fn date(input: &mut Reader) -> Parsed<LocalDateTime> {
    let bits = input.little(3)?;
    Ok(LocalDateTime {
        year: (bits >> 9) as u16,
        month: (bits >> 5 & 15) as u8,
        day: (bits & 31) as u8,
        ..LocalDateTime::default()
    })
}

pub fn datetime(input: &mut Reader, precision: u8) -> Parsed<LocalDateTime> {
    let fields = input.big(5)? & ((1 << 39) - 1);
    Ok(date_time(fields, fraction(input, precision)?))
}

/// A `TIMESTAMP` cannot hold the first instant of 1970, so the server stores `0000-00-00` as 0.
pub fn timestamp(input: &mut Reader, precision: u8) -> Parsed<Cell> {
    let micros = input.big(4)? * 1_000_000 + fraction(input, precision)?;
    Ok(if micros == 0 {
        Cell::ZeroTimestamp
    } else {
        Cell::Micros(micros as i64)
    })
}

/// The fields and the fraction form one signed number, offset by half its range.
pub fn time(input: &mut Reader, precision: u8) -> Parsed<i64> {
    let bits = 8 * fraction_bytes(precision) as u32;
    let signed = input.big(3 + fraction_bytes(precision))? as i64 - (1 << (23 + bits));
    let magnitude = signed.unsigned_abs();
    Ok(signed.signum()
        * duration(
            magnitude >> bits,
            (magnitude & ((1 << bits) - 1)) * micros_per_unit(precision),
        ))
}

/// This function reads the 64-bit form in which JSON holds a date, with or without a time.
pub fn unpack_date_time(packed: i64) -> LocalDateTime {
    date_time(
        packed.unsigned_abs() >> FRACTION_BITS,
        packed.unsigned_abs() % (1 << FRACTION_BITS),
    )
}

pub fn unpack_time(packed: i64) -> i64 {
    packed.signum()
        * duration(
            packed.unsigned_abs() >> FRACTION_BITS,
            packed.unsigned_abs() % (1 << FRACTION_BITS),
        )
}

fn date_time(fields: u64, micros: u64) -> LocalDateTime {
    let months = fields >> 22;
    LocalDateTime {
        year: (months / 13) as u16,
        month: (months % 13) as u8,
        day: (fields >> 17 & 31) as u8,
        hour: (fields >> 12 & 31) as u8,
        minute: (fields >> 6 & 63) as u8,
        second: (fields & 63) as u8,
        micros: micros as u32,
    }
}

fn duration(fields: u64, micros: u64) -> i64 {
    (((fields >> 12 & 1023) * 3600 + (fields >> 6 & 63) * 60 + (fields & 63)) * 1_000_000 + micros) as i64
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_timestamp_of_zero_is_the_zero_date() {
        assert!(matches!(timestamp(&mut Reader(&[0; 5]), 2), Ok(Cell::ZeroTimestamp)));
        assert!(matches!(
            timestamp(&mut Reader(&[0, 0, 0, 1, 50]), 2),
            Ok(Cell::Micros(1_500_000))
        ));
    }
}
