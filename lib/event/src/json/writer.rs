//! How each kind of BSON value is written in each style.

use bson::{Decimal128, spec::ElementType as Kind};

use super::scalar::{self, count_lossy};
use crate::{MAX_DEPTH, Value, number::Number};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Format {
    /// Ordinary JSON: ids and dates as strings, every number as a number.
    #[default]
    Plain,
    /// Canonical Extended JSON.
    Extended,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Style {
    Plain,
    /// For what lies inside a value that has no plain form.
    Relaxed,
    Canonical,
}

impl From<Format> for Style {
    fn from(format: Format) -> Self {
        match format {
            Format::Plain => Self::Plain,
            Format::Extended => Self::Canonical,
        }
    }
}

pub struct Writer<'o> {
    pub out: &'o mut Vec<u8>,
    pub style: Style,
}

impl Writer<'_> {
    pub fn value(&mut self, value: Value<'_>, depth: usize) -> &mut Self {
        let plain = self.style == Style::Plain;
        let canonical = self.style == Style::Canonical;
        match value.kind() {
            Kind::String => self.string(value.string_bytes()),
            Kind::EmbeddedDocument | Kind::Array | Kind::JavaScriptCodeWithScope if depth >= MAX_DEPTH => self.lost(),
            Kind::EmbeddedDocument | Kind::Array => self.container(value, &[], depth),
            Kind::Null => self.raw("null"),
            Kind::Boolean => self.raw(if value.bytes() == [0] { "false" } else { "true" }),
            Kind::Int32 if canonical => self.raw(r#"{"$numberInt":""#).integer(value.integer()).raw("\"}"),
            Kind::Int64 if canonical => self.raw(r#"{"$numberLong":""#).integer(value.integer()).raw("\"}"),
            Kind::Int32 | Kind::Int64 => self.integer(value.integer()),
            Kind::Double => self.double(value.double()),
            Kind::ObjectId if plain => self.raw("\"").hex(value.bytes()).raw("\""),
            Kind::ObjectId => self.raw(r#"{"$oid":""#).hex(value.bytes()).raw("\"}"),
            Kind::DateTime => self.date(value.integer()),
            Kind::Decimal128 => self.decimal(value),
            Kind::Binary => self.binary(value),
            Kind::Timestamp => {
                let both = value.integer();
                self.raw(r#"{"$timestamp":{"t":"#).integer((both >> 32) & 0xffff_ffff);
                self.raw(r#","i":"#).integer(both & 0xffff_ffff).raw("}}")
            }
            Kind::RegularExpression => {
                let (pattern, options) = value.regex();
                self.raw(r#"{"$regularExpression":{"pattern":"#).string(pattern);
                self.raw(r#","options":"#).string(options).raw("}}")
            }
            Kind::JavaScriptCode => self.raw(r#"{"$code":"#).string(value.string_bytes()).raw("}"),
            Kind::JavaScriptCodeWithScope => self.scoped_code(value, depth),
            Kind::Symbol => self.raw(r#"{"$symbol":"#).string(value.string_bytes()).raw("}"),
            Kind::DbPointer => {
                self.raw(r#"{"$dbPointer":{"$ref":"#).string(value.string_bytes());
                self.raw(r#","$id":{"$oid":""#).hex(&value.bytes()[value.bytes().len() - 12..]).raw("\"}}}")
            }
            Kind::Undefined => self.raw(r#"{"$undefined":true}"#),
            Kind::MinKey => self.raw(r#"{"$minKey":1}"#),
            Kind::MaxKey => self.raw(r#"{"$maxKey":1}"#),
        }
    }

    pub fn container(&mut self, container: Value<'_>, omit: &[&str], depth: usize) -> &mut Self {
        let keyed = container.is_document();
        self.out.push(if keyed { b'{' } else { b'[' });
        let start = self.out.len();
        let mut fields = container.fields();
        for (key, value) in &mut fields {
            if omit.iter().any(|name| name.as_bytes() == key) {
                continue;
            }
            if self.out.len() > start {
                self.out.push(b',');
            }
            if keyed {
                self.string(key).out.push(b':');
            }
            self.value(value, depth + 1);
        }
        if fields.ended_early() {
            count_lossy();
        }
        self.out.push(if keyed { b'}' } else { b']' });
        self
    }

    fn double(&mut self, double: f64) -> &mut Self {
        match (self.style, double.is_finite()) {
            (Style::Plain | Style::Relaxed, true) => self.finite(double),
            (Style::Plain, false) => self.lost(),
            (_, true) => self.raw(r#"{"$numberDouble":""#).finite(double).raw("\"}"),
            (_, false) => self.raw(r#"{"$numberDouble":""#).raw(Number::Double(double).digits()).raw("\"}"),
        }
    }

    fn decimal(&mut self, value: Value<'_>) -> &mut Self {
        let digits = Decimal128::from_bytes(value.array()).to_string();
        match self.style {
            Style::Plain if Number::of(value).is_some_and(Number::is_finite) => self.raw(&digits),
            Style::Plain => self.lost(),
            _ => self.raw(r#"{"$numberDecimal":""#).raw(&digits).raw("\"}"),
        }
    }

    fn date(&mut self, millis: i64) -> &mut Self {
        match self.style {
            Style::Plain => self.raw("\"").raw(scalar::date(millis)).raw("\""),
            Style::Relaxed if (0..=scalar::LATEST).contains(&millis) => {
                self.raw(r#"{"$date":""#).raw(scalar::date(millis)).raw("\"}")
            }
            _ => self.raw(r#"{"$date":{"$numberLong":""#).integer(millis).raw("\"}}"),
        }
    }

    fn binary(&mut self, value: Value<'_>) -> &mut Self {
        let (subtype, data) = value.binary();
        if self.style != Style::Plain {
            scalar::base64(self.raw(r#"{"$binary":{"base64":""#).out, data);
            return self.raw(r#"","subType":""#).hex(&[subtype]).raw("\"}}");
        }
        match (subtype, data.len()) {
            (3 | 4, 16) => scalar::uuid(self.raw("\"").out, data),
            _ => scalar::base64(self.raw("\"").out, data),
        }
        self.raw("\"")
    }

    fn scoped_code(&mut self, value: Value<'_>, depth: usize) -> &mut Self {
        let Some((code, scope)) = value.code_and_scope() else { return self.lost() };
        self.raw(r#"{"$code":"#).string(code.string_bytes()).raw(r#","$scope":"#);
        let style = if self.style == Style::Plain { Style::Relaxed } else { self.style };
        Writer { out: self.out, style }.value(scope, depth + 1);
        self.raw("}")
    }

    fn lost(&mut self) -> &mut Self {
        count_lossy();
        self.raw("null")
    }

    fn finite(&mut self, double: f64) -> &mut Self {
        serde_json::to_writer(&mut *self.out, &double).expect("writing to memory cannot fail");
        self
    }

    fn integer(&mut self, integer: i64) -> &mut Self {
        self.raw(itoa::Buffer::new().format(integer))
    }

    fn string(&mut self, text: &[u8]) -> &mut Self {
        scalar::string(self.out, text);
        self
    }

    fn hex(&mut self, bytes: &[u8]) -> &mut Self {
        scalar::hex(self.out, bytes);
        self
    }

    fn raw(&mut self, text: impl AsRef<[u8]>) -> &mut Self {
        self.out.extend_from_slice(text.as_ref());
        self
    }
}
