//! The values by which one document finds others.

use bson::spec::ElementType as Kind;

use crate::Value;

/// Every value at a dotted path that can be searched for. The path passes through arrays, and an array at its end gives
/// its items.
pub fn join_values<'a>(document: Value<'a>, path: &str) -> Vec<Value<'a>> {
    let mut values = Vec::new();
    collect(document, path, &mut values);
    values.retain(|value| is_literal(*value));
    values
}

fn collect<'a>(value: Value<'a>, path: &str, out: &mut Vec<Value<'a>>) {
    let (name, rest) = path.split_once('.').map_or((path, None), |(name, rest)| (name, Some(rest)));
    match (value.get(name), rest) {
        (Some(inner), Some(rest)) => collect(inner, rest, out),
        (Some(inner), None) if inner.is_array() => out.extend(inner.items()),
        (Some(inner), None) => out.push(inner),
        (None, _) if value.is_array() => {
            value.items().filter(|item| item.is_document()).for_each(|item| collect(item, path, out));
        }
        (None, _) => {}
    }
}

/// Inside `$in`, MongoDB would run a regex and refuse an operator. Null would match every document without the field.
pub fn is_literal(value: Value<'_>) -> bool {
    let is_operator = value.fields().next().is_some_and(|(name, _)| name.starts_with(b"$") && name != b"$ref");
    !is_operator && !matches!(value.kind(), Kind::Null | Kind::Undefined | Kind::RegularExpression)
}

#[cfg(test)]
mod tests {
    use bson::{RawDocumentBuf, rawdoc};

    use super::*;

    fn check(document: RawDocumentBuf, path: &str, expected: &[i64]) {
        let values = join_values(Value::from(document.as_ref()), path);
        assert_eq!(Vec::from_iter(values.iter().map(|value| value.as_i64().unwrap())), expected);
    }

    #[test]
    fn a_path_goes_through_arrays() {
        check(rawdoc! {"a": {"b": 1}}, "a.b", &[1]);
        check(rawdoc! {"a": [{"b": [1, 2]}, {"c": 3}, {"b": 4}]}, "a.b", &[1, 2, 4]);
        check(rawdoc! {"a": [5, 6]}, "a.1", &[6]);
    }

    #[test]
    fn a_value_never_becomes_an_operator() {
        check(rawdoc! {"a": [null, {"$gt": 0}, 1]}, "a", &[1]);
    }
}
