//! The `changes` of two updates as those of one.

use std::collections::BTreeMap;

use bson::{RawDocument, RawDocumentBuf, rawdoc, spec::ElementType as Kind};

use crate::{
    Doc, DocBuilder, Value, apply_changes,
    changes::{Edit, edits, position, steps},
};

type Path<'a> = Vec<&'a [u8]>;

enum Merged<'a> {
    Given(Edit<'a>),
    /// `{v: …}`: a value that the first update set and the second edited.
    Edited(Doc),
}

/// Applying the result to a document gives the same as applying `first` and then `second`.
///
/// As in MongoDB's own list, no path lies inside another that is set or removed.
pub fn merge_changes(first: &RawDocument, second: &RawDocument) -> Doc {
    let mut merged = BTreeMap::<Path, Merged>::new();
    for changes in [first, second].map(Value::from) {
        // MongoDB cuts an array before it sets its items.
        let (cuts, others): (Vec<_>, Vec<_>) = edits(changes).partition(|(_, edit)| matches!(edit, Edit::Truncate(_)));
        for (path, edit) in cuts.into_iter().chain(others) {
            add(&mut merged, steps(path, changes).map(|step| step.name).collect(), edit);
        }
    }
    let edits = merged.iter().map(|(path, edit)| match edit {
        Merged::Given(edit) => (path.clone(), *edit),
        Merged::Edited(holder) => (path.clone(), holder.value().get("v").map_or(Edit::Remove, Edit::Set)),
    });
    write(&edits.collect::<Vec<_>>()).into()
}

fn add<'a>(merged: &mut BTreeMap<Path<'a>, Merged<'a>>, path: Path<'a>, mut edit: Edit<'a>) {
    let is_cut = matches!(edit, Edit::Truncate(_));
    for length in 1..path.len() + usize::from(is_cut) {
        let Some(parent) = merged.get_mut(&path[..length]) else { continue };
        let holder: Doc = match parent {
            Merged::Given(Edit::Truncate(_)) => continue,
            Merged::Given(Edit::Remove) => rawdoc! {}.into(),
            Merged::Given(Edit::Set(value)) => DocBuilder::new().with("v", *value).finish().into(),
            Merged::Edited(holder) => holder.clone(),
        };
        let inner = [&[&b"v"[..]], &path[length..]].concat();
        *parent = Merged::Edited(apply_changes(&holder, &write(&[(inner, edit)])));
        return;
    }
    let is_overwritten = |inner: &Path| match (edit, inner.get(path.len())) {
        (Edit::Truncate(size), Some(index)) => position(index).is_some_and(|index| index >= size),
        (_, name) => name.is_some(),
    };
    let inside = merged.range(path.clone()..).map(|(inner, _)| inner).take_while(|inner| inner.starts_with(&path));
    for inner in inside.filter(|inner| is_overwritten(inner)).cloned().collect::<Vec<_>>() {
        merged.remove(&inner);
    }
    if let (Edit::Truncate(size), Some(Merged::Given(Edit::Truncate(earlier)))) = (edit, merged.get(&path)) {
        edit = Edit::Truncate(size.min(*earlier));
    }
    merged.insert(path, Merged::Given(edit));
}

fn write(edits: &[(Path, Edit)]) -> RawDocumentBuf {
    let dotted: Vec<_> = edits.iter().map(|(path, _)| path.join(&b'.')).collect();
    let (mut updated, mut ambiguous) = (DocBuilder::new(), DocBuilder::new());
    let (mut removed, mut truncated, mut has_ambiguous) = (Vec::new(), Vec::new(), false);
    for ((path, edit), dotted) in edits.iter().zip(&dotted) {
        match edit {
            Edit::Set(value) => updated.push(dotted, *value),
            Edit::Remove => removed.push(string(dotted)),
            Edit::Truncate(size) => {
                let size = rawdoc! {"newSize": *size as i32};
                let mut entry = DocBuilder::new().with("field", as_value(&string(dotted)));
                Value::from(&*size).fields().for_each(|(name, value)| entry.push(name, value));
                truncated.push(entry.finish());
            }
        }
        if path.iter().any(|name| name.contains(&b'.')) {
            let names: Vec<_> = path.iter().map(|name| string(name)).collect();
            ambiguous.array(dotted, names.iter().map(|name| as_value(name)));
            has_ambiguous = true;
        }
    }
    let mut changes = DocBuilder::new().with("updated", (&*updated.finish()).into());
    changes.array("removed", removed.iter().map(|path| as_value(path)));
    changes.array("truncated", truncated.iter().map(|entry| Value::from(&**entry)));
    if has_ambiguous {
        changes.push("disambiguatedPaths", (&*ambiguous.finish()).into());
    }
    changes.finish()
}

/// A BSON string. A field's name need not be UTF-8.
fn string(text: &[u8]) -> Vec<u8> {
    [&(text.len() as i32 + 1).to_le_bytes()[..], text, &[0]].concat()
}

fn as_value(string: &[u8]) -> Value<'_> {
    Value::read(Kind::String, string).unwrap_or(Value::NULL)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn later_edits_replace_or_enter_earlier_ones() {
        let first = rawdoc! {
            "updated": {"box": {"a": 1, "b": 2}, "n": 1, "x.y": 1, "list.1": 5, "list.2": 6}, "removed": ["back"],
            "truncated": [{"field": "list", "newSize": 1}],
        };
        let second = rawdoc! {
            "updated": {"box.a": 3, "x": 2, "back": 4}, "removed": ["n", "box.b"],
            "truncated": [{"field": "list", "newSize": 2}],
        };
        let expected = rawdoc! {
            "updated": {"back": 4, "box": {"a": 3}, "list.1": 5, "x": 2}, "removed": ["n"],
            "truncated": [{"field": "list", "newSize": 1}],
        };
        assert_eq!(merge_changes(&first, &second), expected.into());
    }

    #[test]
    fn a_dot_in_a_name_stays_in_that_name() {
        let first = rawdoc! {"updated": {"a.b": {"c": 1}}, "disambiguatedPaths": {"a.b": ["a.b"]}};
        let second = rawdoc! {"updated": {"a": 1, "a.b.c": 2}, "disambiguatedPaths": {"a.b.c": ["a.b", "c"]}};
        let applied = apply_changes(&rawdoc! {}.into(), &merge_changes(&first, &second));
        assert_eq!(applied, rawdoc! {"a": 1, "a.b": {"c": 2}}.into());
    }
}
