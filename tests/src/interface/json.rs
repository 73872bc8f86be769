//! The keys and types of JSON: of what a schema accepts, and of a value that Opgate sent.

use serde_json::Value;

/// Keys are named by their path from the root, so the names of a schema's definitions do not matter.
pub fn schema(name: &str, root: &Value) -> Vec<String> {
    let (mut lines, mut pending) = (Vec::new(), vec![(format!("{name} "), root)]);
    while let Some((path, node)) = pending.pop() {
        let mut facts = Vec::new();
        match node["$ref"].as_str() {
            Some("#/$defs/variable") => facts.push("accepts a variable".to_owned()),
            Some(reference) => pending.push((path.clone(), root.pointer(&reference[1..]).expect("a definition"))),
            None if ["type", "enum", "anyOf"].iter().all(|keyword| node.get(keyword).is_none()) => {
                facts.push("any type".to_owned());
            }
            None => {}
        }
        facts.extend(items(&node["type"]).iter().filter_map(Value::as_str).map(str::to_owned));
        facts.extend(items(&node["enum"]).iter().map(|choice| format!("accepts {choice}")));
        facts.extend(node.get("default").map(|default| format!("default {default}")));
        lines.extend(facts.iter().map(|fact| format!("{path}: {fact}")));

        pending.extend(items(&node["anyOf"]).iter().map(|alternative| (path.clone(), alternative)));
        pending.extend(node.get("items").map(|item| (format!("{path}[]"), item)));
        let named = node.get("additionalProperties").filter(|values| values.is_object());
        pending.extend(named.map(|values| (format!("{path}.*"), values)));
        for (key, property) in node["properties"].as_object().into_iter().flatten() {
            if !items(&node["required"]).iter().any(|required| required == key) {
                lines.push(format!("{path}.{key}: optional"));
            }
            pending.push((format!("{path}.{key}"), property));
        }
    }
    lines
}

/// The type of the value and of everything in it.
pub fn shape(name: &str, root: &Value) -> Vec<String> {
    let (mut lines, mut pending) = (Vec::new(), vec![(format!("{name} "), root)]);
    while let Some((path, value)) = pending.pop() {
        let kind = match value {
            Value::Null => {
                // A field that is null today may get a value later.
                lines.push(format!("{path}: present"));
                continue;
            }
            Value::Bool(_) => "boolean",
            Value::Number(_) => "number",
            Value::String(_) => "string",
            Value::Array(items) => {
                pending.extend(items.iter().map(|item| (format!("{path}[]"), item)));
                "array"
            }
            Value::Object(fields) => {
                pending.extend(fields.iter().map(|(key, field)| (format!("{path}.{key}"), field)));
                "object"
            }
        };
        lines.extend([format!("{path}: present"), format!("{path}: {kind}")]);
    }
    lines
}

/// The items of an array, or else the one value. Null has none.
fn items(value: &Value) -> &[Value] {
    match value {
        Value::Null => &[],
        Value::Array(items) => items,
        one => std::slice::from_ref(one),
    }
}
