//! Checks a request against its sink. No I/O.

use bson::{Decimal128, RawBson};
use opgate_event::Payload;
use opgate_mongo::statistics::{Question, label};
use opgate_proto::v1::{StatisticsFilter, StatisticsRequest};
use serde_json::Value;
use tonic::Status;

use super::counting::{Counting, MAX_ROWS, size_name};

const MAX_FILTER_VALUES: usize = 1000;
const SAVANT_SIZES: [(&str, &str); 5] =
    [("FIVE_MINUTES", "5m"), ("TEN_MINUTES", "10m"), ("THIRTY_MINUTES", "30m"), ("ONE_HOUR", "1h"), ("ONE_DAY", "1d")];

pub fn check(sink: Counting, request: StatisticsRequest) -> Result<Question, Status> {
    let StatisticsRequest { lower_time, upper_time, size, group_by, filters, route: _ } = request;
    let times = lower_time.unwrap_or(i64::MIN)..upper_time.unwrap_or(i64::MAX);
    if times.start > times.end {
        return Err(Status::invalid_argument("the lower time is after the upper time"));
    }
    let mut named = group_by.iter().chain(filters.iter().map(|filter| &filter.dimension));
    if let Some(unknown) = named.find(|name| !sink.dimensions().any(|known| known == *name)) {
        let known = sink.dimensions().collect::<Vec<_>>().join(", ");
        return Err(Status::invalid_argument(format!(
            "there is no dimension `{unknown:.100}`; the sink has [{known}]"
        )));
    }
    if let Some((_, twice)) = group_by.iter().enumerate().find(|(at, name)| group_by[..*at].contains(name)) {
        return Err(Status::invalid_argument(format!("the dimension `{twice}` is named twice")));
    }
    if filters.iter().map(|filter| filter.values.len()).sum::<usize>() > MAX_FILTER_VALUES {
        return Err(Status::invalid_argument(format!("the filters have more than {MAX_FILTER_VALUES} values")));
    }
    let labels = |StatisticsFilter { dimension, values }| {
        let labels: Option<_> = values.iter().map(|value| label_of(value.trim())).collect();
        let wrong = || format!("a value for `{dimension}` is not JSON; a string needs its quotes");
        Ok((dimension.clone(), labels.ok_or_else(|| Status::invalid_argument(wrong()))?))
    };
    let filters = filters.into_iter().filter(|filter| !filter.values.is_empty()).map(labels);
    let filters = filters.collect::<Result<_, Status>>()?;
    Ok(Question { size: parse_size(sink, &size)?, times, group_by, filters, max_rows: MAX_ROWS })
}

fn parse_size(sink: Counting, name: &str) -> Result<i64, Status> {
    let written = SAVANT_SIZES.iter().find(|names| names.0 == name).map_or(name, |names| names.1);
    let wanted = humantime::parse_duration(written).ok().and_then(|size| i64::try_from(size.as_millis()).ok());
    sink.sizes().find(|size| name.is_empty() || Some(*size) == wanted).ok_or_else(|| {
        let known = sink.sizes().map(size_name).collect::<Vec<_>>().join(", ");
        Status::invalid_argument(format!("the sink does not count at the size `{name:.100}`; use one of {known}"))
    })
}

/// The label that a stored value has if it prints as this JSON.
fn label_of(json: &str) -> Option<String> {
    let value = match serde_json::from_str(json).ok()? {
        Value::String(text) => RawBson::String(text),
        // Parse the original text, which has every digit.
        Value::Number(number) => match json.parse::<Decimal128>() {
            Ok(decimal) if !json.contains(['e', 'E']) => decimal.into(),
            _ => number.as_f64()?.into(),
        },
        other => return Some(other.to_string()),
    };
    Some(label(Payload::new(value.as_raw_bson_ref()).get()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_filter_value_is_compared_by_what_it_means() {
        for (json, label) in [
            ("10.0", "10"),
            ("1e3", "1000"),
            ("0.0000001", "0.0000001"),
            ("9007199254740993", "9007199254740993"),
            ("1234567890123456789.010", "1234567890123456789.01"),
            (r#""\u00e9""#, r#""é""#),
            (r#"{ "a": [1, null] }"#, r#"{"a":[1,null]}"#),
        ] {
            assert_eq!(label_of(json).as_deref(), Some(label));
        }
        assert_eq!(label_of("acme"), None);
    }
}
