//! The grammar as JSON Schema, for editors and other programs.

use serde_json::{Map, Value, json};

use super::{
    Key, Section, Shape,
    root::{CONFIG, sections},
};

/// The schema describes only shapes. Rules about several keys are left to [`Plan::check`](crate::Plan::check).
pub fn schema() -> Value {
    let mut definitions: Map<_, _> = sections().iter().skip(1).map(|part| (part.name.into(), section(part))).collect();
    let variable = json!({"description": "`${VAR}` or `${VAR:-default}`", "type": "string", "pattern": r"\$\{.+\}"});
    definitions.insert("variable".into(), variable);
    let mut schema = json!({"$schema": "https://json-schema.org/draft/2020-12/schema", "title": "Opgate config"});
    for (keyword, value) in section(&CONFIG).as_object().into_iter().flatten() {
        schema[keyword] = value.clone();
    }
    schema["$defs"] = definitions.into();
    schema
}

fn section(section: &Section) -> Value {
    let properties: Map<_, _> = section.keys.iter().map(|key| (key.name.into(), property(key))).collect();
    let required: Vec<_> = section.keys.iter().filter(|key| key.required).map(|key| key.name).collect();
    json!({
        "description": section.about,
        "type": if required.is_empty() { json!(["object", "null"]) } else { json!("object") },
        "properties": properties,
        "required": required,
        "additionalProperties": false,
    })
}

fn property(key: &Key) -> Value {
    let mut property = shape(key.shape);
    property["description"] = key.about.into();
    if let Some(items) = key.default_items() {
        property["default"] = items.collect();
    } else if let Some(default) = key.default {
        property["default"] = default.parse().unwrap_or_else(|_| default.into());
    }
    property
}

fn shape(of: Shape) -> Value {
    let or_variable = |literal: Value| json!({"anyOf": [literal, {"$ref": "#/$defs/variable"}]});
    match of {
        Shape::Text => json!({"type": ["string", "number", "boolean"]}),
        Shape::Flag => or_variable(json!({"type": "boolean"})),
        Shape::Count(most) => or_variable(json!({"type": "integer", "minimum": 1, "maximum": most})),
        Shape::Duration | Shape::Size => or_variable(json!({"type": "string", "pattern": "^[0-9].*[A-Za-z]$"})),
        Shape::Choice(choices) => or_variable(json!({"enum": choices})),
        Shape::Document => json!({"type": "object"}),
        Shape::Query => json!({"type": ["object", "array", "string"]}),
        Shape::Any => json!({}),
        Shape::Section(section) => json!({"$ref": format!("#/$defs/{}", section.name)}),
        Shape::List(item) => json!({"type": "array", "items": shape(*item)}),
        Shape::OneOrList(item) => json!({"anyOf": [shape(*item), shape(Shape::List(item))]}),
        Shape::Named(value) => json!({"type": "object", "additionalProperties": shape(*value)}),
        Shape::OneKey(section) => {
            let kinds: Vec<_> = section.keys.iter().filter_map(|key| key.shape.section().map(|_| key.name)).collect();
            let one: Vec<_> = kinds.iter().map(|kind| json!({"required": [kind]})).collect();
            json!({"anyOf": [{"enum": kinds}, {"$ref": format!("#/$defs/{}", section.name), "oneOf": one}]})
        }
    }
}
