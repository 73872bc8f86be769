//! The Kafka Connect schema of a flattened value, inferred from the value itself.

use bson::spec::ElementType as Kind;
use opgate_event::{MAX_DEPTH, Value};

use crate::java::Append;

/// Beyond this, the documents of an array are too different to share a schema.
const MAX_MERGED_FIELDS: usize = 1024;

#[derive(PartialEq)]
pub enum Shape<'a> {
    Null,
    Boolean,
    Int32,
    Int64,
    Double,
    String,
    Bytes,
    Timestamp,
    Regex,
    Struct(Vec<(&'a [u8], Shape<'a>)>),
    Array(Box<Shape<'a>>),
    /// The items of an array whose types differ, at which Debezium stops.
    Mixed,
}

impl<'a> Shape<'a> {
    /// `is_relaxed` is for what Debezium reads back from relaxed JSON, in which a small Int64 has become an Int32.
    pub fn of(value: Value<'a>, is_relaxed: bool, depth: usize) -> Self {
        let inner = |value| Self::of(value, is_relaxed, depth + 1);
        match value.kind() {
            Kind::EmbeddedDocument | Kind::Array if depth >= MAX_DEPTH => Self::String,
            Kind::EmbeddedDocument => {
                let defined = value.fields().filter(|(_, value)| value.kind() != Kind::Undefined);
                Self::Struct(defined.map(|(key, value)| (key, inner(value))).collect())
            }
            Kind::DbPointer => Self::Struct(vec![(b"$ref", Self::String), (b"$id", Self::String)]),
            Kind::Array => Self::Array(Box::new(value.items().map(inner).fold(Self::Null, Self::merged))),
            Kind::Null => Self::Null,
            Kind::Boolean => Self::Boolean,
            Kind::Int64 if is_relaxed && value.as_i64().is_some_and(|long| i32::try_from(long).is_ok()) => Self::Int32,
            Kind::Int32 => Self::Int32,
            Kind::Int64 => Self::Int64,
            Kind::Double => Self::Double,
            Kind::Binary => Self::Bytes,
            Kind::DateTime | Kind::Timestamp => Self::Timestamp,
            Kind::RegularExpression => Self::Regex,
            _ => Self::String,
        }
    }

    fn merged(self, other: Self) -> Self {
        match (self, other) {
            (one, other) if one == other => one,
            (Self::Null, known) | (known, Self::Null) => known,
            (Self::Int32 | Self::Int64, Self::Int32 | Self::Int64) => Self::Int64,
            (Self::Int32 | Self::Int64 | Self::Double, Self::Int32 | Self::Int64 | Self::Double) => Self::Double,
            (Self::Array(one), Self::Array(other)) => Self::Array(Box::new(one.merged(*other))),
            (Self::Struct(mut fields), Self::Struct(others)) => {
                for (key, shape) in others {
                    if fields.len() > MAX_MERGED_FIELDS {
                        return Self::Mixed;
                    }
                    match fields.iter_mut().find(|(known, _)| *known == key) {
                        Some((_, known)) => *known = std::mem::replace(known, Self::Null).merged(shape),
                        None => fields.push((key, shape)),
                    }
                }
                Self::Struct(fields)
            }
            _ => Self::Mixed,
        }
    }

    /// Appends the schema of a whole key or value.
    pub fn write_root(&self, out: &mut Vec<u8>, name: Option<&str>) {
        let Self::Struct(fields) = self else {
            self.write_open(out, &mut name.unwrap_or_default().into());
            return out.push(b'}');
        };
        // Java prints a missing name as `null` in the names that it derives.
        write_fields(out, fields, &mut name.unwrap_or("null").into());
        out.raw(",\"optional\":false");
        if let Some(name) = name {
            out.raw(",\"name\":").string(name.as_bytes());
        }
        out.push(b'}');
    }

    /// Appends the schema without its closing brace. `path` names a struct.
    fn write_open(&self, out: &mut Vec<u8>, path: &mut Vec<u8>) {
        let scalar = |out: &mut Vec<u8>, kind: &str| {
            out.raw("{\"type\":\"").raw(kind).raw("\",\"optional\":true");
        };
        match self {
            Self::Null | Self::String | Self::Mixed => scalar(out, "string"),
            Self::Boolean => scalar(out, "boolean"),
            Self::Int32 => scalar(out, "int32"),
            Self::Int64 => scalar(out, "int64"),
            Self::Double => scalar(out, "double"),
            Self::Bytes => scalar(out, "bytes"),
            Self::Timestamp => {
                scalar(out, "int64");
                out.raw(r#","name":"org.apache.kafka.connect.data.Timestamp","version":1"#);
            }
            Self::Regex => {
                write_fields(out, &[(b"regex", Self::String), (b"options", Self::String)], path);
                out.raw(r#","optional":true,"name":"io.debezium.mongodb.regex""#);
            }
            Self::Array(items) => {
                items.write_open(out.raw(r#"{"type":"array","items":"#), path);
                out.raw("},\"optional\":true");
            }
            Self::Struct(fields) => {
                write_fields(out, fields, path);
                out.raw(",\"optional\":true");
                if !fields.is_empty() {
                    out.raw(",\"name\":").string(path);
                }
            }
        }
    }
}

fn write_fields(out: &mut Vec<u8>, fields: &[(&[u8], Shape<'_>)], path: &mut Vec<u8>) {
    out.raw(r#"{"type":"struct","fields":["#);
    let length = path.len();
    for (index, (key, shape)) in fields.iter().enumerate() {
        out.extend((index > 0).then_some(b','));
        shape.write_open(out, path.raw(".").raw(key));
        out.raw(",\"field\":").string(key).raw("}");
        path.truncate(length);
    }
    out.push(b']');
}
