//! Walks the YAML tree's mappings and lists, and checks each against its section of the grammar.

use super::Checker;
use crate::{
    Problem, Warning,
    grammar::{Key, Section, Shape},
    problem::{QUOTING, suggest},
    tree::{Node, Value},
};

/// A value, and the key that it is under.
#[derive(Clone)]
pub struct Field<'c> {
    pub(super) checker: &'c Checker<'c>,
    pub key: String,
    /// The keys and list positions that lead to it, as in `/routes/0/match`.
    pub(super) path: String,
    pub node: Node,
}

/// A mapping whose unknown and missing keys have been reported.
pub struct Fields<'c> {
    pub whole: Field<'c>,
    section: &'static Section,
    given: Vec<Field<'c>>,
}

impl<'c> Field<'c> {
    pub(super) fn root(checker: &'c Checker<'c>, node: Node) -> Self {
        Self { checker, key: "config".to_owned(), path: String::new(), node }
    }

    pub fn report(&self, message: impl Into<String>, help: impl Into<String>) {
        self.checker.problems.borrow_mut().push(self.problem(message, help));
    }

    /// For a value that works, but probably not as intended. Both texts are printed on one line.
    pub fn warn(&self, message: impl Into<String>, help: impl Into<String>) {
        self.checker.warnings.borrow_mut().push(Warning(self.problem(message, help)));
    }

    pub fn problem(&self, message: impl Into<String>, help: impl Into<String>) -> Problem {
        let problem = Problem::of_file(&self.checker.config.name, message, help);
        Problem { line: self.node.line, column: self.node.column, ..problem }
    }

    pub fn fail<T>(&self, message: impl Into<String>, help: impl Into<String>) -> Option<T> {
        self.report(message, help);
        None
    }

    fn child(&self, key: &str, node: Node) -> Self {
        Self { checker: self.checker, key: key.to_owned(), path: format!("{}/{key}", self.path), node }
    }

    pub fn items(&self) -> Option<Vec<Self>> {
        let Value::List(items) = &self.node.value else {
            return self.fail(format!("`{}` must be a list", self.key), "begin each item with `- `, or write `[a, b]`");
        };
        let item =
            |(at, item): (usize, &Node)| Self { key: self.key.clone(), ..self.child(&at.to_string(), item.clone()) };
        Some(items.iter().enumerate().map(item).collect())
    }

    pub fn each<T>(&self, read: impl FnMut(&Self) -> Option<T>) -> Option<Vec<T>> {
        all(self.items()?.iter().map(read))
    }

    /// One value, or a list that is not empty.
    pub fn one_or_more<T>(&self, mut read: impl FnMut(&Self) -> Option<T>) -> Option<Vec<T>> {
        match &self.node.value {
            Value::List(items) if items.is_empty() => {
                self.fail(format!("`{}` is empty", self.key), "list at least one")
            }
            Value::List(_) => self.each(read),
            _ => read(self).map(|one| vec![one]),
        }
    }

    /// Each key, as a field of its own, with its value.
    pub fn entries(&self) -> Option<Vec<(Self, Self)>> {
        let entry = |(key, value): &(Node, Node)| {
            let name = key.text().unwrap_or_default();
            // An empty value is reported at its key, because the parser may give it a position on the next line.
            let value = if value.is_null() { key.standing_in("") } else { value.clone() };
            (self.child(name, key.clone()), self.child(name, value))
        };
        match &self.node.value {
            Value::Map(entries) => Some(entries.iter().map(entry).collect()),
            _ if self.node.is_null() => Some(Vec::new()),
            _ => self.fail(format!("`{}` must be a mapping", self.key), "write `key: value` pairs, with the space"),
        }
    }

    pub fn section(&self, section: &'static Section) -> Option<Fields<'c>> {
        let known = || section.keys.iter().map(|key| key.name);
        if self.node.text().is_some() && !self.node.is_null() && !section.keys.is_empty() {
            let help = format!("it takes the keys `{}`", known().collect::<Vec<_>>().join("`, `"));
            return self.fail(format!("`{}` must be a mapping", self.key), help);
        }
        let (mut given, mut hints) = (Vec::new(), Vec::new());
        for (key, value) in self.entries()? {
            if known().any(|name| name == key.key) {
                given.push(value);
            } else if key.key.len() > 64 || key.key.contains(|c: char| !c.is_alphanumeric() && !"_- ".contains(c)) {
                // Most likely the rest of an unquoted value, which may be a secret.
                key.report("this is not a key", format!("put a space after a key's colon; {QUOTING}"));
            } else {
                hints.push(suggest(&key.key, known()));
                key.report(format!("unknown key `{}`", key.key), suggest(&key.key, known()));
            }
        }
        let fields = Fields { whole: self.clone(), section, given };
        for key in section.keys.iter().filter(|key| key.required && !fields.has(key.name)) {
            if !hints.contains(&format!("did you mean `{}`?", key.name)) {
                self.report(format!("`{}` is missing", key.name), format!("add `{}`. {}", key.name, key.about));
            }
        }
        Some(fields)
    }

    /// Reads an item such as `- log` or `- rest: {…}`. Returns the field that holds its options, and the item itself.
    pub fn kind(&self, section: &'static Section) -> Option<(Self, Option<Fields<'c>>)> {
        let kinds = || section.keys.iter().filter(|key| matches!(key.shape, Shape::Section(_))).map(|key| key.name);
        if let Some(bare) = self.node.text() {
            return match kinds().find(|kind| *kind == bare) {
                Some(kind) => Some((self.child(kind, self.node.standing_in("")), None)),
                None => self.fail(format!("unknown kind of {}", section.name), suggest(bare, kinds())),
            };
        }
        let item = self.section(section)?;
        match item.given.iter().filter(|field| kinds().any(|kind| kind == field.key)).collect::<Vec<_>>()[..] {
            [options] => Some((options.clone(), Some(item))),
            [] if item.has_unknown_keys() => None,
            [] => self.fail(format!("this {} has no kind", section.name), suggest("", kinds())),
            [_, second, ..] => second.fail(
                format!("`{}` is a second kind in one {}", second.key, section.name),
                "begin it with `- ` to make it an item of its own",
            ),
        }
    }
}

impl<'c> Fields<'c> {
    /// The value as written. A key with no value counts as left out.
    pub fn given(&self, name: &str) -> Option<&Field<'c>> {
        self.written(name).filter(|field| !field.node.is_null())
    }

