//! Reading raw BSON without copying it.
//!
//! MongoDB can store keys and strings that are not UTF-8. The `bson` crate's readers fail on those, and these do not.

use std::borrow::Cow;

use bson::{RawDocument, spec::ElementType as Kind};

/// The deepest nesting that is followed. MongoDB stores at most 200 levels.
pub const MAX_DEPTH: usize = 256;

/// The value at a dotted path. A number in the path indexes an array.
pub fn get<'a>(document: &'a RawDocument, path: &str) -> Option<Value<'a>> {
    Value::from(document).at(path)
}

/// One BSON value. Its length has been checked against its type, so no accessor can fail on it.
///
/// `==` compares type and bytes; [`crate::compare`] compares as MongoDB does.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Value<'a> {
    kind: Kind,
    bytes: &'a [u8],
}

impl<'a> Value<'a> {
    pub const NULL: Value<'static> = Value { kind: Kind::Null, bytes: &[] };

    /// The value of this kind at the start of `bytes`, if a whole one is there.
    pub fn read(kind: Kind, bytes: &'a [u8]) -> Option<Self> {
        let declared = |least: usize| {
            let length = usize::try_from(i32::from_le_bytes(*bytes.first_chunk()?)).ok()?;
            (length >= least).then_some(length)
        };
        let length = match kind {
            Kind::Null | Kind::Undefined | Kind::MinKey | Kind::MaxKey => 0,
            Kind::Boolean => 1,
            Kind::Int32 => 4,
            Kind::Int64 | Kind::Double | Kind::DateTime | Kind::Timestamp => 8,
            Kind::ObjectId => 12,
            Kind::Decimal128 => 16,
            Kind::String | Kind::Symbol | Kind::JavaScriptCode => declared(1)? + 4,
            Kind::DbPointer => declared(1)? + 16,
            Kind::EmbeddedDocument | Kind::Array => declared(5)?,
            Kind::JavaScriptCodeWithScope => declared(14)?,
            Kind::Binary => declared(0)? + 5,
            Kind::RegularExpression => bytes.len() - split_nul(split_nul(bytes)?.1)?.1.len(),
        };
        Some(Self { kind, bytes: bytes.get(..length)? })
    }

    /// `bytes` must be a whole document.
    #[inline]
    pub(crate) fn of_document(bytes: &'a [u8]) -> Self {
        Self { kind: Kind::EmbeddedDocument, bytes }
    }

    pub fn kind(self) -> Kind {
        self.kind
    }

