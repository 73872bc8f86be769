//! BSON as the Java driver's JSON, inside a JSON string. Both levels of escaping are written in one pass.

use std::sync::LazyLock;

use bson::{Decimal128, spec::ElementType as Kind};
use opgate_event::{
    MAX_DEPTH, Value,
    json::{count_lossy, scalar},
};
use regex::Regex;

use crate::java::{Append, short_escape};

#[derive(Clone, Copy, PartialEq)]
pub enum Dialect {
    /// Relaxed Extended JSON, with no space after a comma.
    Key,
    /// The legacy strict form, with no space after a comma.
    Document,
    /// Relaxed Extended JSON, with a space after a comma.
    Update,
}

/// For each UTF-16 unit, whether the driver writes it with no escape. Java 21 knows Unicode 15.0.
static IS_PRINTED: LazyLock<Vec<bool>> = LazyLock::new(|| {
    let class = r"[[\p{Lu}\p{Ll}\p{Lt}\p{Lo}\p{N}\p{Zs}\p{P}\p{S}]&&\p{Age=15.0}]+";
    let all: String = ('\0'..='\u{ffff}').collect();
    let mut table = vec![false; 1 << 16];
    for run in Regex::new(class).expect("a valid pattern").find_iter(&all) {
        run.as_str().chars().for_each(|character| table[character as usize] = true);
    }
    table
});

/// Appends a JSON string that holds the value's JSON, or null if there is no value.
pub fn write(out: &mut Vec<u8>, value: Option<Value<'_>>, dialect: Dialect) {
    let Some(value) = value else { return out.extend_from_slice(b"null") };
    out.reserve(value.bytes().len() * 3 / 2);
    out.push(b'"');
    Writer { out, dialect }.value(value, 0).raw("\"");
}

struct Writer<'o> {
    out: &'o mut Vec<u8>,
    dialect: Dialect,
}

