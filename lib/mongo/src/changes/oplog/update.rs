//! The oplog's two forms of update, as an event's `changes`.
//!
//! The old form is `{$set, $unset}` with dotted paths. The new one is `{$v: 2, diff}`, where a document's diff holds
//! `d` (deleted), `u` (updated), `i` (inserted) and `s<field>` (a diff of that field), and an array's holds `a: true`,
//! `l` (its new length), `u<index>` and `s<index>`.

use bson::{RawArrayBuf, RawBson, RawDocumentBuf, rawdoc};
use opgate_event::{Doc, DocBuilder, MAX_DEPTH, Value};

#[derive(Default)]
struct Description<'a> {
    path: Vec<Step<'a>>,
    updated: DocBuilder,
    removed: RawArrayBuf,
    truncated: RawArrayBuf,
    /// The paths that a reader could split in more than one way.
    ambiguous: DocBuilder,
}

#[derive(Clone, Copy)]
enum Step<'a> {
    Field(&'a [u8]),
    Index(&'a [u8]),
}

/// None if the update has a form that is not known.
pub(super) fn changes(update: Value<'_>) -> Option<Doc> {
    let mut description = Description::default();
    match update.get("$v").map_or(Some(1), Value::as_i64)? {
        1 => description.modifiers(update)?,
        2 => description.diff(update.get("diff")?)?,
        _ => return None,
    }
    let lists = rawdoc! {"removed": description.removed, "truncated": description.truncated};
    let mut changes = DocBuilder::with_capacity(update.bytes().len() + 64);
    changes.push("updated", value(&description.updated.finish()));
    value(&lists).fields().for_each(|(name, list)| changes.push(name, list));
    let ambiguous = description.ambiguous.finish();
    if !ambiguous.is_empty() {
        changes.push("disambiguatedPaths", value(&ambiguous));
    }
    Some(changes.finish().into())
}

impl<'a> Description<'a> {
    fn modifiers(&mut self, update: Value<'a>) -> Option<()> {
        for (modifier, paths) in update.fields() {
            match modifier {
                b"$v" => {}
                b"$set" => paths.fields().for_each(|(path, new)| self.updated.push(path, new)),
                b"$unset" => paths.fields().for_each(|(path, _)| self.removed.push(lossy(path))),
                _ => return None,
            }
        }
        Some(())
    }

    fn diff(&mut self, diff: Value<'a>) -> Option<()> {
        if self.path.len() > MAX_DEPTH || !diff.is_document() {
            return None;
        }
        let is_array = diff.fields().next().is_some_and(|(name, _)| name == b"a");
        for (name, part) in diff.fields() {
            match (is_array, name) {
                (false, b"d") => part.fields().for_each(|(field, _)| self.remove(Step::Field(field))),
                (false, b"u" | b"i") => part.fields().for_each(|(field, new)| self.set(Step::Field(field), new)),
                (false, [b's', field @ ..]) => self.within(Step::Field(field), |inner| inner.diff(part))?,
                (true, b"a") => {}
                (true, b"l") => {
                    let field = lossy(&self.dotted());
                    self.truncated.push(rawdoc! {"field": field, "newSize": part.to_raw_bson()});
                }
                (true, [b'u', index @ ..]) => self.set(Step::Index(index), part),
                (true, [b's', index @ ..]) => self.within(Step::Index(index), |inner| inner.diff(part))?,
                _ => return None,
            }
        }
        Some(())
    }

    fn set(&mut self, step: Step<'a>, new: Value<'_>) {
        let path = self.within(step, Self::dotted);
        self.updated.push(path, new);
    }

    fn remove(&mut self, step: Step<'a>) {
        let path = self.within(step, Self::dotted);
        self.removed.push(lossy(&path));
    }

    fn within<T>(&mut self, step: Step<'a>, act: impl FnOnce(&mut Self) -> T) -> T {
        self.path.push(step);
        let outcome = act(self);
        self.path.pop();
        outcome
    }

    /// The current path as text. If that could be misread, its steps are recorded too.
    fn dotted(&mut self) -> Vec<u8> {
        let names: Vec<&[u8]> = self.path.iter().map(|(Step::Field(name) | Step::Index(name))| *name).collect();
        let dotted = names.join(&b'.');
        if self.path.iter().enumerate().any(|(depth, step)| step.is_ambiguous(depth)) {
            let steps = rawdoc! {"steps": self.path.iter().map(|step| step.to_bson()).collect::<RawArrayBuf>()};
            value(&steps).items().for_each(|steps| self.ambiguous.push(&dotted, steps));
        }
        dotted
    }
}

impl Step<'_> {
    /// Whether this is a field name that holds a dot, or that looks like an array index.
    fn is_ambiguous(self, depth: usize) -> bool {
        let Self::Field(name) = self else { return false };
        let is_number = matches!(name, b"0" | [b'1'..=b'9', ..]) && name.iter().all(u8::is_ascii_digit);
        name.contains(&b'.') || (depth > 0 && is_number)
    }

    fn to_bson(self) -> RawBson {
        match self {
            Self::Field(name) => lossy(name).into(),
            Self::Index(index) => RawBson::Int32(lossy(index).parse().unwrap_or_default()),
        }
    }
}

fn value(document: &RawDocumentBuf) -> Value<'_> {
    Value::from(document.as_ref())
}

fn lossy(name: &[u8]) -> String {
    String::from_utf8_lossy(name).into_owned()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn check(update: RawDocumentBuf, expected: Option<RawDocumentBuf>) {
        assert_eq!(changes(value(&update)), expected.map(Doc::from));
    }

    #[test]
    fn the_old_form_gives_its_paths() {
        check(
            rawdoc! {"$v": 1, "$set": {"a.b": 1}, "$unset": {"c": true}},
            Some(rawdoc! {"updated": {"a.b": 1}, "removed": ["c"], "truncated": []}),
        );
    }

    #[test]
    fn a_diff_is_flattened() {
        check(
            rawdoc! {"$v": 2, "diff": {"d": {"x": false}, "sa": {"a": true, "l": 2, "s1": {"u": {"n": 5}}}}},
            Some(rawdoc! {"updated": {"a.1.n": 5}, "removed": ["x"], "truncated": [{"field": "a", "newSize": 2}]}),
        );
    }

    #[test]
    fn an_unknown_form_is_not_guessed_at() {
        check(rawdoc! {"$v": 3, "diff": {}}, None);
        check(rawdoc! {"$v": 2, "diff": {"b": {"x": {}}}}, None);
        check(rawdoc! {"$inc": {"n": 1}}, None);
    }
}
