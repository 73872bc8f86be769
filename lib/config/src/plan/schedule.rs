//! The times at which a route runs, and the events of a run. No I/O.

use std::{fmt, sync::Arc};

use bson::{DateTime, rawdoc};
use croner::{
    Cron, CronError,
    parser::{CronParser, FixedTimeRule, Year},
};
use jiff::{Timestamp, ZonedDateTime, tz::TimeZone};
use opgate_event::{Doc, Event, EventId, Namespace, Op, Recipients};
use xxhash_rust::xxh3::{xxh3_64, xxh3_128_with_seed};

use super::Route;

#[derive(Clone, Debug, PartialEq)]
pub struct Schedule {
    text: String,
    cron: Box<Cron>,
    zone: TimeZone,
}

impl Schedule {
    /// When the clocks change, a time that is skipped runs at the change, and one that is repeated runs the first time.
    /// A pattern for every hour keeps its pace instead.
    pub fn new(text: &str, zone: TimeZone) -> Result<Self, CronError> {
        let parse = |rule| CronParser::builder().year(Year::Disallowed).fixed_time_rule(rule).build().parse(text);
        let mut cron = parse(FixedTimeRule::All)?;
        if (0..24).all(|hour| matches!(cron.pattern.hour_match(hour), Ok(true))) {
            cron = parse(FixedTimeRule::SingleValue)?;
        }
        Ok(Self { text: text.to_owned(), cron: Box::new(cron), zone })
    }

    /// The first run after this time. All times are epoch milliseconds.
    pub fn next_after(&self, time: i64) -> Option<i64> {
        let next = self.cron.find_next_occurrence(&self.zoned(time)?, false).ok()?;
        Some(next.timestamp().as_millisecond())
    }

    /// The last run that is after `since` and not after `now`.
    pub fn last_between(&self, since: i64, now: i64) -> Option<i64> {
        let first = self.next_after(since).filter(|first| *first <= now)?;
        let last = self.zoned(now).and_then(|now| self.cron.find_previous_occurrence(&now, true).ok());
        Some(last.map_or(first, |last| last.timestamp().as_millisecond().max(first)))
    }

    /// The `details` of a run's events.
    pub fn details(due: i64) -> Doc {
        rawdoc! {"due": DateTime::from_millis(due)}.into()
    }

    fn zoned(&self, time: i64) -> Option<ZonedDateTime> {
        Some(Timestamp::from_second(time.div_euclid(1000)).ok()?.to_zoned_datetime(self.zone.clone()))
    }
}

impl fmt::Display for Schedule {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} in {}", self.text, self.zone.iana_name().unwrap_or("UTC"))
    }
}

impl Route {
    /// The recipients of the run that is due at this time. Its job's name makes its event ids the same on a repeat.
    pub fn scheduled_run(&self, due: i64) -> Recipients {
        let sinks = self.sinks.iter().map(|sink| self.address(sink)).collect();
        Recipients { sinks, job: format!("schedule-{}-{due}", self.id), due, ..Recipients::default() }
    }

    /// The events of a run, without MongoDB. `documents` holds the last event of each document that exists.
    pub fn scheduled_events<'e>(&self, due: i64, documents: impl IntoIterator<Item = &'e Event>) -> Vec<Event> {
        let recipients = Arc::new(self.scheduled_run(due));
        let seed = xxh3_64(recipients.job.as_bytes());
        let read = |of: &Event| Event {
            key: of.key.clone(),
            document: of.document.clone(),
            time: due,
            version: of.version,
            details: Some(Schedule::details(due)),
            recipients: Some(recipients.clone()),
            ..Event::new(EventId(xxh3_128_with_seed(&of.id.0.to_le_bytes(), seed)), Op::Read, of.namespace.clone())
        };
        if self.matcher.is_empty() {
            let namespace = Namespace { source: self.source.clone(), ..Namespace::default() };
            return vec![read(&Event::new(EventId(0), Op::Read, namespace.into()))];
        }
        let is_covered = |of: &&Event| {
            of.namespace.source == self.source && self.matcher.covers(&of.namespace.db, &of.namespace.collection)
        };
        documents.into_iter().filter(is_covered).map(read).collect()
    }
}

