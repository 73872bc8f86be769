//! Reads the arguments that several commands share: times, documents' ids, and `ROUTE[/SINK]`.

use bson::{Binary, Bson, DateTime, Uuid, spec::BinarySubtype};
use opgate_bus::{Deployed, now_ms};
use opgate_config::{Route, Sink};
use tonic::Status;

use crate::{find_route, unknown};

/// Epoch milliseconds, from RFC 3339, `now`, or a duration ago. `flag` names the argument in an error.
pub(crate) fn time(flag: &str, text: &str) -> Result<i64, Status> {
    if let Ok(time) = text.parse::<jiff::Timestamp>() {
        return Ok(time.as_millisecond());
    }
    match humantime::parse_duration(if text == "now" { "0s" } else { text }) {
        Ok(ago) => Ok(now_ms().saturating_sub(ago.as_millis().try_into().unwrap_or(i64::MAX)).max(0)),
        Err(_) => Err(Status::invalid_argument(format!(
            "invalid {flag}: write a time such as 2026-03-01T10:15:00Z, or a duration ago such as 2h"
        ))),
    }
}

/// Every `_id` that these `--id` values may mean.
pub(crate) fn ids(texts: &[String]) -> Result<Vec<Bson>, Status> {
    Ok(texts.iter().map(|text| meanings(text)).collect::<Result<Vec<_>, _>>()?.concat())
}

/// A shell cannot tell `42` from `"42"`, so both are included.
fn meanings(text: &str) -> Result<Vec<Bson>, Status> {
    let json = serde_json::from_str::<serde_json::Value>(text).map_err(|error| error.to_string());
    let value = json.and_then(|json| Bson::try_from(json).map_err(|error| error.to_string()));
    match value.or_else(|cause| opgate_config::read_id(text).ok_or(cause)) {
        Err(cause) if text.starts_with('{') || text.starts_with("ObjectId(") => Err(Status::invalid_argument(format!(
            r#"invalid --id: {cause}; write Extended JSON, as in '{{"$numberLong": "42"}}'"#
        ))),
        value => {
            let mut values = Vec::from_iter(value.into_iter().chain([text.into()]));
            values.extend(Vec::from_iter(values.iter().filter_map(Bson::as_str).flat_map(printed_as)));
            Ok(values)
        }
    }
}

/// The UUIDs or the date that an event's JSON shows as this string, so that an id can be copied from there.
fn printed_as(text: &str) -> Vec<Bson> {
    if let Ok(time) = text.parse::<jiff::Timestamp>() {
        return vec![DateTime::from_millis(time.as_millisecond()).into()];
    }
    let Some(uuid) = Uuid::parse_str(text).ok().filter(|_| text.contains('-')) else { return Vec::new() };
    let binary = |subtype| Bson::Binary(Binary { subtype, bytes: uuid.bytes().to_vec() });
    vec![binary(BinarySubtype::Uuid), binary(BinarySubtype::UuidOld)]
}

/// `ROUTE` means all of the route's sinks, and `ROUTE/SINK` one.
pub(crate) fn route_and_sinks<'d>(deployed: &'d Deployed, text: &str) -> Result<(&'d Route, Vec<&'d Sink>), Status> {
    let Some((route, name)) = text.split_once('/') else {
        return find_route(deployed, text).map(|route| (route, route.sinks.iter().collect()));
    };
    let route = find_route(deployed, route)?;
    match route.sinks.iter().find(|sink| sink.name == name) {
        Some(sink) => Ok((route, vec![sink])),
        None => Err(unknown("sink", name, route.sinks.iter().map(|sink| sink.name.as_str()))),
    }
}
