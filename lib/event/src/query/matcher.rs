//! Evaluates a compiled query.

use std::cmp::Ordering;

use bson::spec::ElementType as Kind;

use super::{
    answer::{Answer, all, any, not, or},
    bits::BitTest,
    pattern::Pattern,
};
use crate::{Value, compare, number::Number, order::rank};

pub enum Condition {
    All(Vec<Condition>),
    Any(Vec<Condition>),
    Not(Box<Condition>),
    /// Some value at the path passes the test. An empty path, inside `$elemMatch`, means the element itself.
    Field(Vec<String>, Test),
}

pub enum Test {
    /// Compares the value with the operand, and passes if the function accepts the ordering.
    Compare(Operand, fn(Ordering) -> bool),
    /// The operands are sorted.
    In(Vec<Operand>, Vec<Pattern>),
    Exists,
    Type(Vec<Kind>),
    Mod {
        divisor: i64,
        remainder: i64,
    },
    Bits(BitTest),
    Size(usize),
    /// `$elemMatch` with operators, which are applied to each element.
    Element(Box<Condition>),
    /// `$elemMatch` with a query, which is applied to each element that has fields.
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
    pub fn holds(&self, subject: Value<'_>) -> Answer {
        self.combine(&|path, test| test.in_document(subject, path))
    }

    /// Applies the logical operators to what `answer` says of each field's test.
    pub fn combine(&self, answer: &impl Fn(&[String], &Test) -> Answer) -> Answer {
        match self {
            Self::All(conditions) => all(conditions.iter().map(|condition| condition.combine(answer))),
            Self::Any(conditions) => any(conditions.iter().map(|condition| condition.combine(answer))),
            Self::Not(condition) => not(condition.combine(answer)),
            Self::Field(path, test) => answer(path, test),
        }
    }

    /// Each field's path and test, without those inside `$elemMatch`.
    pub fn fields(&self) -> Vec<(&[String], &Test)> {
        match self {
            Self::All(conditions) | Self::Any(conditions) => conditions.iter().flat_map(Self::fields).collect(),
            Self::Not(condition) => condition.fields(),
            Self::Field(path, test) => vec![(path, test)],
        }
    }

    pub fn patterns(&self) -> Vec<&Pattern> {
        let patterns = self.fields().into_iter().flat_map(|(_, test)| match test {
            Test::In(_, patterns) => patterns.iter().collect(),
            Test::Element(condition) | Test::ElementFields(condition) => condition.patterns(),
            _ => Vec::new(),
        });
        patterns.collect()
    }
}

impl Test {
    pub fn in_document(&self, document: Value<'_>, path: &[String]) -> Answer {
        match path.split_first() {
            Some((name, rest)) => self.in_field(document.get(name), rest),
            None => self.passes(document),
        }
    }

    /// `rest` is the part of the path below a field that has this value, or is missing.
    pub fn in_field(&self, value: Option<Value<'_>>, rest: &[String]) -> Answer {
        match value {
            Some(value) if rest.is_empty() && value.is_array() && !self.is_about_arrays() => {
                or(self.passes(value), || any(value.items().map(|item| self.passes(item))))
            }
            Some(value) if rest.is_empty() => self.passes(value),
            Some(value) if value.is_document() => self.in_document(value, rest),
            Some(value) if value.is_array() => self.in_array(value, rest),
            _ => self.passes_missing(),
        }
    }

    fn in_array(&self, array: Value<'_>, path: &[String]) -> Answer {
        any(array.fields().map(|(position, item)| self.in_item(position, item, path)))
    }

    /// Tests one element of an array. The path's next name can be a field of the element, or its index.
    pub fn in_item(&self, position: &[u8], item: Value<'_>, path: &[String]) -> Answer {
        let Some((name, rest)) = path.split_first() else {
            return match self {
                Self::Size(_) => Ok(false),
                Self::ElementFields(_) if !item.is_document() && !item.is_array() => Ok(false),
                Self::Element(condition) | Self::ElementFields(condition) => condition.holds(item),
                _ => self.passes(item),
            };
        };
        let by_name = if item.is_document() { self.in_document(item, path) } else { Ok(false) };
        or(by_name, || match rest {
            _ if position != name.as_bytes() => Ok(false),
            [] => self.passes(item),
            _ if item.is_array() => self.in_array(item, rest),
            _ if item.is_document() => self.in_document(item, rest),
            _ => Ok(false),
        })
    }

    fn is_about_arrays(&self) -> bool {
        matches!(self, Self::Size(_) | Self::Element(_) | Self::ElementFields(_))
    }

    /// A missing field compares as null, but has no type.
    pub fn passes_missing(&self) -> Answer {
        if matches!(self, Self::Compare(..) | Self::In(..)) { self.passes(Value::NULL) } else { Ok(false) }
    }

    fn passes(&self, value: Value<'_>) -> Answer {
        match self {
            Self::Compare(operand, accepts) => {
                let operand = operand.value();
                Ok(comparable(value, operand) && accepts(compare(value, operand)))
            }
            Self::In(operands, patterns) => {
                let is_listed = operands.binary_search_by(|operand| compare(operand.value(), value)).is_ok();
                or(Ok(is_listed), || any(patterns.iter().map(|pattern| pattern.matches(value))))
            }
            Self::Exists => Ok(true),
            Self::Type(kinds) => Ok(kinds.contains(&value.kind())),
            Self::Mod { divisor, remainder } => {
                let number = Number::of(value).and_then(Number::truncated);
                Ok(number.is_some_and(|number| number.wrapping_rem(*divisor) == *remainder))
            }
            Self::Bits(test) => Ok(test.passes(value)),
            Self::Size(size) => Ok(value.is_array() && value.items().count() == *size),
            Self::Element(_) | Self::ElementFields(_) if value.is_array() => self.in_array(value, &[]),
            Self::Element(_) | Self::ElementFields(_) => Ok(false),
        }
    }
}

/// A query compares only within a class of types, and NaN only with NaN. MinKey and MaxKey bound everything.
fn comparable(value: Value<'_>, operand: Value<'_>) -> bool {
    let is_nan = |value| Number::of(value).is_some_and(Number::is_nan);
    matches!(operand.kind(), Kind::MinKey | Kind::MaxKey)
        || (rank(value.kind()) == rank(operand.kind()) && is_nan(value) == is_nan(operand))
}
