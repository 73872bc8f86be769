//! Evaluates a compiled query.

use std::cmp::Ordering;

use bson::spec::ElementType as Kind;

use super::pattern::Pattern;
use crate::{Value, compare, number::Number, order::rank};

pub enum Condition {
    All(Vec<Condition>),
    Any(Vec<Condition>),
    Not(Box<Condition>),
    /// Some value at the path passes. An empty path, inside `$elemMatch`, means the element itself.
    Field(Vec<String>, Test),
}

pub enum Test {
    /// Passes for the orderings of the value against the operand that the function accepts.
    Compare(Operand, fn(Ordering) -> bool),
    /// The operands are sorted.
    In(Vec<Operand>, Vec<Pattern>),
    Exists,
    Type(Vec<Kind>),
    Mod {
        divisor: i64,
        remainder: i64,
    },
    Size(usize),
    /// `$elemMatch` with operators, which judge each element.
    Element(Box<Condition>),
    /// `$elemMatch` with a query, which judges each element that has fields.
    ElementFields(Box<Condition>),
}

/// A value that the query owns.
pub struct Operand(Kind, Box<[u8]>);

impl Operand {
    pub fn new(value: Value<'_>) -> Self {
        Self(value.kind(), value.bytes().into())
    }

    pub fn value(&self) -> Value<'_> {
        Value::read(self.0, &self.1).unwrap_or(Value::NULL)
    }
}

impl Condition {
    pub fn holds(&self, subject: Value<'_>) -> bool {
        match self {
            Self::All(conditions) => conditions.iter().all(|condition| condition.holds(subject)),
            Self::Any(conditions) => conditions.iter().any(|condition| condition.holds(subject)),
            Self::Not(condition) => !condition.holds(subject),
            Self::Field(path, test) => test.in_document(subject, path),
        }
    }
}

impl Test {
    fn in_document(&self, document: Value<'_>, path: &[String]) -> bool {
        let Some((name, rest)) = path.split_first() else { return self.passes(document) };
        match document.get(name) {
            Some(value) if rest.is_empty() => {
                let looks_inside = value.is_array() && !self.is_about_arrays();
                self.passes(value) || (looks_inside && value.items().any(|item| self.passes(item)))
            }
            Some(value) if value.is_document() => self.in_document(value, rest),
            Some(value) if value.is_array() => self.in_array(value, rest),
            _ => self.passes_missing(),
        }
    }

    /// The path's next name can be a field of any element, or the position of one.
    fn in_array(&self, array: Value<'_>, path: &[String]) -> bool {
        array.fields().any(|(position, item)| {
            let by_position = || match &path[1..] {
                [] => self.passes(item),
                rest if item.is_array() => self.in_array(item, rest),
                rest => item.is_document() && self.in_document(item, rest),
            };
            (item.is_document() && self.in_document(item, path)) || (position == path[0].as_bytes() && by_position())
        })
    }

    fn is_about_arrays(&self) -> bool {
        matches!(self, Self::Size(_) | Self::Element(_) | Self::ElementFields(_))
    }

    /// A missing field compares as null, but has no type.
    fn passes_missing(&self) -> bool {
        matches!(self, Self::Compare(..) | Self::In(..)) && self.passes(Value::NULL)
    }

    fn passes(&self, value: Value<'_>) -> bool {
        match self {
            Self::Compare(operand, accepts) => {
                let operand = operand.value();
                comparable(value, operand) && accepts(compare(value, operand))
            }
            Self::In(operands, patterns) => {
                operands.binary_search_by(|operand| compare(operand.value(), value)).is_ok()
                    || patterns.iter().any(|pattern| pattern.matches(value))
            }
            Self::Exists => true,
            Self::Type(kinds) => kinds.contains(&value.kind()),
            Self::Mod { divisor, remainder } => {
                Number::of(value).and_then(Number::truncated).is_some_and(|n| n.wrapping_rem(*divisor) == *remainder)
            }
            Self::Size(size) => value.is_array() && value.items().count() == *size,
            Self::Element(condition) => value.is_array() && value.items().any(|item| condition.holds(item)),
            Self::ElementFields(condition) => {
                value.is_array()
                    && value.items().any(|item| (item.is_document() || item.is_array()) && condition.holds(item))
            }
        }
    }
}

/// A query compares only within a class of types, and NaN only with NaN. MinKey and MaxKey bound everything.
fn comparable(value: Value<'_>, operand: Value<'_>) -> bool {
    let is_nan = |value| Number::of(value).is_some_and(Number::is_nan);
    matches!(operand.kind(), Kind::MinKey | Kind::MaxKey)
        || (rank(value.kind()) == rank(operand.kind()) && is_nan(value) == is_nan(operand))
}
