//! `flatten: true`: the records of Debezium's `ExtractNewDocumentState` transform, with its defaults.

use bson::{Decimal128, spec::ElementType as Kind};
use opgate_event::{
    Doc, DocBuilder, Event, Value,
    json::{self, Format, scalar},
};

use crate::{envelope, java::Append, shape::Shape};

/// Each document in an array gets a null for the fields that only the others have. That could multiply a record's size,
/// so after this many the nulls are left out, which the schema allows.
const MAX_ADDED_NULLS: usize = 100_000;

pub fn key(out: &mut Vec<u8>, id: Value<'_>, schemas: bool) {
    let key = Doc::from(DocBuilder::new().with("id", id).finish());
    record(out, key.value(), true, schemas, None);
}

/// `schema_name` is given if schemas are on.
pub fn value(out: &mut Vec<u8>, event: &Event, schema_name: Option<&str>) {
    match envelope::after(event) {
        Some(after) => record(out, after, false, schema_name.is_some(), schema_name),
        None => record(out, known_fields(event).value(), event.before.is_none(), schema_name.is_some(), schema_name),
    }
}

/// For an update with no document: what it set, by dotted path, laid over the document before it if that is known.
fn known_fields(event: &Event) -> Doc {
    let part = |name: &str| event.changes.as_ref().and_then(|changes| changes.value().get(name)).unwrap_or(Value::NULL);
    let (before, updated) = (event.before.as_ref().map_or(Value::NULL, Doc::value), part("updated"));
    let mut known = DocBuilder::new();
    for (key, value) in before.fields() {
        if !part("removed").items().any(|path| path.string_bytes() == key) {
            known.push(key, updated.get(key).unwrap_or(value));
        }
    }
    updated.fields().filter(|(key, _)| before.get(key).is_none()).for_each(|(key, value)| known.push(key, value));
    if let Some(id) = event.document_id().filter(|_| before.get("_id").is_none()) {
        known.push("_id", id);
    }
    known.finish().into()
}

fn record(out: &mut Vec<u8>, value: Value<'_>, is_relaxed: bool, schemas: bool, name: Option<&str>) {
    let shape = Shape::of(value, is_relaxed, 0);
    if schemas {
        shape.write_root(out.raw("{\"schema\":"), name);
        out.raw(",\"payload\":");
    }
    Writer { out, schemas, nulls_left: MAX_ADDED_NULLS }.value(value, &shape, 0);
    out.extend(schemas.then_some(b'}'));
}

struct Writer<'o> {
    out: &'o mut Vec<u8>,
    schemas: bool,
    nulls_left: usize,
}

impl Writer<'_> {
    fn value(&mut self, value: Value<'_>, shape: &Shape<'_>, depth: usize) {
        match shape {
            _ if value.is_null() => self.scalar(value),
            Shape::Mixed if !self.schemas => self.value(value, &Shape::of(value, false, depth), depth),
            Shape::Mixed if value.kind() != Kind::String => {
                as_text(self.out, value);
            }
            Shape::Struct(fields) if value.is_document() => self.document(value, fields, depth),
            Shape::Array(items) => {
                self.out.push(b'[');
                for (index, item) in value.items().enumerate() {
                    self.out.extend((index > 0).then_some(b','));
                    self.value(item, items, depth + 1);
                }
                self.out.push(b']');
            }
            _ => self.scalar(value),
        }
    }

    /// In the order of the schema, which is most often the document's own.
    fn document(&mut self, document: Value<'_>, fields: &[(&[u8], Shape<'_>)], depth: usize) {
        self.out.push(b'{');
        let (start, mut own) = (self.out.len(), document.fields().peekable());
        for (key, shape) in fields {
            let value = own.next_if(|(next, _)| next == key).map(|(_, value)| value).or_else(|| document.get(key));
            if value.is_none() {
                let Some(left) = self.nulls_left.checked_sub(1) else { continue };
                self.nulls_left = left;
            }
            self.out.extend((self.out.len() > start).then_some(b','));
            self.out.string(key).push(b':');
            self.value(value.unwrap_or(Value::NULL), shape, depth + 1);
        }
        self.out.push(b'}');
    }

    fn scalar(&mut self, value: Value<'_>) {
        let out = &mut *self.out;
        match value.kind() {
            Kind::Null => out.raw("null"),
            Kind::Boolean => out.raw(if value.bytes() == [0] { "false" } else { "true" }),
            Kind::Int32 | Kind::Int64 => out.integer_or_null(value.as_i64()),
            Kind::DateTime => out.integer_or_null(value.as_date()),
            // Its seconds, which Java reads as a signed number.
            Kind::Timestamp => out.integer((i64::from_le_bytes(value.array()) >> 32) * 1000),
            Kind::Double => match value.as_f64().unwrap_or(0.0) {
                double if double.is_finite() => out.double(double, ""),
                double => out.raw("\"").double(double, "").raw("\""),
            },
            Kind::String | Kind::Symbol | Kind::JavaScriptCode => out.string(value.string_bytes()),
            Kind::Decimal128 => out.string(Decimal128::from_bytes(value.array()).to_string().as_bytes()),
            Kind::ObjectId => {
                scalar::hex(out.raw("\""), value.bytes());
                out.raw("\"")
            }
            Kind::Binary => {
                scalar::base64(out.raw("\""), value.as_binary().unwrap_or_default().1);
                out.raw("\"")
            }
            Kind::RegularExpression => {
                let (pattern, options) = value.regex();
                out.raw("{\"regex\":").string(pattern).raw(",\"options\":").string(options).raw("}")
            }
            Kind::DbPointer => {
                out.raw("{\"$ref\":").string(value.string_bytes());
                scalar::hex(out.raw(",\"$id\":\""), &value.bytes()[value.bytes().len() - 12..]);
                out.raw("\"}")
            }
            _ => as_text(out, value),
        };
    }
}

/// For what Kafka Connect has no type for.
fn as_text<'o>(out: &'o mut Vec<u8>, value: Value<'_>) -> &'o mut Vec<u8> {
    out.string(json::to_string(value, Format::Extended).as_bytes())
}
