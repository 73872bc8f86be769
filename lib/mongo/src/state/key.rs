//! The key of a record: one document of one collection.

use bson::{RawBsonRef, RawDocument, raw::RawBinaryRef, rawdoc, spec::BinarySubtype};
use opgate_event::Event;

use crate::collection::whole_number;

/// `db`, `collection` and the BSON `{_id: …}`, joined by NUL, which no name can hold. It is stored as binary, so that
/// MongoDB neither interprets an id nor treats two different ones as equal.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Key(pub(super) Vec<u8>);

impl Key {
    /// `id` is `{_id: …}`.
    pub fn new(db: &str, collection: &str, id: &RawDocument) -> Self {
        Self([db.as_bytes(), collection.as_bytes(), id.as_bytes()].join(&0))
    }

    /// The same for all events of a document, whatever its shard key. None for a collection event.
    pub fn of(event: &Event) -> Option<Self> {
        event.id_key().map(|id| Self::new(&event.namespace.db, &event.namespace.collection, &id))
    }

    /// As [`Self::of`], but the same for the ids `5`, `5.0` and `Long(5)`, since a replace can turn one into another.
    pub fn by_value(event: &Event) -> Option<Self> {
        let Some(number) = whole_number(event.document_id()?) else { return Self::of(event) };
        Some(Self::new(&event.namespace.db, &event.namespace.collection, &rawdoc! {"_id": number}))
    }

    /// The key of a stored record.
    pub fn of_record(record: &RawDocument) -> Option<Self> {
        Some(Self(record.get_binary("_id").ok()?.bytes.to_vec()))
    }

    /// The database, the collection and `{_id: …}`. None only for a key that Opgate did not make.
    pub fn parts(&self) -> Option<(&str, &str, &RawDocument)> {
        let mut parts = self.0.splitn(3, |byte| *byte == 0);
        let (db, collection) = (str::from_utf8(parts.next()?).ok()?, str::from_utf8(parts.next()?).ok()?);
        Some((db, collection, RawDocument::from_bytes(parts.next()?).ok()?))
    }

    pub fn into_bytes(self) -> Vec<u8> {
        self.0
    }

    pub(super) fn bson(&self) -> RawBsonRef<'_> {
        RawBsonRef::Binary(RawBinaryRef { subtype: BinarySubtype::Generic, bytes: &self.0 })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_key_gives_back_what_it_was_made_of() {
        let id = rawdoc! {"_id": {"a": 0, "b": "\0"}};
        assert_eq!(Key::new("shop", "fs.files", &id).parts(), Some(("shop", "fs.files", &*id)));
    }
}
