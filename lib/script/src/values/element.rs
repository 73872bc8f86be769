//! BSON values as byte ranges, which can be copied without being understood.

use bson::{RawDocument, RawDocumentBuf};
use opgate_event::Payload;

pub const DOUBLE: u8 = 0x01;
pub const STRING: u8 = 0x02;
pub const DOCUMENT: u8 = 0x03;
pub const ARRAY: u8 = 0x04;
pub const BINARY: u8 = 0x05;
pub const OBJECT_ID: u8 = 0x07;
pub const BOOLEAN: u8 = 0x08;
pub const DATE: u8 = 0x09;
pub const NULL: u8 = 0x0a;
pub const REGEX: u8 = 0x0b;
pub const INT32: u8 = 0x10;
pub const INT64: u8 = 0x12;
pub const DECIMAL: u8 = 0x13;

/// A value whose length is right for its kind.
#[derive(Clone, Copy)]
pub struct Element<'a> {
    pub kind: u8,
    pub bytes: &'a [u8],
}

impl<'a> Element<'a> {
    pub fn document(document: &'a RawDocument) -> Self {
        Self { kind: DOCUMENT, bytes: document.as_bytes() }
    }

    pub fn is_binary(self) -> bool {
        self.kind == BINARY
    }

    /// The names and values in a document or an array, up to the first that is malformed.
    pub fn children(self) -> impl Iterator<Item = (&'a [u8], Element<'a>)> {
        let mut rest = self.bytes.get(4..).unwrap_or_default();
        std::iter::from_fn(move || {
            let (&kind, tail) = rest.split_first()?;
            let (name, tail) = tail.split_at(terminator(tail)?);
            let bytes;
            (bytes, rest) = tail[1..].split_at_checked(length(kind, &tail[1..])?)?;
            Some((name, Element { kind, bytes }))
        })
    }

    /// The bytes of a value of fixed size.
    pub fn fixed<const N: usize>(self) -> [u8; N] {
        self.bytes.try_into().unwrap_or([0; N])
    }

    /// The bytes of a string, without its length and terminator.
    pub fn string(self) -> &'a [u8] {
        self.bytes.get(4..self.bytes.len() - 1).unwrap_or_default()
    }

    /// The digits of an ObjectId.
    pub fn hex(self) -> [u8; 24] {
        let id = self.fixed::<12>();
        std::array::from_fn(|at| b"0123456789abcdef"[usize::from(id[at / 2] >> (4 - at % 2 * 4) & 15)])
    }

    /// How it prints in `plain` JSON, without the quotes of a string.
    pub fn text(self) -> String {
        let size = (self.bytes.len() as u32 + 8).to_le_bytes();
        let holder = RawDocumentBuf::from_bytes([&size[..], &[self.kind, b'v', 0], self.bytes, &[0]].concat());
        let payload = Payload(holder.unwrap_or_default().into());
        opgate_event::text(payload.get())
    }
}

fn terminator(bytes: &[u8]) -> Option<usize> {
    bytes.iter().position(|&byte| byte == 0)
}

fn length(kind: u8, bytes: &[u8]) -> Option<usize> {
    let prefix = || usize::try_from(i32::from_le_bytes(*bytes.first_chunk()?)).ok();
    Some(match kind {
        // With undefined, MaxKey and MinKey.
        NULL | 0x06 | 0x7f | 0xff => 0,
        BOOLEAN => 1,
        INT32 => 4,
        // With the timestamp.
        DOUBLE | DATE | INT64 | 0x11 => 8,
        OBJECT_ID => 12,
        DECIMAL => 16,
        // With code and symbols.
        STRING | 0x0d | 0x0e => prefix()? + 4,
        // With code that has a scope.
        DOCUMENT | ARRAY | 0x0f => prefix()?,
        BINARY => prefix()? + 5,
        // The DBPointer.
        0x0c => prefix()? + 16,
        REGEX => {
            let pattern = terminator(bytes)? + 1;
            pattern + terminator(&bytes[pattern..])? + 1
        }
        _ => return None,
    })
}
