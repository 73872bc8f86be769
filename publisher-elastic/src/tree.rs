//! JSON for comparing and for RFC 7396 merge patches. Numbers stay text, so no digit is lost.

use std::{
    collections::{BTreeMap, BTreeSet},
    fmt,
};

use opgate_event::MAX_DEPTH;
use serde_json::value::RawValue;

/// Two trees are equal if they hold the same values, whatever their key order and spelling.
#[derive(Clone, Debug)]
pub enum Tree {
    Object(BTreeMap<String, Tree>),
    Array(Vec<Tree>),
    Leaf(String),
}

/// The names of the fields that lead to a value.
pub type Path = Vec<String>;

impl Tree {
    pub fn empty() -> Self {
        Self::Object(BTreeMap::new())
    }

    pub fn parse(json: &[u8]) -> Option<Self> {
        Self::from_raw(serde_json::from_slice(json).ok()?, 0)
    }

    fn from_raw(raw: &RawValue, depth: usize) -> Option<Self> {
        let (text, inner) = (raw.get(), |raw| Self::from_raw(raw, depth + 1));
        Some(if text.starts_with('{') && depth < MAX_DEPTH {
            let fields: BTreeMap<String, &RawValue> = serde_json::from_str(text).ok()?;
            Self::Object(fields.into_iter().map(|(name, raw)| Some((name, inner(raw)?))).collect::<Option<_>>()?)
        } else if text.starts_with('[') && depth < MAX_DEPTH {
            let items: Vec<&RawValue> = serde_json::from_str(text).ok()?;
            Self::Array(items.into_iter().map(inner).collect::<Option<_>>()?)
        } else {
            Self::Leaf(text.to_owned())
        })
    }

    pub fn remove(&mut self, name: &str) -> Option<Self> {
        if let Self::Object(fields) = self { fields.remove(name) } else { None }
    }

    /// The paths of the values that are not objects with fields.
    pub fn leaves(&self) -> BTreeSet<Path> {
        let Self::Object(fields) = self else { return BTreeSet::new() };
        let mut paths = BTreeSet::new();
        for (name, value) in fields {
            let below = value.leaves();
            paths.extend(below.is_empty().then(|| vec![name.clone()]));
            paths.extend(below.into_iter().map(|path| [vec![name.clone()], path].concat()));
        }
        paths
    }

    /// Removes one of [`Self::leaves`], and each object that this leaves empty.
    pub fn remove_leaf(&mut self, path: &[String]) {
        let (Self::Object(fields), [name, rest @ ..]) = (self, path) else { return };
        let is_gone = fields.get_mut(name).is_some_and(|value| {
            value.remove_leaf(rest);
            if let Self::Object(left) = value { left.is_empty() } else { rest.is_empty() }
        });
        if is_gone {
            fields.remove(name);
        }
    }

    /// Merges objects, and replaces anything else. Unlike in a patch, null is a value.
    pub fn overlay(&mut self, new: &Self) {
        match (self, new) {
            (Self::Object(fields), Self::Object(new)) => {
                new.iter().for_each(|(name, new)| fields.entry(name.clone()).or_insert_with(Self::empty).overlay(new));
            }
            (old, new) => *old = new.clone(),
        }
    }

    /// RFC 7396: a null removes its field, an object is merged, and anything else replaces.
    pub fn apply(&mut self, patch: Self) {
        let Self::Object(changes) = patch else { return *self = patch };
        let mut fields = if let Self::Object(fields) = self { std::mem::take(fields) } else { BTreeMap::new() };
        for (name, change) in changes {
            if matches!(&change, Self::Leaf(text) if text == "null") {
                fields.remove(&name);
            } else {
                fields.entry(name).or_insert_with(Self::empty).apply(change);
            }
        }
        *self = Self::Object(fields);
    }

