//! Buckets of whole days in a sink's `timezone`. They are stored by the local date, as if that were a date in UTC.

use jiff::{Timestamp, tz::TimeZone};

pub(super) const DAY: i64 = 86_400_000;

/// How far the zone's clock is ahead of UTC at this time. All times are in milliseconds.
pub fn utc_offset(zone: &TimeZone, time: i64) -> i64 {
    Timestamp::from_millisecond(time).map_or(0, |time| i64::from(zone.to_offset(time).seconds()) * 1000)
}

/// The time under which an event is stored in buckets of this size.
pub fn stored_time(size: i64, time: i64, utc_offset: i64) -> i64 {
    if size % DAY == 0 { time.saturating_add(utc_offset) } else { time }
}

/// When the bucket that is stored under this time begins.
pub(super) fn real_start(zone: &TimeZone, size: i64, stored: i64) -> i64 {
    let midnight = || zone.to_timestamp(TimeZone::UTC.to_datetime(Timestamp::from_millisecond(stored).ok()?)).ok();
    if size % DAY == 0 { midnight().map_or(stored, Timestamp::as_millisecond) } else { stored }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::statistics::Page;

    #[test]
    fn a_time_is_counted_on_its_local_day() {
        let mut random = fastrand::Rng::with_seed(1);
        for name in ["Europe/Berlin", "America/Santiago", "Asia/Kolkata", "Pacific/Kiritimati", "UTC"] {
            let zone = TimeZone::get(name).unwrap();
            for _ in 0..5000 {
                let time = random.i64(1_767_225_600_000..1_798_761_600_000);
                let (page, slot) = Page::of(DAY, stored_time(DAY, time, utc_offset(&zone, time)));
                let expected =
                    Timestamp::from_millisecond(time).unwrap().to_zoned_datetime(zone.clone()).start_of_day().unwrap();
                assert_eq!(
                    real_start(&zone, DAY, page.slice(slot)),
                    expected.timestamp().as_millisecond(),
                    "{name} {time}"
                );
            }
        }
    }
}
