//! A plugin's JSON as BSON that prints the same: keys in their order, whatever they look like, and every digit kept.

use std::fmt;

use bson::{Decimal128, RawArrayBuf, RawBson, RawDocumentBuf, raw::CString};
use serde::de::{Deserializer, MapAccess, Visitor};
use serde_json::value::RawValue;

const MAX_DEPTH: usize = 200;
/// A double holds any decimal of this many digits.
const EXACT_DIGITS: usize = 15;

/// The error does not quote the text.
pub fn parse(text: &str) -> Result<RawBson, &'static str> {
    value(serde_json::from_str(text).map_err(malformed)?, 0)
}

fn malformed(_: serde_json::Error) -> &'static str {
    "is not valid JSON"
}

fn value(json: &RawValue, depth: usize) -> Result<RawBson, &'static str> {
    let text = json.get();
    Ok(match text.as_bytes()[0] {
        b'{' | b'[' if depth == MAX_DEPTH => return Err("is nested more than 200 levels deep"),
        b'{' => {
            let mut document = RawDocumentBuf::new();
            for (name, json) in serde_json::Deserializer::from_str(text).deserialize_map(Members).map_err(malformed)? {
                let name = CString::try_from(name).map_err(|_| "has a NUL character in a key")?;
                document.append(name, value(json, depth + 1)?);
            }
            document.into()
        }
        b'[' => {
            let items: Vec<&RawValue> = serde_json::from_str(text).map_err(malformed)?;
            items.into_iter().map(|item| value(item, depth + 1)).collect::<Result<RawArrayBuf, _>>()?.into()
        }
        b'"' => RawBson::String(serde_json::from_str(text).map_err(malformed)?),
        b'n' => RawBson::Null,
        b't' | b'f' => RawBson::Boolean(text == "true"),
        _ => number(text),
    })
}

fn number(text: &str) -> RawBson {
    if let Ok(whole) = text.parse::<i64>() {
        return i32::try_from(whole).map_or(RawBson::Int64(whole), RawBson::Int32);
    }
    let digits =
        |text: &str| text.split(['e', 'E']).next().unwrap_or(text).replace(['-', '.'], "").trim_matches('0').to_owned();
    let (double, written) = (text.parse().unwrap_or(f64::NAN), digits(text));
    let is_exact = written.len() <= EXACT_DIGITS || written == digits(&format!("{double:e}"));
    match text.parse::<Decimal128>() {
        Ok(decimal) if !is_exact || double.is_infinite() => decimal.into(),
        _ => double.into(),
    }
}

struct Members;

impl<'de> Visitor<'de> for Members {
    type Value = Vec<(String, &'de RawValue)>;

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("an object")
    }

    fn visit_map<A: MapAccess<'de>>(self, mut map: A) -> Result<Self::Value, A::Error> {
        std::iter::from_fn(|| map.next_entry().transpose()).collect()
    }
}

#[cfg(test)]
mod tests {
    use opgate_event::{
        Payload,
        json::{self, Format},
    };

    use super::*;

    #[test]
    fn json_prints_as_it_came() {
        let text = r#"{"z":[9007199254740993,1234567890123456789.01,0.30000000000000004,1.0,null],"1":{"$date":"é"}}"#;
        let payload = Payload::new(parse(text).unwrap().as_raw_bson_ref());
        assert_eq!(json::to_string(payload.get(), Format::Plain), text);
    }

    #[test]
    fn deep_nesting_is_refused() {
        assert!(parse(&format!("{}{}", "[".repeat(20_000), "]".repeat(20_000))).is_err());
    }
}
