//! MongoDB's order of values, without a collation.

use std::cmp::Ordering;

use bson::spec::ElementType as Kind;

use crate::{MAX_DEPTH, Value, number::Number};

/// Orders two values as MongoDB does: by class of type, then by value, with all numbers in one class.
pub fn compare(a: Value<'_>, b: Value<'_>) -> Ordering {
    compare_at(a, b, 0)
}

/// The sort rank of a type. Types with the same rank compare by value.
pub fn rank(kind: Kind) -> u8 {
    match kind {
        Kind::MinKey => 0,
        Kind::Undefined => 1,
        Kind::Null => 2,
        Kind::Int32 | Kind::Int64 | Kind::Double | Kind::Decimal128 => 3,
        Kind::String | Kind::Symbol => 4,
        Kind::EmbeddedDocument => 5,
        Kind::Array => 6,
        Kind::Binary => 7,
        Kind::ObjectId => 8,
        Kind::Boolean => 9,
        Kind::DateTime => 10,
        Kind::Timestamp => 11,
        Kind::RegularExpression => 12,
        Kind::DbPointer => 13,
        Kind::JavaScriptCode => 14,
        Kind::JavaScriptCodeWithScope => 15,
        Kind::MaxKey => 16,
    }
}

fn compare_at(a: Value<'_>, b: Value<'_>, depth: usize) -> Ordering {
    if let (Some(a), Some(b)) = (Number::of(a), Number::of(b)) {
        return a.compare(b);
    }
    rank(a.kind()).cmp(&rank(b.kind())).then_with(|| match a.kind() {
        Kind::String | Kind::Symbol | Kind::JavaScriptCode => a.string_bytes().cmp(b.string_bytes()),
        Kind::EmbeddedDocument | Kind::Array if depth < MAX_DEPTH => compare_fields(a, b, depth + 1),
        Kind::DateTime => a.integer().cmp(&b.integer()),
        Kind::Timestamp => (a.integer() as u64).cmp(&(b.integer() as u64)),
        Kind::RegularExpression => a.bytes().cmp(b.bytes()),
        _ => (a.bytes().len(), a.bytes()).cmp(&(b.bytes().len(), b.bytes())),
    })
}

fn compare_fields(a: Value<'_>, b: Value<'_>, depth: usize) -> Ordering {
    let (mut left, mut right) = (a.fields(), b.fields());
    loop {
        let order = match (left.next(), right.next()) {
            (Some((a_key, a)), Some((b_key, b))) => {
                (rank(a.kind()), a_key).cmp(&(rank(b.kind()), b_key)).then_with(|| compare_at(a, b, depth))
            }
            (a, b) => return a.is_some().cmp(&b.is_some()),
        };
        if order.is_ne() {
            return order;
        }
    }
}
