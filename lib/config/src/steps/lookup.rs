//! The `lookup` step.

use crate::component::*;

pub(super) static KEYS: Section = Section {
    name: "lookup",
    about: "A join, with one query per batch.",
    keys: &[
        required("from", Text, "`db.collection`, or a collection with no dot in the event's database."),
        required("local_field", Text, "A path in the event's document."),
        preset("foreign_field", Text, "_id", "A path in the documents of `from`."),
        required("as", Text, "The field that takes the result."),
        preset("many", Flag, "false", "An array of every match, in place of one document or null."),
    ],
};

#[derive(Clone, Debug, PartialEq)]
pub struct Lookup {
    /// The part of `from` before its first dot. None if there is no dot, which means the event's database.
    pub db: Option<String>,
    pub collection: String,
    pub local_field: String,
    pub foreign_field: String,
    /// `as`
    pub into: String,
    pub many: bool,
}

impl StepType for Lookup {
    fn read(fields: &Fields, _: &[Step]) -> Option<Self> {
        let from = fields.read("from", |field| match field.string()? {
            name if name.contains('.') => field.collection().map(|from| (Some(from.db), from.collection)),
            name if name.contains(['$', '\0']) => {
                field.invalid("a valid collection", "write its name, or `db.collection`")
            }
            name => Some((None, name)),
        });
        let [local_field, foreign_field, into] =
            ["local_field", "foreign_field", "as"].map(|key| fields.read(key, Field::path));
        let many = fields.read("many", Field::flag);
        let (db, collection) = from?;
        Some(Lookup {
            db,
            collection,
            local_field: local_field?,
            foreign_field: foreign_field?,
            into: into?,
            many: many?,
        })
    }

    fn rescan_key(&self) -> Option<Vec<String>> {
        let Self { db, collection, local_field, foreign_field, into, many } = self;
        let db = db.clone().unwrap_or_default();
        Some([&db, collection, local_field, foreign_field, into, &many.to_string()].map(String::clone).into())
    }

    fn shapes_documents(&self) -> bool {
        true
    }

    fn may_set(&self, path: &str) -> bool {
        overlap(&self.into, path)
    }

    fn searches(&self) -> Option<(Option<&str>, &str, &str)> {
        Some((self.db.as_deref(), &self.collection, &self.foreign_field))
    }
}

/// Whether one dotted path is the other, or a parent of it. Array positions do not count.
pub(super) fn overlap(one: &str, other: &str) -> bool {
    let is_name = |part: &&str| part.parse::<usize>().is_err();
    one.split('.').filter(is_name).zip(other.split('.').filter(is_name)).all(|(one, other)| one == other)
}
