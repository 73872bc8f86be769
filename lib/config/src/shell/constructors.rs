//! `ObjectId(…)`, `ISODate(…)` and mongosh's other constructors, as Extended JSON.

use jiff::{Timestamp, civil::DateTime, tz::TimeZone};

use crate::{
    characters::shape,
    tree::{Node, Value},
};

/// Each name, with the Extended JSON key of what it makes.
const CONSTRUCTORS: [(&str, &str); 21] = [
    ("ObjectId", "$oid"),
    ("ObjectID", "$oid"),
    ("ISODate", "$date"),
    ("Date", "$date"),
    ("datetime", "$date"),
    ("NumberInt", "$numberInt"),
    ("Int32", "$numberInt"),
    ("NumberLong", "$numberLong"),
    ("Long", "$numberLong"),
    ("Int64", "$numberLong"),
    ("NumberDecimal", "$numberDecimal"),
    ("Decimal128", "$numberDecimal"),
    ("Double", "$numberDouble"),
    ("UUID", "$uuid"),
    ("Timestamp", "$timestamp"),
    ("BinData", "$binary"),
    ("createFromBase64", "$binary"),
    ("RegExp", "$regularExpression"),
    ("BSONRegExp", "$regularExpression"),
    ("MinKey", "$minKey"),
    ("MaxKey", "$maxKey"),
];

const FIXED_TIME: &str = "a date must be one fixed time, as in `{$date: \"2026-03-01T00:00:00Z\"}`, and only a `script` \
                          can compare with the current time";

/// Whether this function makes a BSON value. A prefix, as in `mongoose.Types.ObjectId`, is ignored.
pub fn is_constructor(name: &str) -> bool {
    wrapper(name).is_some()
}

fn wrapper(name: &str) -> Option<&'static str> {
    name.rsplit('.').find_map(|part| Some(CONSTRUCTORS.iter().find(|(known, _)| *known == part)?.1))
}

/// The value that a constructor call produces, or an error message.
pub fn call(at: &Node, name: &str, arguments: &[Node]) -> Result<Node, String> {
    let unreadable = || format!("`{name:.40}(…)` is not a value that a query can hold");
    let wrapper = wrapper(name).ok_or_else(unreadable)?;
    let texts: Option<Vec<_>> = arguments.iter().map(Node::text).collect();
    let binary = |base64: &str, subtype: &str| {
        let subtype = format!("{:02x}", subtype.parse::<u8>().map_err(|_| unreadable())?);
        Ok::<_, String>(fields(at, [("base64", at.quoted(base64)), ("subType", at.quoted(&subtype))]))
    };
    let inner = match (wrapper, texts.as_deref()) {
        ("$date", Some([text])) if text.len() > 4 && text.parse::<i64>().is_ok() => at.standing_in(text),
        ("$date", Some([text])) if text.contains("${") => at.quoted(text),
        ("$date", Some([text])) => at.quoted(&instant(text).ok_or(FIXED_TIME)?.to_string()),
        ("$date", _) => return Err(FIXED_TIME.to_owned()),
        ("$timestamp", Some([t, i])) => fields(at, [("t", at.standing_in(t)), ("i", at.standing_in(i))]),
        ("$timestamp", None) if matches!(arguments, [Node { value: Value::Map(_), .. }]) => arguments[0].clone(),
        ("$binary", Some([subtype, base64])) if name.ends_with("BinData") => binary(base64, subtype)?,
        ("$binary", Some([base64, subtype])) => binary(base64, subtype)?,
        ("$binary", Some([base64])) => binary(base64, "0")?,
        ("$regularExpression", Some([pattern])) => return Ok(regex(at, pattern, "")),
        ("$regularExpression", Some([pattern, flags])) => return Ok(regex(at, pattern, flags)),
        ("$minKey" | "$maxKey", Some([])) => at.standing_in("1"),
        (_, Some([text])) => at.quoted(text),
        _ => return Err(unreadable()),
    };
    Ok(fields(at, [(wrapper, inner)]))
}

/// Leaves out the flags that change nothing in a search, such as `g`.
pub fn regex(at: &Node, pattern: &str, flags: &str) -> Node {
    let options: String = "imsx".chars().filter(|flag| flags.contains(*flag)).collect();
    fields(
        at,
        [("$regularExpression", fields(at, [("pattern", at.quoted(pattern)), ("options", at.quoted(&options))]))],
    )
}

/// An ISO 8601 date, with or without its time. One that names no zone is in UTC.
pub fn instant(text: &str) -> Option<Timestamp> {
    let in_utc = || Some(text.parse::<DateTime>().ok()?.to_zoned_datetime(TimeZone::UTC).ok()?.timestamp());
    shape(text).starts_with("9999-99-99").then(|| text.parse().ok().or_else(in_utc))?
}

fn fields<const N: usize>(at: &Node, entries: [(&str, Node); N]) -> Node {
    at.map(entries.into_iter().map(|(key, value)| (at.standing_in(key), value)).collect())
}
