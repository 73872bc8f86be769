//! Checks a query and turns it into conditions.

use std::cmp::Ordering;

use bson::spec::ElementType as Kind;

use super::{
    bits::BitTest,
    error::{MAX_NESTING, QueryError},
    matcher::{Condition, Operand, Test},
    pattern::Pattern,
};
use crate::{Value, compare, number::Number};

type Parsed<T = Condition> = Result<T, QueryError>;

const TYPES: [(&str, Kind); 21] = [
    ("double", Kind::Double),
    ("string", Kind::String),
    ("object", Kind::EmbeddedDocument),
    ("array", Kind::Array),
    ("binData", Kind::Binary),
    ("undefined", Kind::Undefined),
    ("objectId", Kind::ObjectId),
    ("bool", Kind::Boolean),
    ("date", Kind::DateTime),
    ("null", Kind::Null),
    ("regex", Kind::RegularExpression),
    ("dbPointer", Kind::DbPointer),
    ("javascript", Kind::JavaScriptCode),
    ("symbol", Kind::Symbol),
    ("javascriptWithScope", Kind::JavaScriptCodeWithScope),
    ("int", Kind::Int32),
    ("timestamp", Kind::Timestamp),
    ("long", Kind::Int64),
    ("decimal", Kind::Decimal128),
    ("minKey", Kind::MinKey),
    ("maxKey", Kind::MaxKey),
];

/// The name that `$type` has for a kind of value.
pub fn type_name(kind: Kind) -> &'static str {
    TYPES.iter().find(|(_, known)| *known == kind).map_or("", |(name, _)| name)
}

pub fn query(document: Value<'_>, depth: usize) -> Parsed {
    if depth > MAX_NESTING {
        return Err(QueryError::TooDeep);
    }
    let clauses = document.fields().map(|(key, value)| match &*String::from_utf8_lossy(key) {
        "$and" => Ok(Condition::All(branches("$and", value, depth)?)),
        "$or" => Ok(Condition::Any(branches("$or", value, depth)?)),
        "$nor" => Ok(not(Condition::Any(branches("$nor", value, depth)?))),
        name if is_operator(key) => Err(QueryError::Operator(name.into())),
        name => {
            let path: Vec<_> = name.split('.').map(String::from).collect();
            if path.len() > MAX_NESTING {
                Err(QueryError::TooDeep)
            } else if has_operators(value) {
                operators(&path, value, depth + 1)
            } else {
                Ok(Condition::Field(path, one_of([value])?))
            }
        }
    });
    clauses.collect::<Parsed<_>>().map(Condition::All)
}

fn branches(operator: &str, list: Value<'_>, depth: usize) -> Parsed<Vec<Condition>> {
    if !list.is_array() || list.items().next().is_none() || !list.items().all(Value::is_document) {
        return Err(needs(operator, "a list of one or more queries"));
    }
    list.items().map(|branch| query(branch, depth + 1)).collect()
}

/// The fields of a DBRef start with `$` too, and are data.
fn is_operator(key: &[u8]) -> bool {
    key.starts_with(b"$") && !matches!(key, b"$ref" | b"$id" | b"$db")
}

fn first_key(value: Value<'_>) -> &[u8] {
    value.fields().next().map_or(&[], |(key, _)| key)
}

fn has_operators(value: Value<'_>) -> bool {
    is_operator(first_key(value))
}

fn operators(path: &[String], all: Value<'_>, depth: usize) -> Parsed {
    if depth > MAX_NESTING {
        return Err(QueryError::TooDeep);
    }
    let field = |test| Condition::Field(path.to_vec(), test);
    let conditions = all.fields().map(|(key, operand)| {
        let operator = &*String::from_utf8_lossy(key);
        let is_regex = operand.kind() == Kind::RegularExpression;
        let comparison = |accepts| field(Test::Compare(Operand::new(operand), accepts));
        Ok(match operator {
            "$ne" | "$gt" | "$gte" | "$lt" | "$lte" if is_regex => {
                return Err(needs(operator, "a value that is not a regular expression"));
            }
            "$eq" => comparison(Ordering::is_eq),
            "$ne" => not(comparison(Ordering::is_eq)),
            "$gt" => comparison(Ordering::is_gt),
            "$gte" => comparison(Ordering::is_ge),
            "$lt" => comparison(Ordering::is_lt),
            "$lte" => comparison(Ordering::is_le),
            "$in" => field(one_of(values(operator, operand)?)?),
            "$nin" => not(field(one_of(values(operator, operand)?)?)),
            "$all" => contains_all(path, operand, depth)?,
            "$not" if is_regex => not(field(one_of([operand])?)),
            "$not" if has_operators(operand) => not(operators(path, operand, depth + 1)?),
            "$not" => return Err(needs(operator, "operators, such as {$gt: 5}, or a regular expression")),
            "$exists" if is_truthy(operand) => field(Test::Exists),
            "$exists" => not(field(Test::Exists)),
            "$type" => field(Test::Type(kinds(operand)?)),
            "$size" => {
                let size = Number::of(operand).and_then(Number::whole).and_then(|size| size.try_into().ok());
                field(Test::Size(size.ok_or_else(|| needs(operator, "a whole number that is not negative"))?))
            }
            "$mod" => {
                field(modulo(operand).ok_or_else(|| needs(operator, "[divisor, remainder], and no divisor of 0"))?)
            }
            "$bitsAllSet" | "$bitsAllClear" | "$bitsAnySet" | "$bitsAnyClear" => {
                let invalid =
                    || needs(operator, "a mask that is not negative, a list of bit positions, or binary data");
                field(Test::Bits(BitTest::new(operator, operand).ok_or_else(invalid)?))
            }
            "$elemMatch" => field(element(operand, depth)?),
            "$regex" => field(Test::In(Vec::new(), vec![regex(operand, all.get("$options"))?])),
            "$options" if all.get("$regex").is_some() => Condition::All(Vec::new()),
            "$options" => return Err(needs(operator, "a $regex beside it")),
            _ => return Err(QueryError::Operator(operator.into())),
        })
    });
    conditions.collect::<Parsed<_>>().map(Condition::All)
}

