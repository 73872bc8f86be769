//! The counts of `stats` sinks in the state database: their layout, which the publisher writes, and queries on it.
//!
//! A count is the sum of its cell in every [`Segment`] of its page. A batch of events adds one segment to each page
//! that it touches, so writing costs the same however many buckets and groups there are.

mod calendar;
mod query;
mod retention;
mod segment;
mod totals;

use std::time::Duration;

use bson::spec::ElementType;
pub use calendar::{stored_time, utc_offset};
use jiff::tz::TimeZone;
use opgate_config::{Count, Plan, Route, Stats};
use opgate_event::{
    Value,
    json::{self, Format},
    text,
};
pub use query::{Answer, Question, Row};
pub use segment::{Cell, Page, Segment};
pub use totals::{Amount, Totals};

use crate::{Error, ErrorKind, Mongo, Result, connect};

/// The layout of everything that a `stats` sink stores. Each document carries it.
pub const FORMAT: i32 = 1;
/// That of a document with sums or a time zone's offset, which an earlier build would lose when it rewrites it.
pub const FORMAT_WITH_SUMS: i32 = 2;

/// Where one sink keeps its state.
pub struct Store {
    pub mongo: Mongo,
    pub database: String,
    prefix: String,
    zone: TimeZone,
    keep_for: Option<Duration>,
}

impl Store {
    pub async fn open(plan: &Plan, route: &Route, sink_id: &str, options: &Stats) -> Result<Self> {
        let unusable = |cause| Error::new(ErrorKind::Unsupported, cause, "this service needs the state database's URI");
        let source = plan.source(&route.source).ok_or_else(|| unusable("the route has no source".to_owned()))?;
        let uri = plan.state_uri(source).resolve().map_err(|error| unusable(error.to_string()))?;
        // Counts of events and of documents must not add up when `count` is changed.
        let prefix = format!("stats.{}.{sink_id}.{}", route.id, unit(options.count));
        Ok(Self {
            mongo: connect(&uri).await?,
            database: plan.state.database.clone(),
            prefix,
            zone: options.zone.clone(),
            keep_for: options.keep_for,
        })
    }

    /// The name of one of the sink's collections.
    pub fn collection(&self, part: &str) -> String {
        format!("{}.{part}", self.prefix)
    }

    /// The name of the collection of segments.
    pub fn counts(&self) -> String {
        self.collection("counts")
    }
}

/// As the config writes it.
pub fn unit(count: Count) -> &'static str {
    match count {
        Count::Events => "events",
        Count::Documents => "documents",
    }
}

/// A dimension's value as plain JSON, the same for equal numbers of different types.
pub fn label(value: Value<'_>) -> String {
    let plain = json::to_string(value, Format::Plain);
    match value.kind() {
        ElementType::Double | ElementType::Decimal128 if plain != "null" => {
            let digits = text(value);
            let has_fraction = digits.contains('.') && !digits.contains(['e', 'E']);
            let digits = if has_fraction { digits.trim_end_matches('0').trim_end_matches('.') } else { &digits };
            if digits == "-0" { "0" } else { digits }.to_owned()
        }
        ElementType::Undefined => "null".to_owned(),
        _ => plain,
    }
}

/// Stops at a stored document that this build cannot read.
pub fn check_format(stored: Value<'_>) -> Result<()> {
    match stored.get("format").and_then(Value::as_i64) {
        Some(format) if format <= FORMAT_WITH_SUMS.into() => Ok(()),
        Some(format) => {
            let cause = format!(
                "a sink's stored state has format {format}, and this build reads only up to {FORMAT_WITH_SUMS}"
            );
            Err(Error::new(ErrorKind::Unsupported, cause, "upgrade Opgate"))
        }
        None => Err(damaged()),
    }
}

pub fn damaged() -> Error {
    let cause = "a `stats.*` or `mongo.*` collection of the state database holds a document that Opgate did not write";
    Error::new(ErrorKind::Unsupported, cause, "give Opgate a database of its own with `state.database`")
}

#[cfg(test)]
mod tests {
    use bson::{Decimal128, rawdoc};

    use super::*;

    #[test]
    fn equal_numbers_share_a_label() {
        let decimal = |digits: &str| digits.parse::<Decimal128>().unwrap();
        let values = rawdoc! {
            "10": 10, "10": 10_i64, "10": 10.0, "10": decimal("10.00"), "1.5": 1.5, "1.5": decimal("1.50"), "0": -0.0,
            "null": f64::NAN, "\"10\"": "10",
        };
        for (expected, value) in Value::from(&*values).fields() {
            assert_eq!(label(value).as_bytes(), expected);
        }
    }
}
