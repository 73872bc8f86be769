//! Reads the user's own data: queries, pipelines, bodies and the documents of tests.

use bson::{Bson, Document};
use serde_json::Value as Json;

use super::{Field, field::all};
use crate::{shell, tree::Value};

/// The first keys of Extended JSON's wrappers. Any other key that begins with `$` is an operator.
pub const WRAPPERS: &[&str] = &[
    "$oid",
    "$date",
    "$numberInt",
    "$numberLong",
    "$numberDouble",
    "$numberDecimal",
    "$uuid",
    "$binary",
    "$regularExpression",
    "$timestamp",
    "$minKey",
    "$maxKey",
    "$symbol",
    "$code",
    "$undefined",
    "$dbPointer",
];

/// Whether `${VAR}` in strings is resolved or kept as written.
#[derive(Clone, Copy, PartialEq)]
pub enum Variables {
    Resolved,
    Kept,
}

impl Field<'_> {
    pub fn document(&self, variables: Variables) -> Option<Document> {
        match self.bson(variables)? {
            Bson::Document(document) => Some(document),
            _ => self.fail(format!("`{}` needs a mapping here", self.key), "write `{field: value}`"),
        }
    }

    /// Reads Extended JSON.
    pub fn bson(&self, variables: Variables) -> Option<Bson> {
        match &self.node.value {
            Value::Scalar { .. } => self.scalar(variables),
            Value::List(_) => self.each(|item| item.bson(variables)).map(Bson::Array),
            Value::Map(_) => {
                let entries = self.entries()?;
                if let Some((key, value)) = entries.first().filter(|(key, _)| WRAPPERS.contains(&key.key.as_str())) {
                    return self.wrapped(&key.key, value, variables);
                }
                let fields = entries.iter().map(|(key, value)| match key.key.contains('\0') {
                    true => key.invalid("a valid field name", "remove the NUL character"),
                    false => Some((key.key.clone(), value.bson(variables)?)),
                });
                Some(Bson::Document(all(fields)?.into_iter().collect()))
            }
        }
    }

    fn wrapped(&self, wrapper: &str, value: &Self, variables: Variables) -> Option<Bson> {
        let mut json = self.json(variables)?;
        // Accept `{$numberLong: 5}` and `{$date: 0}`, though the standard requires the digits in quotes.
        if let Some(digits) = value.node.text().filter(|_| json[wrapper].is_number()) {
            if wrapper.starts_with("$number") {
                json[wrapper] = digits.into();
            } else if wrapper == "$date" {
                json[wrapper] = serde_json::json!({"$numberLong": digits});
            }
        }
        // Also accept a date that has no time, or no zone.
        if let Some(time) = json["$date"].as_str().and_then(shell::instant) {
            json["$date"] = time.to_string().into();
        }
        let help = "write it as in `{$oid: \"66f1c0ffee0000000000002a\"}` or `{$date: \"2026-03-01T00:00:00Z\"}`";
        Bson::try_from(json).ok().or_else(|| self.fail(format!("`{wrapper}` is not valid Extended JSON here"), help))
    }

    pub fn json(&self, variables: Variables) -> Option<Json> {
        match &self.node.value {
            Value::Scalar { .. } => Some(self.scalar(variables)?.into_relaxed_extjson()),
            Value::List(_) => self.each(|item| item.json(variables)).map(Json::Array),
            Value::Map(_) => {
                let fields = self.entries()?.into_iter().map(|(key, value)| Some((key.key, value.json(variables)?)));
                Some(Json::Object(all(fields)?.into_iter().collect()))
            }
        }
    }

    fn scalar(&self, variables: Variables) -> Option<Bson> {
        if self.node.is_null() {
            return Some(Bson::Null);
        }
        let text = if variables == Variables::Resolved { self.resolved()? } else { self.verbatim()?.to_owned() };
        Some(self.node.is_plain().then(|| typed(&text)).flatten().unwrap_or(Bson::String(text)))
    }
}

/// YAML 1.2's core schema, except that 24 hex digits are always text: some ObjectIds look like numbers.
fn typed(text: &str) -> Option<Bson> {
    if text.len() == 24 && text.bytes().all(|byte| byte.is_ascii_hexdigit()) {
        return None;
    }
    let in_base = |prefix, base| i64::from_str_radix(text.strip_prefix(prefix)?, base).ok();
    if let Some(whole) = text.parse().ok().or_else(|| in_base("0x", 16)).or_else(|| in_base("0o", 8)) {
        return Some(i32::try_from(whole).map_or(Bson::Int64(whole), Bson::Int32));
    }
    match text {
        "true" | "True" | "TRUE" => Some(true.into()),
        "false" | "False" | "FALSE" => Some(false.into()),
        ".nan" | ".NaN" | ".NAN" => Some(f64::NAN.into()),
        ".inf" | "+.inf" | ".Inf" | ".INF" => Some(f64::INFINITY.into()),
        "-.inf" | "-.Inf" | "-.INF" => Some(f64::NEG_INFINITY.into()),
        _ if text.contains(|c: char| c.is_ascii_digit()) => text.parse::<f64>().ok().map(Bson::Double),
        _ => None,
    }
}
