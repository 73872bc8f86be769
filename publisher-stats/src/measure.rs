//! What one event means for the counts. No I/O.

use std::collections::BTreeMap;

use bson::{RawDocument, RawDocumentBuf, raw::CString};
use opgate_bus::Fault;
use opgate_config::{Count, Stats};
use opgate_event::{DocBuilder, Event, Op, Purpose, Value, text, type_name};
use opgate_mongo::statistics::{Amount, Totals, label};

use crate::edit::{self, Edit};

/// The years 0 to 9999, which is what a date prints as.
const TIMES: std::ops::Range<i64> = -62_167_219_200_000..253_402_300_800_000;
const MAX_LABEL_BYTES: usize = 1024;
const MAX_KEPT_BYTES: usize = 1 << 20;
/// Leaves room below MongoDB's own limit for the record around the kept fields.
const MAX_KEPT_DEPTH: usize = 100;

pub enum Effect {
    None,
    /// The event, or its document, counts at this time and in this group.
    Place(Placement),
    /// An update with no document changes its document's time or some of its labels.
    Move(Move),
    /// The document no longer counts.
    Remove,
    /// The event becomes a dead letter, and its document no longer counts.
    Reject(Fault),
}

pub struct Placement {
    pub time: i64,
    /// From dimension to label.
    pub group: RawDocumentBuf,
    /// A count of one, and the values of the sums.
    pub totals: Totals,
    pub kept: Option<RawDocumentBuf>,
}

pub struct Move {
    /// None if the time does not change.
    pub time: Option<i64>,
    /// The labels that the update set.
    pub group: RawDocumentBuf,
    /// For each sum of the config, the value that the update set.
    sums: Vec<Option<Amount>>,
}

/// `by_changes` is [`opgate_config::Route::has_only_changes`].
pub fn effect(options: &Stats, by_changes: bool, event: &Event) -> Effect {
    let mirrors = options.count == Count::Documents;
    match event.op {
        op if !op.is_document() || event.purpose() != Purpose::Deliver => Effect::None,
        op if op == Op::Delete || event.excluded => match mirrors {
            true => Effect::Remove,
            false => Effect::None,
        },
        Op::Update if mirrors && by_changes && event.document.is_none() => {
            movement(options, event).map_or_else(Effect::Reject, Effect::Move)
        }
        // The document is gone, and its delete follows.
        _ if mirrors && event.document.is_none() => Effect::None,
        Op::Read if !mirrors && options.keep.is_empty() => Effect::None,
        _ => placement(options, event).map_or_else(Effect::Reject, Effect::Place),
    }
}

fn placement(options: &Stats, event: &Event) -> Result<Placement, Fault> {
    let document = event.document.as_ref().map(|document| document.value());
    let time = match (&options.time, document) {
        (Some(path), Some(document)) => time(document.at(path), path)?,
        // An update whose document is gone still counts once, unless the sink has sums.
        _ => event.time,
    };
    let mut group = RawDocumentBuf::new();
    for (name, path) in &options.dimensions {
        add_label(&mut group, name, document.and_then(|document| document.at(path)))?;
    }
    let mut totals = Totals { count: 1, sums: Vec::with_capacity(options.sums.len()) };
    for (name, path) in &options.sums {
        totals.sums.push((name.as_str().into(), amount(summed(document, path)?, path)?));
    }
    let kept = document.filter(|_| !options.keep.is_empty()).map(|document| kept(options, document)).transpose()?;
    Ok(Placement { time, group, totals, kept })
}

fn movement(options: &Stats, event: &Event) -> Result<Move, Fault> {
    let changes = event.changes.as_ref().map_or(Value::NULL, |changes| changes.value());
    let written = |path: &str| match edit::of(changes, path) {
        Edit::Untouched => Ok(None),
        Edit::Became(value) => Ok(Some(value)),
        Edit::Partial => {
            Err(Fault::new(format!("an update changed a part of `{path}`, and has no document to show the rest"))
                .fix("add a `full_document` step to the route, then run `opgate backfill` for it"))
        }
    };
    let time = match &options.time {
        Some(path) => written(path)?.map(|value| time(value, path)).transpose()?,
        None => Some(event.time),
    };
    let mut group = RawDocumentBuf::new();
    for (name, path) in &options.dimensions {
        if let Some(value) = written(path)? {
            add_label(&mut group, name, value)?;
        }
    }
    let sums = options.sums.iter().map(|(_, path)| written(path)?.map(|value| amount(value, path)).transpose());
    Ok(Move { time, group, sums: sums.collect::<Result<_, Fault>>()? })
}

/// The value to add. It fails if there may be one that cannot be read, so that no sum is too low without a dead letter.
fn summed<'d>(document: Option<Value<'d>>, path: &str) -> Result<Option<Value<'d>>, Fault> {
    let Some(document) = document else {
        let cause = format!("the update has no document to read `{path}` of `sum` from, so it is not counted");
        return Err(Fault::new(cause).fix("set `documents: exact` on the source, so that later updates have theirs"));
    };
    let value = document.at(path);
    if value.is_none() && document.is_in_items(path) {
        let cause = format!("the field `{path}` of `sum` is inside an array");
        return Err(Fault::new(cause).fix("add up the items in a `map` step"));
    }
    Ok(value)
}

/// A field that is missing or null adds nothing. A double counts as the shortest decimal that stands for it.
fn amount(value: Option<Value>, path: &str) -> Result<Amount, Fault> {
    let Some(value) = value.filter(|value| !value.is_null()) else { return Ok(Amount::default()) };
    let unusable = |what: &str| {
        Fault::new(format!("the field `{path}` of `sum` {what}"))
            .fix("store a number there, or compute one in a `map` step")
    };
    if !value.is_number() {
        return Err(unusable(&format!("is of type {}", type_name(value.kind()))));
    }
    Amount::parse(&text(value)).ok_or_else(|| unusable("is not a number between -1e28 and 1e28"))
}