#[cfg(test)]
mod tests {
    use jiff::civil::Date;

    use super::*;

    const HOUR: i64 = 3_600_000;

    fn schedule(cron: &str, zone: &str) -> Schedule {
        Schedule::new(cron, TimeZone::get(zone).unwrap()).unwrap()
    }

    fn millis(time: &str) -> i64 {
        time.parse::<Timestamp>().unwrap().as_millisecond()
    }

    fn runs(schedule: &Schedule, from: i64, to: i64) -> Vec<i64> {
        let all = std::iter::successors(schedule.next_after(from), |last| schedule.next_after(*last));
        all.take_while(|run| *run <= to).collect()
    }

    #[test]
    fn a_change_of_the_clocks_neither_skips_nor_doubles_a_run() {
        for (cron, from, expected) in [
            ("30 2 * * *", "2026-03-28T12:00Z", ["2026-03-29T01:00Z", "2026-03-30T00:30Z"]),
            ("30 2 * * *", "2026-10-24T12:00Z", ["2026-10-25T00:30Z", "2026-10-26T01:30Z"]),
            ("30 */2 * * *", "2026-03-28T23:45Z", ["2026-03-29T01:00Z", "2026-03-29T02:30Z"]),
            ("30 2,14 * * *", "2026-10-24T23:00Z", ["2026-10-25T00:30Z", "2026-10-25T13:30Z"]),
            ("30 * * * *", "2026-10-25T00:00Z", ["2026-10-25T00:30Z", "2026-10-25T01:30Z"]),
            ("0 9 * * MON", "2026-03-22T00:00Z", ["2026-03-23T08:00Z", "2026-03-30T07:00Z"]),
        ] {
            let expected = expected.map(millis);
            assert_eq!(runs(&schedule(cron, "Europe/Berlin"), millis(from), expected[1]), expected, "{cron} {from}");
        }
    }

    /// The reference: on each day, the first instant at which the clock shows that time or a later one.
    #[test]
    fn a_daily_run_starts_once_whenever_the_clock_is_read() {
        let zones = ["Europe/Berlin", "America/New_York", "Australia/Lord_Howe", "America/Santiago", "Asia/Kolkata"];
        for seed in 0..40 {
            let mut random = fastrand::Rng::with_seed(seed);
            let (name, hour, minute) = (zones[random.usize(..zones.len())], random.i8(0..4), random.i8(0..4) * 15);
            let (daily, zone) = (schedule(&format!("{minute} {hour} * * *"), name), TimeZone::get(name).unwrap());
            let on = |day: Date| {
                let wanted = day.at(hour, minute, 0, 0);
                let around = wanted.to_zoned_datetime(zone.clone()).unwrap().timestamp().as_millisecond();
                let shows = |time: &i64| zone.to_datetime(Timestamp::from_millisecond(*time).unwrap()) >= wanted;
                (-8..=8).map(|quarter| around + quarter * HOUR / 4).find(shows).unwrap()
            };
            let days = Date::constant(2026, 1, 1).series(jiff::Span::new().days(1)).take(366);
            let expected: Vec<_> = days.map(on).collect();
            let (mut now, mut started) = (expected[0], expected[0]);
            while now < expected[350] {
                let most = if random.u8(..20) == 0 { 100 * HOUR } else { 3 * HOUR };
                now += random.i64(1..most);
                let latest = expected.iter().copied().rfind(|run| (started + 1..=now).contains(run));
                assert_eq!(daily.last_between(started, now), latest, "seed {seed}, at {now}");
                started = latest.unwrap_or(started);
            }
        }
    }
}
