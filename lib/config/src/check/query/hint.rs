//! What the modules that give hints about a query share.

use crate::{
    check::literal::{Variables, WRAPPERS},
    tree::Node,
};

/// What is wrong with a name or a value, and its right spelling.
pub struct Hint {
    pub message: String,
    pub help: String,
    /// The query is correct if the documents really have that name or type, which a sample can show.
    pub is_guess: bool,
}

impl Hint {
    pub fn new(message: impl Into<String>, help: impl Into<String>) -> Self {
        Self { message: message.into(), help: help.into(), is_guess: false }
    }

    pub fn guess(message: impl Into<String>, help: impl Into<String>) -> Self {
        Self { is_guess: true, ..Self::new(message, help) }
    }
}

/// What a query is part of.
#[derive(Clone, Copy, PartialEq)]
pub enum Scope<'s> {
    /// The route with this name. Only a route's assumptions are kept.
    Route(&'s str),
    Tail,
    /// A `$match` stage that sees MongoDB's change events.
    ChangeStream,
    /// A `$match` stage whose input has any fields.
    Stage,
}

impl Scope<'_> {
    pub(super) fn variables(self) -> Variables {
        if self == Self::Tail { Variables::Kept } else { Variables::Resolved }
    }
}

/// Whether it is a mapping such as `{$gt: 1}`, and not a value, a DBRef or a query.
pub fn is_operators(node: &Node) -> bool {
    let first = node.entries().first().and_then(|(key, _)| key.text()).unwrap_or_default();
    first.starts_with('$')
        && !WRAPPERS.contains(&first)
        && !["$ref", "$id", "$db", "$and", "$or", "$nor"].contains(&first)
}