    /// The patch that turns this into `new`, or None if they are equal. Neither may have a null field.
    pub fn patch_to(&self, new: &Self) -> Option<Self> {
        let (Self::Object(old), Self::Object(new)) = (self, new) else { return (self != new).then(|| new.clone()) };
        let removed = old.keys().filter(|name| !new.contains_key(*name)).map(|name| (name, Self::Leaf("null".into())));
        let changed = new.iter().filter_map(|(name, value)| {
            Some((name, old.get(name).map_or_else(|| Some(value.clone()), |before| before.patch_to(value))?))
        });
        let patch: BTreeMap<_, _> = removed.chain(changed).map(|(name, value)| (name.clone(), value)).collect();
        (!patch.is_empty()).then_some(Self::Object(patch))
    }
}

impl PartialEq for Tree {
    fn eq(&self, other: &Self) -> bool {
        match (self, other) {
            (Self::Object(a), Self::Object(b)) => a == b,
            (Self::Array(a), Self::Array(b)) => a == b,
            (Self::Leaf(a), Self::Leaf(b)) => a == b || spelt_differently(a, b),
            _ => false,
        }
    }
}

/// Other writers escape other characters, and print a double as `1` or `1e21`.
fn spelt_differently(a: &str, b: &str) -> bool {
    if a.starts_with('"') {
        let text = |json| serde_json::from_str::<String>(json).ok();
        return text(a).is_some_and(|a| Some(a) == text(b));
    }
    let whole = |number: &str| number.strip_suffix(".0").unwrap_or(number).to_owned();
    let has_exponent = a.contains(['e', 'E']) || b.contains(['e', 'E']);
    whole(a) == whole(b) || has_exponent && a.parse::<f64>().is_ok_and(|a| a.is_finite() && Ok(a) == b.parse())
}

impl fmt::Display for Tree {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let comma = |position| if position == 0 { "" } else { "," };
        match self {
            Self::Leaf(text) => f.write_str(text),
            Self::Array(items) => {
                f.write_str("[")?;
                items.iter().enumerate().try_for_each(|(position, item)| write!(f, "{}{item}", comma(position)))?;
                f.write_str("]")
            }
            Self::Object(fields) => {
                f.write_str("{")?;
                for (position, (name, value)) in fields.iter().enumerate() {
                    write!(f, "{}{}:{value}", comma(position), serde_json::Value::from(name.as_str()))?;
                }
                f.write_str("}")
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use serde_json::{Value, json};

    use super::*;

    fn tree(json: &str) -> Tree {
        Tree::parse(json.as_bytes()).unwrap()
    }

    #[test]
    fn equality_ignores_spelling_but_no_digit() {
        assert_eq!(tree(r#"{"a": [1.0, "\u003c"], "b": 1e3}"#), tree(r#"{"b":1000,"a":[1,"<"]}"#));
        assert_ne!(tree("9007199254740993"), tree("9007199254740992"));
        assert_ne!(tree("1234567890123456789.01"), tree("1234567890123456789.02"));
        assert_ne!(tree("[1,2]"), tree("[2,1]"));
    }

    fn objects() -> impl Strategy<Value = Value> {
        let object = |values| prop::collection::btree_map("[a-c]", values, 0..4).prop_map(|fields| json!(fields));
        let leaves = prop_oneof![(0..3).prop_map(Value::from), Just(json!([null, {"a": null}]))];
        object(leaves.prop_recursive(3, 16, 3, object).boxed())
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: proptest::test_runner::RngSeed::Fixed(1), ..Default::default() })]
        #[test]
        fn another_implementation_applies_our_patches(mut old in objects(), new in objects()) {
            let (mut ours, goal) = (tree(&old.to_string()), tree(&new.to_string()));
            let patch = ours.patch_to(&goal).unwrap_or_else(Tree::empty);
            json_patch::merge(&mut old, &serde_json::from_str(&patch.to_string()).unwrap());
            ours.apply(patch);
            prop_assert_eq!(old, new);
            prop_assert_eq!(ours, goal);
        }
    }
}
