//! A tree of values that records where each one was written. YAML and mongosh's syntax are both read into it.

use std::rc::Rc;

#[derive(Clone)]
pub struct Node {
    pub line: usize,
    pub column: usize,
    pub value: Value,
    /// In bytes from the start of the file, for a scalar that YAML read.
    pub offset: Option<usize>,
    /// Its size and its depth with aliases expanded, which the YAML parser limits.
    pub weight: usize,
    pub height: usize,
}

#[derive(Clone)]
pub enum Value {
    /// A `plain` scalar has no quotes, so it may stand for a number, a boolean or null.
    Scalar {
        text: Rc<str>,
        plain: bool,
    },
    List(Rc<[Node]>),
    /// Keys are scalars and distinct, and `<<` has been merged.
    Map(Rc<[(Node, Node)]>),
}

impl Node {
    /// A null.
    pub fn at(line: usize, column: usize) -> Self {
        Self { line, column, value: Value::Scalar { text: "".into(), plain: true }, offset: None, weight: 0, height: 0 }
    }

    /// A node that is not in the file, reported at the position of this one.
    pub fn holding(&self, value: Value) -> Self {
        Self { value, offset: None, ..*self }
    }

    pub fn standing_in(&self, text: &str) -> Self {
        self.holding(Value::Scalar { text: text.into(), plain: true })
    }

    pub fn quoted(&self, text: &str) -> Self {
        self.holding(Value::Scalar { text: text.into(), plain: false })
    }

    pub fn list(&self, items: Vec<Self>) -> Self {
        self.holding(Value::List(items.into()))
    }

    pub fn map(&self, entries: Vec<(Self, Self)>) -> Self {
        self.holding(Value::Map(entries.into()))
    }

    /// Empty unless it is a list.
    pub fn items(&self) -> &[Self] {
        if let Value::List(items) = &self.value { items } else { &[] }
    }

    /// Empty unless it is a mapping.
    pub fn entries(&self) -> &[(Self, Self)] {
        if let Value::Map(entries) = &self.value { entries } else { &[] }
    }

    pub fn is_plain(&self) -> bool {
        matches!(self.value, Value::Scalar { plain: true, .. })
    }

    pub fn text(&self) -> Option<&str> {
        if let Value::Scalar { text, .. } = &self.value { Some(text) } else { None }
    }

    pub fn is_null(&self) -> bool {
        matches!(&self.value, Value::Scalar { text, plain: true } if matches!(&**text, "" | "~" | "null" | "Null" | "NULL"))
    }
}