    /// The value as written, even if it is null.
    pub fn written(&self, name: &str) -> Option<&Field<'c>> {
        debug_assert!(self.key(name).is_some(), "`{name}` is not in the grammar of {}", self.section.name);
        self.given.iter().find(|field| field.key == name)
    }

    pub fn has(&self, name: &str) -> bool {
        self.given(name).is_some()
    }

    /// If true, a key that seems to be missing may only be misspelt, which has already been reported.
    pub fn has_unknown_keys(&self) -> bool {
        matches!(&self.whole.node.value, Value::Map(entries) if entries.len() > self.given.len())
    }

    /// The value, or the key's default.
    pub fn get(&self, name: &str) -> Option<Field<'c>> {
        self.given(name).cloned().or_else(|| {
            let (key, at) = (self.key(name)?, &self.whole.node);
            let mut node = at.standing_in(key.default?);
            if let Some(items) = key.default_items() {
                node.value = Value::List(items.map(|item| at.standing_in(item)).collect());
            }
            Some(self.whole.child(name, node))
        })
    }

    /// None if the value is wrong, and `Some(None)` if it is left out.
    pub fn optional<T>(&self, name: &str, read: impl FnOnce(&Field<'c>) -> Option<T>) -> Option<Option<T>> {
        self.given(name).map_or(Some(None), |field| read(field).map(Some))
    }

    /// Reads a key that is required or has a default.
    pub fn read<T>(&self, name: &str, read: impl FnOnce(&Field<'c>) -> Option<T>) -> Option<T> {
        read(&self.get(name)?)
    }

    /// A list that is empty if it is left out.
    pub fn list<T>(&self, name: &str, read: impl FnMut(&Field<'c>) -> Option<T>) -> Option<Vec<T>> {
        self.given(name).map_or(Some(Vec::new()), |field| field.each(read))
    }

    /// As [`list`](Self::list), where a single item needs no brackets.
    pub fn several<T>(&self, name: &str, read: impl FnMut(&Field<'c>) -> Option<T>) -> Option<Vec<T>> {
        self.get(name).map_or(Some(Vec::new()), |field| field.one_or_more(read))
    }

    pub fn section_or_defaults(&self, name: &str, section: &'static Section) -> Option<Self> {
        let empty = || self.whole.child(name, self.whole.node.standing_in(""));
        self.given(name).cloned().unwrap_or_else(empty).section(section)
    }

    pub fn count(&self, name: &str) -> Option<usize> {
        let Shape::Count(most) = self.key(name)?.shape else { unreachable!("`{name}` is not a count") };
        self.get(name)?.count(most)
    }

    /// `values` must be in the order of the grammar's choices.
    pub fn choice<T: Copy>(&self, name: &str, values: &[T]) -> Option<T> {
        let Shape::Choice(choices) = self.key(name)?.shape else { unreachable!("`{name}` is not a choice") };
        Some(values[self.get(name)?.choice(choices)?])
    }

    /// Reports `second` if it is given together with `first`.
    pub fn exclusive(&self, first: &str, second: &str) {
        if let Some(field) = self.given(second).filter(|_| self.has(first)) {
            field.report(format!("`{second}` cannot be given together with `{first}`"), "keep one of the two");
        }
    }

    /// Reports `name` if it is given without `needed`.
    pub fn needs(&self, name: &str, needed: &str) {
        if let Some(field) = self.given(name).filter(|_| !self.has(needed)) {
            field.report(format!("`{name}` needs `{needed}`"), format!("add `{needed}`, or remove `{name}`"));
        }
    }

    /// Reports that neither of two keys is given, unless a misspelt key explains it.
    pub fn lacks<T>(&self, first: &str, second: &str) -> Option<T> {
        if !self.has_unknown_keys() {
            let about = self.key(first).map_or("", |key| key.about);
            let message = format!("`{}` needs `{first}` or `{second}`", self.whole.key);
            self.whole.report(message, format!("add `{first}`: {about}"));
        }
        None
    }

    fn key(&self, name: &str) -> Option<&'static Key> {
        self.section.keys.iter().find(|key| key.name == name)
    }
}

/// Unlike `collect`, it reads on after a failure, so that the later items report their problems too.
pub fn all<T>(items: impl Iterator<Item = Option<T>>) -> Option<Vec<T>> {
    let read: Vec<_> = items.collect();
    read.into_iter().collect()
}
