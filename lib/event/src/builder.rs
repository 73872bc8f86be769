//! Writing raw BSON from values that are copied byte for byte.

use bson::{RawBson, RawDocumentBuf, spec::ElementType as Kind};

use crate::Value;

/// Builds one document. A key ends at its first NUL, which BSON cannot hold.
pub struct DocBuilder {
    bytes: Vec<u8>,
}

impl DocBuilder {
    pub fn new() -> Self {
        Self::with_capacity(32)
    }

    pub fn with_capacity(capacity: usize) -> Self {
        let mut bytes = Vec::with_capacity(capacity);
        bytes.extend([0; 4]);
        Self { bytes }
    }

    pub fn push(&mut self, key: impl AsRef<[u8]>, value: Value<'_>) {
        self.key(value.kind(), key.as_ref());
        self.bytes.extend_from_slice(value.bytes());
    }

    #[must_use]
    pub fn with(mut self, key: impl AsRef<[u8]>, value: Value<'_>) -> Self {
        self.push(key, value);
        self
    }

    /// Adds a document whose fields `fill` pushes.
    pub fn document(&mut self, key: impl AsRef<[u8]>, fill: impl FnOnce(&mut Self)) {
        self.nest(Kind::EmbeddedDocument, key.as_ref(), fill);
    }

    pub fn array<'a>(&mut self, key: impl AsRef<[u8]>, items: impl IntoIterator<Item = Value<'a>>) {
        self.nest(Kind::Array, key.as_ref(), |array| {
            for (index, item) in items.into_iter().enumerate() {
                array.push(itoa::Buffer::new().format(index), item);
            }
        });
    }

    pub fn finish(mut self) -> RawDocumentBuf {
        self.close(0);
        RawDocumentBuf::from_bytes(self.bytes).expect("the length and the terminator were just written")
    }

    pub(crate) fn nest(&mut self, kind: Kind, key: &[u8], fill: impl FnOnce(&mut Self)) {
        self.key(kind, key);
        let start = self.bytes.len();
        self.bytes.extend([0; 4]);
        fill(self);
        self.close(start);
    }

    fn key(&mut self, kind: Kind, key: &[u8]) {
        self.bytes.push(kind as u8);
        self.bytes.extend(key.iter().take_while(|&&byte| byte != 0));
        self.bytes.push(0);
    }

    fn close(&mut self, start: usize) {
        self.bytes.push(0);
        let length = (self.bytes.len() - start) as u32;
        self.bytes[start..start + 4].copy_from_slice(&length.to_le_bytes());
    }
}

impl Default for DocBuilder {
    fn default() -> Self {
        Self::new()
    }
}

impl Value<'_> {
    /// A copy in the `bson` crate's type, with invalid UTF-8 in a string replaced.
    pub fn to_raw_bson(self) -> RawBson {
        let holder = DocBuilder::new().with("v", self).finish();
        let element = holder.iter_elements().flatten().next();
        element.and_then(|element| element.value_utf8_lossy().ok()).unwrap_or(RawBson::Null)
    }
}
