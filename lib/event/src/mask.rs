//! Removes or hashes the values at some paths, in a document and in an update's changes.

use bson::{RawDocument, spec::ElementType as Kind};

use crate::{
    Doc, DocBuilder, MAX_DEPTH, Value,
    changes::{position, steps},
};

/// Gives the text that replaces a value.
pub type Hasher<'h> = &'h dyn Fn(Value<'_>) -> String;

/// Paths pass through arrays, as in a query: `lines.cost` covers `lines.0.cost`.
#[derive(Clone, Debug, PartialEq)]
pub struct Mask {
    rules: Vec<(Vec<String>, Effect)>,
    /// Whether a value that no rule covers is kept.
    keeps_others: bool,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Effect {
    Remove,
    Keep,
    Hash,
}

/// What the rules say about one place in a document.
#[derive(Clone)]
struct Place<'m> {
    /// What is left of each rule that may cover something below.
    below: Vec<(&'m [String], Effect)>,
    is_kept: bool,
    is_hashed: bool,
}

impl Mask {
    pub fn excluding(paths: &[String]) -> Self {
        Self { rules: Vec::new(), keeps_others: true }.with(paths, Effect::Remove)
    }

    pub fn including(paths: &[String]) -> Self {
        Self { rules: Vec::new(), keeps_others: false }.with(paths, Effect::Keep)
    }

    /// Also keeps these paths, with each value below them hashed by itself. So a value has the same hash whether an
    /// update sets it alone or sets its parent.
    #[must_use]
    pub fn hashing(self, paths: &[String]) -> Self {
        self.with(paths, Effect::Hash)
    }

    fn with(mut self, paths: &[String], effect: Effect) -> Self {
        self.rules.extend(paths.iter().map(|path| (path.split('.').map(str::to_owned).collect(), effect)));
        self
    }

    pub fn document(&self, document: &RawDocument, hash: Hasher<'_>) -> Doc {
        let mut out = DocBuilder::with_capacity(document.as_bytes().len());
        self.root().write_fields(&mut out, document.into(), hash, 0);
        out.finish().into()
    }

    /// An edit of a removed path is left out, and so is its name.
    pub fn changes(&self, changes: &RawDocument, hash: Hasher<'_>) -> Doc {
        let (changes, root) = (Value::from(changes), self.root());
        let place = |path: &[u8]| {
            steps(path, changes).try_fold(root.clone(), |place, step| place.child(step.name, step.is_position))
        };
        let is_shown = |path: Option<Value<'_>>| path.and_then(Value::as_raw_str).and_then(place).is_some();
        let mut out = DocBuilder::new();
        for (name, list) in changes.fields() {
            match name {
                b"updated" => out.document(name, |out| {
                    for (path, value) in list.fields() {
                        if let Some(place) = place(path).filter(|place| place.shows(value)) {
                            place.write(out, path, value, hash, 0);
                        }
                    }
                }),
                b"removed" => out.array(name, list.items().filter(|path| is_shown(Some(*path)))),
                b"truncated" => out.array(name, list.items().filter(|entry| is_shown(entry.get("field")))),
                b"disambiguatedPaths" => out.document(name, |out| {
                    let shown = list.fields().filter(|(path, _)| place(path).is_some());
                    shown.for_each(|(path, parts)| out.push(path, parts));
                }),
                _ => {}
            }
        }
        out.finish().into()
    }

    fn root(&self) -> Place<'_> {
        let below = self.rules.iter().map(|(path, effect)| (path.as_slice(), *effect)).collect();
        Place { below, is_kept: self.keeps_others, is_hashed: false }
    }
}

impl Place<'_> {
    /// None if nothing at or below the child is shown. A name with dots counts as a path, as in a shard key.
    fn child(&self, name: &[u8], is_position: bool) -> Option<Self> {
        let mut parts = name.split(|&byte| byte == b'.');
        let first = self.step(parts.next()?, is_position)?;
        parts.try_fold(first, |place, part| place.step(part, position(part).is_some()))
    }

    fn step(&self, name: &[u8], is_position: bool) -> Option<Self> {
        let mut child = Self { below: Vec::new(), ..*self };
        for &(path, effect) in &self.below {
            let Some((first, rest)) = path.split_first() else { continue };
            match (first.as_bytes() == name, rest.is_empty(), effect) {
                (true, true, Effect::Remove) => return None,
                (true, true, Effect::Keep) => child.is_kept = true,
                (true, true, Effect::Hash) => (child.is_kept, child.is_hashed) = (true, true),
                (true, false, _) => child.below.push((rest, effect)),
                (false, ..) => {}
            }
            if is_position && position(first.as_bytes()).is_none() {
                child.below.push((path, effect));
            }
        }
        (child.is_kept || !child.below.is_empty()).then_some(child)
    }

    /// On the way to an included path, only documents and arrays are kept.
    fn shows(&self, value: Value<'_>) -> bool {
        self.is_kept || value.is_document() || value.is_array()
    }

    fn write(&self, out: &mut DocBuilder, key: &[u8], value: Value<'_>, hash: Hasher<'_>, depth: usize) {
        let is_nested = value.is_document() || value.is_array();
        if is_nested && (self.is_hashed || !self.below.is_empty()) {
            out.nest(value.kind(), key, |out| self.write_fields(out, value, hash, depth + 1));
        } else if self.is_hashed && !value.is_null() {
            let holder = bson::rawdoc! {"v": hash(value)};
            out.push(key, Value::from(&*holder).get("v").unwrap_or(Value::NULL));
        } else {
            out.push(key, value);
        }
    }

    fn write_fields(&self, out: &mut DocBuilder, parent: Value<'_>, hash: Hasher<'_>, depth: usize) {
        let (is_array, mut count, mut digits) = (parent.kind() == Kind::Array, 0_usize, itoa::Buffer::new());
        for (name, value) in parent.fields().take_while(|_| depth < MAX_DEPTH) {
            if let Some(child) = self.child(name, is_array).filter(|child| child.shows(value)) {
                child.write(out, if is_array { digits.format(count).as_bytes() } else { name }, value, hash, depth);
                count += 1;
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use bson::{Bson, Document, RawDocumentBuf, doc, rawdoc};
    use proptest::prelude::*;

    use super::*;

    const CANARY: &str = "canary";

    fn paths(paths: &[&str]) -> Vec<String> {
        paths.iter().map(ToString::to_string).collect()
    }

    fn length(value: Value<'_>) -> String {
        format!("#{}", crate::text(value).len())
    }

    #[test]
    fn a_path_covers_every_item_of_an_array() {
        let order =
            rawdoc! {"n": 1, "lines": [{"sku": "a", "cost": 5}, 7, [{"cost": 6}]], "to": {"mail": ["ab", null]}};
        let check = |mask: Mask, expected: RawDocumentBuf| assert_eq!(mask.document(&order, &length), expected.into());
        check(Mask::excluding(&paths(&["lines.cost", "to"])), rawdoc! {"n": 1, "lines": [{"sku": "a"}, 7, [{}]]});
        check(Mask::including(&paths(&["lines.sku", "n.x"])), rawdoc! {"lines": [{"sku": "a"}, [{}]]});
        check(Mask::including(&paths(&["n"])).hashing(&paths(&["to"])), rawdoc! {"n": 1, "to": {"mail": ["#2", null]}});
    }

    #[test]
    fn an_update_keeps_its_other_edits() {
        let changes = rawdoc! {
            "updated": {"card.number": 1, "lines.0.cost": 2, "lines.1": {"sku": "a", "cost": 3}, "cards": 4, "mail.2": "abc"},
            "removed": ["card.cvv", "lines", "lines.2.cost"],
            "truncated": [{"field": "card.uses", "newSize": 1}, {"field": "lines", "newSize": 2}],
        };
        let expected = rawdoc! {
            "updated": {"lines.1": {"sku": "a"}, "cards": 4, "mail.2": "#3"},
            "removed": ["lines"],
            "truncated": [{"field": "lines", "newSize": 2}],
        };
        let mask = Mask::excluding(&paths(&["card", "lines.cost"])).hashing(&paths(&["mail"]));
        assert_eq!(mask.changes(&changes, &length), expected.into());
    }

    fn tree() -> impl Strategy<Value = Bson> {
        Just(Bson::Null).prop_recursive(5, 40, 3, |inner| {
            let fields = prop::collection::btree_map("[abc]", inner.clone(), 1..4);
            prop_oneof![
                fields.prop_map(|fields| Bson::Document(fields.into_iter().collect())),
                prop::collection::vec(inner, 1..3).prop_map(Bson::Array),
            ]
        })
    }

    /// Makes each leaf the canary if `is_private` holds for its field names, and else `public`. Adds an update for
    /// every way to name a part of the value.
    fn plant(value: &mut Bson, at: (&str, &str), is_private: &dyn Fn(&str) -> bool, updates: &mut Document) {
        let (path, names) = at;
        match value {
            Bson::Document(fields) => fields.iter_mut().for_each(|(name, inner)| {
                plant(inner, (&format!("{path}.{name}"), &format!("{names}{name}.")), is_private, updates);
            }),
            Bson::Array(items) => items.iter_mut().enumerate().for_each(|(index, inner)| {
                plant(inner, (&format!("{path}.{index}"), names), is_private, updates);
            }),
            _ => *value = if is_private(names) { CANARY } else { "public" }.into(),
        }
        updates.insert(path, value.clone());
    }

    fn count(bytes: &[u8], word: &str) -> usize {
        bytes.windows(word.len()).filter(|window| *window == word.as_bytes()).count()
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: proptest::test_runner::RngSeed::Fixed(20), ..Default::default() })]
        #[test]
        fn no_private_value_is_left_and_no_other_is_lost(
            mut value in tree(),
            listed in prop::collection::vec(r"a(\.[abc]){0,3}", 1..3),
            mode in 0..3,
        ) {
            let is_listed = |names: &str| listed.iter().any(|path| names.starts_with(&format!("{path}.")));
            let mask = match mode {
                0 => Mask::excluding(&listed),
                1 => Mask::excluding(&[]).hashing(&listed),
                _ => Mask::including(&listed),
            };
            let mut updates = Document::new();
            plant(&mut value, ("a", "a."), &|names| is_listed(names) != (mode == 2), &mut updates);
            let [document, changes] = [doc! {"a": value}, doc! {"updated": updates}].map(|it| RawDocumentBuf::try_from(&it).unwrap());
            for (masked, whole) in [(mask.document(&document, &length), &document), (mask.changes(&changes, &length), &changes)] {
                prop_assert_eq!(count(masked.as_bytes(), CANARY), 0);
                prop_assert_eq!(count(masked.as_bytes(), "public"), count(whole.as_bytes(), "public"));
            }
        }
    }
}
