//! The type of a top-level field, as JSON Schema has them.

use serde_json::{Value as Json, json};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum FieldType {
    Boolean,
    Integer,
    Number,
    DateTime,
    String,
    Object,
    Array,
}

impl FieldType {
    /// Maps a type name from `$type`. A type that JSON lacks becomes a string.
    pub fn of_bson(name: &str) -> Self {
        match name {
            "bool" => Self::Boolean,
            "int" | "long" => Self::Integer,
            "double" | "decimal" => Self::Number,
            "date" => Self::DateTime,
            "object" => Self::Object,
            "array" => Self::Array,
            _ => Self::String,
        }
    }

    /// None if the schema allows several types, or any.
    pub fn of_schema(schema: &Json) -> Option<Self> {
        let listed = schema["type"].as_array().map_or(std::slice::from_ref(&schema["type"]), Vec::as_slice);
        let names: Vec<_> = listed.iter().filter_map(Json::as_str).filter(|name| *name != "null").collect();
        Some(match names[..] {
            ["boolean"] => Self::Boolean,
            ["integer"] => Self::Integer,
            ["number"] if schema["airbyte_type"] == "integer" => Self::Integer,
            ["number"] => Self::Number,
            ["string"] if schema["format"] == "date-time" => Self::DateTime,
            ["string"] => Self::String,
            ["object"] => Self::Object,
            ["array"] => Self::Array,
            _ => return None,
        })
    }

    /// The type of a field that holds values of both types.
    pub fn merge(self, other: Self) -> Self {
        match (self, other) {
            _ if self == other => self,
            (Self::Integer, Self::Number) | (Self::Number, Self::Integer) => Self::Number,
            _ => Self::String,
        }
    }

    pub fn name(self) -> &'static str {
        match self {
            Self::Boolean => "boolean",
            Self::Integer => "integer",
            Self::Number => "number",
            Self::DateTime => "date-time",
            Self::String => "string",
            Self::Object => "object",
            Self::Array => "array",
        }
    }

    /// Any field may be null, since MongoDB promises nothing about the next document.
    pub fn schema(self) -> Json {
        match self {
            Self::DateTime => json!({"type": ["string", "null"], "format": "date-time"}),
            _ => json!({"type": [self.name(), "null"]}),
        }
    }
}