impl Move {
    /// The document's new totals, given the old ones.
    pub fn totals(&self, options: &Stats, old: Option<&Totals>) -> Totals {
        let sum = |((name, _), set): (&(String, String), &Option<Amount>)| {
            (name.as_str().into(), set.or(old.map(|old| old.sum(name))).unwrap_or_default())
        };
        Totals { count: 1, sums: options.sums.iter().zip(&self.sums).map(sum).collect() }
    }

    /// The new time and group, given the old ones. None if neither the update nor `old` supplies a needed part.
    pub fn apply(&self, options: &Stats, old: Option<(i64, &RawDocument)>) -> Option<(i64, RawDocumentBuf)> {
        let mut group = DocBuilder::new();
        for (name, _) in &options.dimensions {
            match Value::from(&*self.group).get(name) {
                Some(label) => group.push(name, label),
                // A dimension that was added to the config after the record was written is left out.
                None => Value::from(old?.1).get(name).into_iter().for_each(|label| group.push(name, label)),
            }
        }
        Some((self.time.or(old.map(|old| old.0))?, group.finish()))
    }
}

fn add_label(group: &mut RawDocumentBuf, name: &str, value: Option<Value>) -> Result<(), Fault> {
    let label = label(value.unwrap_or(Value::NULL));
    if label.len() > MAX_LABEL_BYTES {
        let cause = format!("the value of the dimension `{name}` is longer than {MAX_LABEL_BYTES} bytes");
        return Err(Fault::new(cause).fix("shorten it in a `map` step, or group by another field"));
    }
    group.append(CString::try_from(name).map_err(|_| Fault::new("a dimension's name holds NUL"))?, label.as_str());
    Ok(())
}

fn time(value: Option<Value>, path: &str) -> Result<i64, Fault> {
    let unusable = |what: &str| {
        Fault::new(format!("the time field `{path}` {what}"))
            .fix("store a date or epoch milliseconds there, or compute one in a `map` step")
    };
    let value = value.ok_or_else(|| unusable("is missing"))?;
    let millis = match value.as_date().or(value.as_i64()) {
        Some(millis) => Some(millis),
        None if value.is_number() => label(value).parse::<f64>().ok().map(|millis| millis.floor() as i64),
        None => return Err(unusable(&format!("is of type {}", type_name(value.kind())))),
    };
    millis.filter(|millis| TIMES.contains(millis)).ok_or_else(|| unusable("is not a time in the years 0 to 9999"))
}

/// The fields of `keep` and the time field, nested as they are in the document.
fn kept(options: &Stats, document: Value) -> Result<RawDocumentBuf, Fault> {
    let mut out = DocBuilder::new();
    copy(&mut out, document, options.keep.iter().chain(&options.time).map(String::as_str).collect());
    let kept = out.finish();
    if kept.as_bytes().len() > MAX_KEPT_BYTES || !is_shallow(Value::from(&*kept), MAX_KEPT_DEPTH) {
        let cause = "the fields of `keep` are larger than 1 MiB, or nested more than 100 levels deep";
        return Err(Fault::new(cause).fix("keep fewer or smaller fields"));
    }
    Ok(kept)
}

fn copy(out: &mut DocBuilder, from: Value, paths: Vec<&str>) {
    let mut tails = BTreeMap::<_, Vec<_>>::new();
    for path in paths {
        let (name, tail) = path.split_once('.').unwrap_or((path, ""));
        tails.entry(name).or_default().push(tail);
    }
    for (name, tails) in tails {
        match from.get(name) {
            Some(value) if tails.contains(&"") || value.is_array() => out.push(name, value),
            Some(value) if value.is_document() => out.document(name, |inner| copy(inner, value, tails)),
            _ => {}
        }
    }
}

fn is_shallow(value: Value, levels: usize) -> bool {
    value.items().all(|inner| levels > 0 && is_shallow(inner, levels - 1))
}

#[cfg(test)]
mod tests {
    use bson::{DateTime, Decimal128, rawdoc};

    use super::*;

    #[test]
    fn a_time_is_a_date_or_milliseconds() {
        let decimal: Decimal128 = "5.9".parse().unwrap();
        let usable = rawdoc! {"a": DateTime::from_millis(5), "b": 5, "c": 5_i64, "d": 5.5, "e": decimal};
        for value in Value::from(&*usable).items() {
            assert_eq!(time(Some(value), "at").ok(), Some(5));
        }
        let unusable = rawdoc! {"a": "5", "b": null, "c": f64::NAN, "d": i64::MAX, "e": 1e300, "f": [5]};
        for value in Value::from(&*unusable).items().map(Some).chain([None]) {
            assert!(time(value, "at").is_err(), "{value:?}");
        }
    }

    #[test]
    fn a_sum_that_cannot_be_read_fails() {
        let document = rawdoc! {"lines": [{"price": 1}]};
        let has_value = |path| summed(Some(Value::from(&*document)), path).ok().map(|value| value.is_some());
        assert_eq!(["lines.0.price", "lines.other", "lines.price"].map(has_value), [Some(true), Some(false), None]);
        assert!(summed(None, "total").is_err());
    }

    #[test]
    fn kept_fields_keep_their_nesting() {
        let mut out = DocBuilder::new();
        let document = rawdoc! {"a": {"b": 1, "c": 2, "d": 3}, "e": 4, "f": 5};
        copy(&mut out, Value::from(&*document), vec!["a.b", "a.d", "e", "f.g", "h"]);
        assert_eq!(out.finish(), rawdoc! {"a": {"b": 1, "d": 3}, "e": 4});
    }
}