    /// As stored, with any length prefix.
    pub fn bytes(self) -> &'a [u8] {
        self.bytes
    }

    /// The keys and values of a document or an array; nothing for any other kind.
    #[inline]
    pub fn fields(self) -> Fields<'a> {
        Fields(if self.is_document() || self.is_array() { &self.bytes[4..self.bytes.len() - 1] } else { &[] })
    }

    /// The values of an array or a document.
    pub fn items(self) -> impl Iterator<Item = Value<'a>> + Clone {
        self.fields().map(|(_, value)| value)
    }

    /// The field with exactly this name, dots and all.
    pub fn get(self, key: impl AsRef<[u8]>) -> Option<Self> {
        self.fields().find(|(name, _)| *name == key.as_ref()).map(|(_, value)| value)
    }

    /// The value at a dotted path. A number in the path indexes an array.
    pub fn at(self, path: &str) -> Option<Self> {
        path.split('.').try_fold(self, Self::get)
    }

    /// Whether the path names a field of an array's items. A query finds such a field, and [`Self::at`] does not.
    pub fn is_in_items(self, path: &str) -> bool {
        path.match_indices('.').any(|(dot, _)| {
            let array = self.at(&path[..dot]).filter(|value| value.is_array());
            array.is_some_and(|array| {
                array.items().any(|item| item.is_document() && item.at(&path[dot + 1..]).is_some())
            })
        })
    }

    /// `{_id: …}` with the ObjectId that this string spells, or with this ObjectId's hex string.
    pub fn other_id_form(self) -> Option<crate::Doc> {
        let other = match self.kind {
            Kind::ObjectId => bson::RawBson::String(hex::encode(self.bytes)),
            _ => bson::RawBson::ObjectId(self.as_str()?.parse().ok()?),
        };
        Some(bson::rawdoc! {"_id": other}.into())
    }

    pub fn is_null(self) -> bool {
        self.kind == Kind::Null
    }

    pub fn is_document(self) -> bool {
        self.kind == Kind::EmbeddedDocument
    }

    pub fn is_array(self) -> bool {
        self.kind == Kind::Array
    }

    pub fn is_number(self) -> bool {
        matches!(self.kind, Kind::Int32 | Kind::Int64 | Kind::Double | Kind::Decimal128)
    }

    pub fn as_document(self) -> Option<&'a RawDocument> {
        self.is_document().then(|| RawDocument::from_bytes(self.bytes).ok())?
    }

    /// A string, with invalid UTF-8 replaced.
    pub fn as_str(self) -> Option<Cow<'a, str>> {
        (self.kind == Kind::String).then(|| String::from_utf8_lossy(self.string_bytes()))
    }

    /// The bytes of a string, with no check that they are UTF-8.
    pub fn as_raw_str(self) -> Option<&'a [u8]> {
        (self.kind == Kind::String).then(|| self.string_bytes())
    }

    pub fn as_bool(self) -> Option<bool> {
        (self.kind == Kind::Boolean).then(|| self.bytes[0] != 0)
    }

    /// An Int32 or an Int64.
    pub fn as_i64(self) -> Option<i64> {
        matches!(self.kind, Kind::Int32 | Kind::Int64).then(|| self.integer())
    }

    /// A Double only.
    pub fn as_f64(self) -> Option<f64> {
        (self.kind == Kind::Double).then(|| self.double())
    }

    /// A date, in epoch milliseconds.
    pub fn as_date(self) -> Option<i64> {
        (self.kind == Kind::DateTime).then(|| self.integer())
    }

    /// The subtype and the data.
    pub fn as_binary(self) -> Option<(u8, &'a [u8])> {
        (self.kind == Kind::Binary).then(|| self.binary())
    }

    /// The bytes of a value of fixed size.
    pub fn array<const N: usize>(self) -> [u8; N] {
        self.bytes.first_chunk().copied().unwrap_or([0; N])
    }

    pub(crate) fn integer(self) -> i64 {
        match self.kind {
            Kind::Int32 => i32::from_le_bytes(self.array()).into(),
            _ => i64::from_le_bytes(self.array()),
        }
    }

    pub(crate) fn double(self) -> f64 {
        f64::from_le_bytes(self.array())
    }

    /// The text of a string, a symbol or code, or a DBPointer's namespace.
    pub fn string_bytes(self) -> &'a [u8] {
        let end = self.bytes.len().saturating_sub(if self.kind == Kind::DbPointer { 13 } else { 1 });
        self.bytes.get(4..end).unwrap_or_default()
    }

    pub(crate) fn binary(self) -> (u8, &'a [u8]) {
        let (subtype, data) = (self.bytes[4], &self.bytes[5..]);
        // The old subtype 2 repeats its length.
        (subtype, if subtype == 2 { data.get(4..).unwrap_or(data) } else { data })
    }

    /// The pattern and the options. The value must be a regular expression.
    pub fn regex(self) -> (&'a [u8], &'a [u8]) {
        split_nul(&self.bytes[..self.bytes.len() - 1]).unwrap_or_default()
    }

    /// The value must be code with a scope.
    pub fn code_and_scope(self) -> Option<(Self, Self)> {
        let code = Self::read(Kind::String, &self.bytes[4..])?;
        Some((code, Self::read(Kind::EmbeddedDocument, &self.bytes[4 + code.bytes.len()..])?))
    }
}

impl<'a> From<&'a RawDocument> for Value<'a> {
    fn from(document: &'a RawDocument) -> Self {
        Self { kind: Kind::EmbeddedDocument, bytes: document.as_bytes() }
    }
}

/// The fields of a document, in order. It ends early at bytes that are not BSON.
#[derive(Clone)]
pub struct Fields<'a>(&'a [u8]);

impl Fields<'_> {
    /// After the last field: whether malformed bytes ended the iteration.
    pub(crate) fn ended_early(&self) -> bool {
        !self.0.is_empty()
    }
}

impl<'a> Iterator for Fields<'a> {
    type Item = (&'a [u8], Value<'a>);

    #[inline]
    fn next(&mut self) -> Option<Self::Item> {
        let (&tag, rest) = self.0.split_first()?;
        let (key, rest) = split_nul(rest)?;
        let value = Value::read(Kind::from(tag)?, rest)?;
        self.0 = &rest[value.bytes.len()..];
        Some((key, value))
    }
}

#[inline]
fn split_nul(bytes: &[u8]) -> Option<(&[u8], &[u8])> {
    let end = bytes.iter().position(|&byte| byte == 0)?;
    Some((&bytes[..end], &bytes[end + 1..]))
}
