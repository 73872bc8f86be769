//! The `fields` step.

use opgate_event::Mask;

use super::lookup::overlap;
use crate::{NamespacePattern, Pattern, check::matcher::pattern, component::*};

pub(super) static KEYS: Section = Section {
    name: "fields",
    about: "Removes or hashes fields in every part of the event. Paths pass through arrays.",
    keys: &[
        optional("exclude", TEXTS, "The paths to remove."),
        optional("include", TEXTS, "In place of `exclude`: the only paths to keep, beside `_id` and those of `hash`."),
        optional("hash", TEXTS, "The paths whose values are replaced by their HMAC-SHA256, in hex."),
        optional("key", Text, "The secret of `hash`."),
        ONLY_FOR,
        optional("namespace_regex", Text, "Run only where this unanchored regular expression matches `db.collection`."),
    ],
};

#[derive(Clone, Debug, PartialEq)]
pub struct PrivateFields {
    exclude: Vec<String>,
    include: Vec<String>,
    hash: Vec<String>,
    /// Given exactly if there is something to hash.
    pub key: Option<EnvString>,
    /// Empty if the step applies to all namespaces.
    namespaces: Vec<NamespacePattern>,
    namespace_regex: Option<Pattern>,
}

impl PrivateFields {
    pub fn covers(&self, db: &str, collection: &str) -> bool {
        (self.namespaces.is_empty() || self.namespaces.iter().any(|pattern| pattern.matches(db, collection)))
            && self.namespace_regex.as_ref().is_none_or(|regex| regex.is_match(&format!("{db}.{collection}")))
    }

    pub fn mask(&self) -> Mask {
        let kept = match self.include.is_empty() {
            true => Mask::excluding(&self.exclude),
            false => Mask::including(&[&self.include[..], &["_id".to_owned()]].concat()),
        };
        kept.hashing(&self.hash)
    }
}

impl StepType for PrivateFields {
    fn read(fields: &Fields, earlier: &[Step]) -> Option<Self> {
        fields.exclusive("exclude", "include");
        fields.needs("hash", "key");
        fields.needs("key", "hash");
        if earlier.iter().any(|step| step.makes_payload()) {
            let help = "put `fields` before `transform`";
            fields.whole.report("`fields` cannot tell where a field is in the payload of an earlier `transform`", help);
        }
        let [exclude, hash] = ["exclude", "hash"].map(|key| fields.several(key, hidden_path));
        let (include, key) = (fields.several("include", plain_path), fields.optional("key", Field::text));
        let namespaces = fields.several("namespace", Field::namespace);
        let namespace_regex = fields.optional("namespace_regex", pattern);
        if !["exclude", "include", "hash"].iter().any(|key| fields.has(key)) {
            return fields.lacks("exclude", "include");
        }
        Some(Self { exclude: exclude?, include: include?, hash: hash?, key: key?, namespaces: namespaces?, namespace_regex: namespace_regex? })
    }

    fn rescan_key(&self) -> Option<Vec<String>> {
        let lists = [&self.exclude, &self.include, &self.hash].map(|paths| paths.join("\0"));
        let key = self.key.iter().map(|key| key.written().to_owned());
        let regex = self.namespace_regex.iter().map(|regex| regex.as_str().to_owned());
        Some(lists.into_iter().chain(key).chain(self.namespaces.iter().map(ToString::to_string)).chain(regex).collect())
    }

    fn shapes_documents(&self) -> bool {
        true
    }

    fn may_set(&self, path: &str) -> bool {
        self.hash.iter().any(|hashed| overlap(hashed, path))
    }

    fn hides_fields(&self) -> bool {
        true
    }
}

/// A wildcard would match nothing, and so hide nothing.
fn plain_path(field: &Field) -> Option<String> {
    let path = field.path()?;
    if path.split('.').any(|name| name == "*" || name == "$" || name.starts_with("$[") || name.ends_with(']')) {
        return field.invalid("a plain path", "write field names alone: `lines.cost` covers every item of `lines`");
    }
    Some(path)
}

fn hidden_path(field: &Field) -> Option<String> {
    let path = plain_path(field)?;
    if path.split('.').next() == Some("_id") {
        return field.fail("`_id` cannot be hidden, since sinks know a document by it", "remove it from the list");
    }
    Some(path)
}
