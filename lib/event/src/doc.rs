//! Raw BSON that is shared, not copied, as it moves between stages.

use std::{fmt, ops::Deref};

use bson::{RawBsonRef, RawDocument, RawDocumentBuf};
use bytes::Bytes;

use crate::Value;

/// A raw BSON document. Cloning it copies nothing.
#[derive(Clone, PartialEq, Eq, Hash)]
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

    pub fn value(&self) -> Value<'_> {
        Value::from(&**self)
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