impl Writer<'_> {
    fn value(&mut self, value: Value<'_>, depth: usize) -> &mut Self {
        let is_legacy = self.dialect == Dialect::Document;
        let integer = || value.as_i64().unwrap_or(0);
        match value.kind() {
            Kind::String => self.string(value.string_bytes()),
            Kind::EmbeddedDocument | Kind::Array | Kind::JavaScriptCodeWithScope if depth >= MAX_DEPTH => self.lost(),
            Kind::EmbeddedDocument | Kind::Array => self.container(value, depth),
            Kind::Null => self.raw("null"),
            Kind::Boolean => self.raw(if value.bytes() == [0] { "false" } else { "true" }),
            Kind::Int64 if is_legacy => self.long(integer()),
            Kind::Int32 | Kind::Int64 => self.integer(integer()),
            Kind::Double => match value.as_f64().unwrap_or(0.0) {
                double if is_legacy || double.is_finite() => self.double(double),
                double => self.open("$numberDouble").quote().double(double).quote().raw("}"),
            },
            Kind::ObjectId => self.object_id(value.bytes()),
            Kind::DateTime => self.open("$date").date(value.as_date().unwrap_or(0)).raw("}"),
            Kind::Decimal128 => {
                let digits = Decimal128::from_bytes(value.array()).to_string();
                self.open("$numberDecimal").string(digits.as_bytes()).raw("}")
            }
            Kind::Binary => self.binary(value),
            Kind::Timestamp => {
                let both = i64::from_le_bytes(value.array());
                self.open("$timestamp").open("t").integer((both >> 32) & 0xffff_ffff);
                self.next("i").integer(both & 0xffff_ffff).raw("}}")
            }
            Kind::RegularExpression => match value.regex() {
                (pattern, options) if is_legacy => self.open("$regex").string(pattern).next("$options").string(options),
                (pattern, options) => {
                    self.open("$regularExpression").open("pattern").string(pattern);
                    self.next("options").string(options).raw("}")
                }
            }
            .raw("}"),
            Kind::JavaScriptCode => self.open("$code").string(value.string_bytes()).raw("}"),
            Kind::JavaScriptCodeWithScope => {
                let Some((code, scope)) = value.code_and_scope() else { return self.lost() };
                self.open("$code").string(code.string_bytes()).next("$scope").value(scope, depth + 1).raw("}")
            }
            Kind::Symbol => self.open("$symbol").string(value.string_bytes()).raw("}"),
            Kind::DbPointer => {
                self.open("$ref").string(value.string_bytes());
                self.next("$id").object_id(&value.bytes()[value.bytes().len() - 12..]).raw("}")
            }
            Kind::Undefined => self.open("$undefined").raw("true}"),
            Kind::MinKey => self.open("$minKey").raw("1}"),
            Kind::MaxKey => self.open("$maxKey").raw("1}"),
        }
    }

    fn container(&mut self, container: Value<'_>, depth: usize) -> &mut Self {
        let is_keyed = container.is_document();
        self.out.push(if is_keyed { b'{' } else { b'[' });
        for (index, (key, value)) in container.fields().enumerate() {
            if index > 0 {
                self.comma();
            }
            if is_keyed {
                self.string(key).raw(": ");
            }
            self.value(value, depth + 1);
        }
        self.out.push(if is_keyed { b'}' } else { b']' });
        self
    }

    #[inline]
    fn string(&mut self, text: &[u8]) -> &mut Self {
        if scalar::is_bare(text) && !text.contains(&0x7f) {
            return self.quote().raw(text).quote();
        }
        self.quote().escaped(&scalar::valid_utf8(text)).quote()
    }

    fn escaped(&mut self, text: &str) -> &mut Self {
        let (is_printed, mut start) = (&**IS_PRINTED, 0);
        for (at, character) in text.char_indices() {
            if is_printed.get(character as usize) == Some(&true) && !matches!(character, '"' | '\\') {
                continue;
            }
            self.raw(&text[start..at]);
            start = at + character.len_utf8();
            if let Some(letter) = short_escape(character) {
                self.raw(if letter.is_ascii_alphabetic() { r"\\" } else { r"\\\" }).raw([letter]);
                continue;
            }
            for unit in character.encode_utf16(&mut [0; 2]) {
                scalar::hex(self.raw(r"\\u").out, &unit.to_be_bytes());
            }
        }
        self.raw(&text[start..])
    }

    fn date(&mut self, millis: i64) -> &mut Self {
        if self.dialect == Dialect::Document {
            return self.integer(millis);
        }
        if !(0..=scalar::LATEST).contains(&millis) {
            return self.long(millis);
        }
        // The fraction has no trailing zeros.
        let length = match millis % 1000 {
            0 => 19,
            fraction if fraction % 100 == 0 => 21,
            fraction if fraction % 10 == 0 => 22,
            _ => 23,
        };
        self.quote().raw(&scalar::date(millis)[..length]).raw("Z").quote()
    }

    fn binary(&mut self, value: Value<'_>) -> &mut Self {
        let (subtype, data) = value.as_binary().unwrap_or_default();
        let subtype = [subtype >> 4, subtype & 15].map(|digit| b"0123456789ABCDEF"[usize::from(digit)]);
        self.open("$binary");
        if self.dialect == Dialect::Document {
            return self.base64(data).next("$type").string(&subtype).raw("}");
        }
        self.open("base64").base64(data).next("subType").string(&subtype).raw("}}")
    }

    fn base64(&mut self, data: &[u8]) -> &mut Self {
        scalar::base64(self.quote().out, data);
        self.quote()
    }

    fn object_id(&mut self, bytes: &[u8]) -> &mut Self {
        scalar::hex(self.open("$oid").quote().out, bytes);
        self.quote().raw("}")
    }

    fn long(&mut self, long: i64) -> &mut Self {
        self.open("$numberLong").quote().integer(long).quote().raw("}")
    }

    /// Begins an object with its first key.
    fn open(&mut self, key: &str) -> &mut Self {
        self.raw("{").quote().raw(key).quote().raw(": ")
    }

    fn next(&mut self, key: &str) -> &mut Self {
        self.comma().quote().raw(key).quote().raw(": ")
    }

    fn comma(&mut self) -> &mut Self {
        if self.dialect == Dialect::Update { self.raw(", ") } else { self.raw(",") }
    }

    fn quote(&mut self) -> &mut Self {
        self.raw("\\\"")
    }

    fn lost(&mut self) -> &mut Self {
        count_lossy();
        self.raw("null")
    }

    fn double(&mut self, double: f64) -> &mut Self {
        self.out.double(double, "+");
        self
    }

    fn integer(&mut self, integer: i64) -> &mut Self {
        self.out.integer(integer);
        self
    }

    #[inline]
    fn raw(&mut self, text: impl AsRef<[u8]>) -> &mut Self {
        self.out.raw(text);
        self
    }
}
