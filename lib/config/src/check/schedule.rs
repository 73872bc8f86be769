//! Reads a route's `schedule`, and time zones.

use jiff::tz::TimeZone;

use super::{Field, Fields};
use crate::{Schedule, grammar::route::SCHEDULE};

const CRON_HELP: &str = "write minute, hour, day, month and weekday in quotes, such as \"0 9 * * MON\"";
const MAX_CRON_BYTES: usize = 1000;
/// The start of 2024. Each date that exists comes within a few years of any other.
const ANY_TIME: i64 = 1_704_067_200_000;

pub fn schedule(field: &Field) -> Option<Schedule> {
    let fields = field.section(&SCHEDULE)?;
    let zone = fields.read("timezone", Field::time_zone);
    let cron = fields.get("cron")?;
    let text = cron.string()?;
    if text.len() > MAX_CRON_BYTES {
        return cron.fail(format!("`cron` is longer than {MAX_CRON_BYTES} bytes"), CRON_HELP);
    }
    match Schedule::new(&text, zone.clone().unwrap_or(TimeZone::UTC)) {
        Ok(schedule) if schedule.next_after(ANY_TIME).is_some() => zone.map(|_| schedule),
        Ok(_) => cron.invalid("a time that ever comes", "check the day and the month"),
        Err(error) => cron.invalid(&format!("a valid `cron`: {error}"), CRON_HELP),
    }
}

/// A scheduled route takes no changes, so the keys that choose among changes would do nothing.
pub fn refuse_keys_for_changes(route: &Fields, conditions: Option<&Fields>) {
    let keys = ["ops", "changed", "follow", "when"].map(|key| conditions.and_then(|conditions| conditions.given(key)));
    for field in keys.into_iter().chain([route.given("backfill")]).flatten() {
        let help = "remove it: the route reads its documents at each run, and `opgate backfill ROUTE` runs it now";
        field.report(format!("`{}` cannot be given together with `schedule`", field.key), help);
    }
}

impl Field<'_> {
    pub fn time_zone(&self) -> Option<TimeZone> {
        let help = match jiff::tz::db().is_definitively_empty() {
            true => "this machine has no time zone database; install the package `tzdata`",
            false => "write its name in the tz database, such as `Europe/Berlin` or `America/New_York`",
        };
        let find = |name: &str| if name == "UTC" { Some(TimeZone::UTC) } else { TimeZone::get(name).ok() };
        self.parsed("a known time zone", help, |name| find(name).filter(|zone| !zone.is_unknown()))
    }
}
