//! Raw BSON that is shared, not copied, as it moves between stages.

use std::{
    fmt,
    hash::{Hash, Hasher},
    ops::Deref,
};

use bson::{RawBsonRef, RawDocument, RawDocumentBuf};
use bytes::Bytes;

use crate::Value;

/// A raw BSON document. Cloning it copies nothing.
#[derive(Clone, Eq)]
pub struct Doc(Bytes);

impl Doc {
    /// Checks the length and the terminator only; elements are parsed when they are read.
    pub fn new(bytes: Bytes) -> Result<Self, bson::error::Error> {
        RawDocument::from_bytes(&bytes)?;
        Ok(Self(bytes))
    }

    /// Shares the memory of `inner`, which must lie inside this document.
    pub fn slice(&self, inner: &RawDocument) -> Self {
        Self(self.0.slice_ref(inner.as_bytes()))
    }

    /// Unlike [`RawDocument`]'s methods, this does not read the document's memory, which may not be in the CPU cache.
    #[inline]
    pub fn as_bytes(&self) -> &[u8] {
        &self.0
    }

    #[inline]
    pub fn value(&self) -> Value<'_> {
        Value::of_document(&self.0)
    }

    pub fn into_bytes(self) -> Bytes {
        self.0
    }
}

impl Deref for Doc {
    type Target = RawDocument;

    fn deref(&self) -> &RawDocument {
        RawDocument::from_bytes(&self.0).expect("checked when the document was made")
    }
}

/// A document and its clone are compared without being read.
impl PartialEq for Doc {
    fn eq(&self, other: &Self) -> bool {
        std::ptr::eq(self.as_bytes(), other.as_bytes()) || self.0 == other.0
    }
}

impl Hash for Doc {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.0.hash(state);
    }
}

impl From<RawDocumentBuf> for Doc {
    fn from(document: RawDocumentBuf) -> Self {
        Self(document.into_bytes().into())
    }
}

impl fmt::Debug for Doc {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_map().entries(self.iter().flatten()).finish()
    }
}

/// What a transform made: any BSON value, held as the only element of a document.
#[derive(Clone, Debug, PartialEq)]
pub struct Payload(pub Doc);

impl Payload {
    pub fn new(value: RawBsonRef<'_>) -> Self {
        let mut holder = RawDocumentBuf::new();
        holder.append(bson::raw::cstr!("v"), value);
        Self(holder.into())
    }

    /// The value, even if it is a string that is not UTF-8.
    pub fn get(&self) -> Value<'_> {
        self.0.value().items().next().unwrap_or(Value::NULL)
    }

    pub fn value(&self) -> RawBsonRef<'_> {
        self.0.iter().flatten().next().map_or(RawBsonRef::Null, |(_, value)| value)
    }
}
