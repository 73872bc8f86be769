//! What an update's changes alone say about one field. No I/O.

use bson::spec::ElementType as Kind;
use opgate_event::Value;

#[derive(Debug, PartialEq)]
pub enum Edit<'c> {
    Untouched,
    /// None if the field no longer exists.
    Became(Option<Value<'c>>),
    /// Something inside the field changed, so its whole value is not known.
    Partial,
}

/// `path` is dotted, as for [`Value::at`].
pub fn of<'c>(changes: Value<'c>, path: &str) -> Edit<'c> {
    let wanted: Vec<_> = path.split('.').collect();
    let list = |name| changes.get(name).unwrap_or(Value::NULL);
    let updated = list("updated").fields().map(|(path, value)| (String::from_utf8_lossy(path), Some(value)));
    let removed = list("removed").items().filter_map(|path| Some((path.as_str()?, None)));
    for (changed, value) in updated.chain(removed) {
        let changed = parts(changes, &changed);
        if changed.iter().zip(&wanted).all(|(a, b)| a == b) {
            let Some(below) = wanted.get(changed.len()..) else { return Edit::Partial };
            return Edit::Became(value.and_then(|value| below.iter().try_fold(value, |value, name| value.get(name))));
        }
    }
    for array in list("truncated").items() {
        let changed = parts(changes, &array.get("field").and_then(Value::as_str).unwrap_or_default());
        if changed.iter().zip(&wanted).all(|(a, b)| a == b) {
            let Some(index) = wanted.get(changed.len()) else { return Edit::Partial };
            if index.parse().ok().zip(array.get("newSize").and_then(Value::as_i64)).is_some_and(is_cut_off) {
                return Edit::Became(None);
            }
        }
    }
    Edit::Untouched
}

fn is_cut_off((index, size): (i64, i64)) -> bool {
    index >= size
}

/// MongoDB lists the parts of a path in which a field's own name has a dot.
fn parts(changes: Value, path: &str) -> Vec<String> {
    match changes.get("disambiguatedPaths").and_then(|all| all.get(path)).filter(|parts| parts.kind() == Kind::Array) {
        Some(parts) => parts.items().map(opgate_event::text).collect(),
        None => path.split('.').map(str::to_owned).collect(),
    }
}

#[cfg(test)]
mod tests {
    use bson::rawdoc;

    use super::*;

    #[test]
    fn a_field_is_known_if_it_or_a_parent_was_written() {
        let changes = rawdoc! {
            "updated": {"a": 1, "b": {"c": 1}, "d.e": 1, "list.0": 1, "x.y": 2},
            "removed": ["f", "g.h"],
            "truncated": [{"field": "list", "newSize": 2}, {"field": "i.j", "newSize": 0}],
            "disambiguatedPaths": {"x.y": ["x.y"]},
        };
        let changes = Value::from(&*changes);
        for (paths, expected) in [
            ("a b.c d.e list.0", Edit::Became(changes.at("updated.a"))),
            ("a.z b.z f f.z g.h list.2 i.j.0.z", Edit::Became(None)),
            ("d g list i i.j", Edit::Partial),
            ("ab d.z g.z list.1 x x.y z", Edit::Untouched),
        ] {
            paths.split(' ').for_each(|path| assert_eq!(of(changes, path), expected, "{path}"));
        }
    }
}