fn values<'a>(operator: &str, list: Value<'a>) -> Parsed<impl Iterator<Item = Value<'a>> + use<'a>> {
    let valid = list.is_array() && !list.items().any(has_operators);
    valid.then(|| list.items()).ok_or_else(|| needs(operator, "a list of values"))
}

/// Equal to one of the values, where a regular expression stands for the strings that it matches.
fn one_of<'a>(values: impl IntoIterator<Item = Value<'a>>) -> Parsed<Test> {
    let (regexes, mut plain): (Vec<_>, Vec<_>) =
        values.into_iter().partition(|value| value.kind() == Kind::RegularExpression);
    plain.sort_by(|a, b| compare(*a, *b));
    let patterns = regexes.into_iter().map(|value| regex(value, None)).collect::<Parsed<_>>()?;
    Ok(Test::In(plain.into_iter().map(Operand::new).collect(), patterns))
}

fn contains_all(path: &[String], list: Value<'_>, depth: usize) -> Parsed {
    let tests: Vec<Test> = if list.is_array() && list.items().all(|item| first_key(item) == b"$elemMatch") {
        list.items().filter_map(|item| item.items().next()).map(|inner| element(inner, depth)).collect::<Parsed<_>>()?
    } else {
        values("$all", list)?.map(|item| one_of([item])).collect::<Parsed<_>>()?
    };
    let conditions: Vec<_> = tests.into_iter().map(|test| Condition::Field(path.to_vec(), test)).collect();
    // An empty `$all` matches nothing.
    Ok(if conditions.is_empty() { Condition::Any(conditions) } else { Condition::All(conditions) })
}

fn element(operand: Value<'_>, depth: usize) -> Parsed<Test> {
    if !operand.is_document() {
        Err(needs("$elemMatch", "a query or operators"))
    } else if has_operators(operand) && !matches!(first_key(operand), b"$and" | b"$or" | b"$nor") {
        Ok(Test::Element(operators(&[], operand, depth + 1)?.into()))
    } else {
        Ok(Test::ElementFields(query(operand, depth + 1)?.into()))
    }
}

fn regex(operand: Value<'_>, options: Option<Value<'_>>) -> Parsed<Pattern> {
    let options = match options {
        None => &[],
        Some(options) if options.kind() == Kind::String => options.string_bytes(),
        Some(_) => return Err(needs("$options", "a string, such as \"i\"")),
    };
    match operand.kind() {
        Kind::String => Pattern::new(operand.string_bytes(), options),
        Kind::RegularExpression => match operand.regex() {
            (pattern, own) if options.is_empty() => Pattern::new(pattern, own),
            (pattern, []) => Pattern::new(pattern, options),
            _ => Err(needs("$regex", "its options in one place only")),
        },
        _ => Err(needs("$regex", "a string")),
    }
}

fn kinds(operand: Value<'_>) -> Parsed<Vec<Kind>> {
    let unknown = || needs("$type", "names or numbers of BSON types, such as \"string\", \"number\" or \"date\"");
    let mut kinds = Vec::new();
    for item in if operand.is_array() { operand.items().collect() } else { vec![operand] } {
        let (name, code) = (item.as_str(), Number::of(item).and_then(Number::whole));
        if name.as_deref() == Some("number") {
            kinds.extend([Kind::Int32, Kind::Int64, Kind::Double, Kind::Decimal128]);
        } else {
            let named = |(known, kind): &&(&str, Kind)| {
                name.as_deref() == Some(known) || code == Some((*kind as u8).cast_signed().into())
            };
            kinds.push(TYPES.iter().find(named).ok_or_else(unknown)?.1);
        }
    }
    if kinds.is_empty() { Err(unknown()) } else { Ok(kinds) }
}

fn modulo(operand: Value<'_>) -> Option<Test> {
    match operand.items().map(|item| Number::of(item)?.truncated()).collect::<Option<Vec<_>>>()?[..] {
        [divisor, remainder] if divisor != 0 && operand.is_array() => Some(Test::Mod { divisor, remainder }),
        _ => None,
    }
}

fn is_truthy(value: Value<'_>) -> bool {
    let is_zero = Number::of(value).and_then(Number::whole) == Some(0);
    !(is_zero || value.as_bool() == Some(false) || matches!(value.kind(), Kind::Null | Kind::Undefined))
}

fn not(condition: Condition) -> Condition {
    Condition::Not(condition.into())
}

fn needs(operator: &str, needs: &'static str) -> QueryError {
    QueryError::Operand { operator: operator.into(), needs }
}
