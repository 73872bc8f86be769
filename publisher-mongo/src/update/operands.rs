//! Copies a script's filter and update so that a value from a document stays a value.
//!
//! The script's worker has wrapped each such value that MongoDB could take for an operator. It is quoted here where
//! MongoDB has a way to quote it, and refused elsewhere.

use bson::spec::ElementType;
use opgate_bus::Fault;
use opgate_event::{DocBuilder, Event, MAX_DEPTH, Value, json};
use opgate_script::DATA;

type Copied = Result<(), Fault>;

/// The value inside a wrapper.
pub fn data(value: Value<'_>) -> Option<Value<'_>> {
    value.fields().next().filter(|(name, _)| value.is_document() && *name == DATA).map(|(_, inner)| inner)
}

/// Whether any field or item inside the value, at any depth, passes the test.
pub fn any(value: Value<'_>, test: &dyn Fn(&[u8], Value<'_>) -> bool) -> bool {
    fn within(value: Value<'_>, test: &dyn Fn(&[u8], Value<'_>) -> bool, depth: usize) -> bool {
        depth < MAX_DEPTH && value.fields().any(|(name, inner)| test(name, inner) || within(inner, test, depth + 1))
    }
    within(value, test, 0)
}

/// Copies a document or an array, with `each` for its fields. An undefined field is left out, as in JSON.
pub fn nested(
    out: &mut DocBuilder,
    key: &[u8],
    value: Value<'_>,
    each: impl Fn(&mut DocBuilder, &[u8], Value<'_>) -> Copied,
) -> Copied {
    if !value.is_document() && !value.is_array() {
        out.push(key, value);
        return Ok(());
    }
    let mut inner = DocBuilder::with_capacity(value.bytes().len());
    for (name, field) in value.fields() {
        match field.kind() {
            ElementType::Undefined if value.is_array() => inner.push(name, Value::NULL),
            ElementType::Undefined => {}
            _ => each(&mut inner, name, field)?,
        }
    }
    out.push(key, Value::read(value.kind(), inner.finish().as_bytes()).unwrap_or(Value::NULL));
    Ok(())
}

pub fn filter(out: &mut DocBuilder, key: &[u8], value: Value<'_>) -> Copied {
    if let Some(fields) = data(value) {
        return nested(out, key, fields, |out, name, value| match name.starts_with(b"$") {
            true => Err(would_be_operator()),
            false => equality(out, name, value),
        });
    }
    nested(out, key, value, |out, name, value| match (name, data(value)) {
        (b"$and" | b"$or" | b"$nor", _) => nested(out, name, value, filter),
        (b"$expr", _) => expression(out, name, value),
        (_, _) if name.starts_with(b"$") => inert(out, name, value),
        (_, Some(data)) => equality(out, name, data),
        (_, None) if has_operators(value) => nested(out, name, value, operand),
        (_, None) => literal(out, name, value),
    })
}

pub fn update(out: &mut DocBuilder, value: Value<'_>) -> Copied {
    if value.is_array() {
        return nested(out, b"u", value, expression);
    }
    let is_set = |(_, fields): (&[u8], Value<'_>)| fields.kind() != ElementType::Undefined;
    if !has_operators(value) || !value.fields().any(is_set) {
        // MongoDB would replace the whole document with it.
        return Err(Fault::new("the script's `update` has no operator")
            .fix("write `{$set: …}`, or `[{$replaceWith: e.document}]` to replace a document"));
    }
    nested(out, b"u", value, |out, operator, fields| match (operator, data(fields)) {
        (b"$set" | b"$setOnInsert", Some(data)) if !data.fields().any(|(path, _)| is_positional(path)) => {
            literal(out, operator, fields)
        }
        (_, Some(_)) => inert(out, operator, fields),
        (b"$set" | b"$setOnInsert" | b"$min" | b"$max" | b"$pullAll", None) => literal(out, operator, fields),
        (b"$push" | b"$addToSet", None) => nested(out, operator, fields, item),
        (_, None) => inert(out, operator, fields),
    })
}

/// Refuses a `$` key that the script took out of its wrapper, as `{...e.document.field}` does.
pub fn check_no_copied_operator(result: Value<'_>, event: &Event) -> Copied {
    let payload = event.payload.as_ref().map(|payload| &payload.0);
    let parts = [&event.key, &event.document, &event.before, &event.changes].map(Option::as_ref);
    for part in parts.into_iter().chain([payload]).flatten() {
        if any(part.value(), &|name, value| name.starts_with(b"$") && has_field(result, name, value)) {
            return Err(would_be_operator());
        }
    }
    Ok(())
}

/// Whether the script's own objects, outside any wrapper, have this field.
fn has_field(value: Value<'_>, name: &[u8], expected: Value<'_>) -> bool {
    let is_equal = |found| {
        let mut holder = DocBuilder::new();
        // A copy made through JSON has strings for its ids and dates.
        let plain = |value: Value<'_>| json::to_string(value, json::Format::Plain);
        literal(&mut holder, b"v", found).is_ok()
            && Value::from(&*holder.finish())
                .get("v")
                .is_some_and(|found| opgate_event::compare(found, expected).is_eq() || plain(found) == plain(expected))
    };
    data(value).is_none()
        && value.fields().any(|(key, inner)| (key == name && is_equal(inner)) || has_field(inner, name, expected))
}

fn equality(out: &mut DocBuilder, key: &[u8], data: Value<'_>) -> Copied {
    if has_operators(data) || data.kind() == ElementType::RegularExpression {
        out.document(key, |condition| condition.push("$eq", data));
    } else {
        out.push(key, data);
    }
    Ok(())
}

fn operand(out: &mut DocBuilder, operator: &[u8], value: Value<'_>) -> Copied {
    match operator {
        b"$eq" | b"$ne" | b"$gt" | b"$gte" | b"$lt" | b"$lte" => literal(out, operator, value),
        _ => inert(out, operator, value),
    }
}

/// What `$push` or `$addToSet` adds to a field.
fn item(out: &mut DocBuilder, key: &[u8], value: Value<'_>) -> Copied {
    match data(value).filter(|data| data.fields().any(|(name, _)| name.starts_with(b"$"))) {
        Some(data) => out.document(key, |modifiers| modifiers.array("$each", [data])),
        None => literal(out, key, value)?,
    }
    Ok(())
}

/// For a part of an aggregation expression, or a stage.
fn expression(out: &mut DocBuilder, key: &[u8], value: Value<'_>) -> Copied {
    match data(value) {
        _ if key == b"$literal" => literal(out, key, value)?,
        // The operand of these stages is a list of fields, which `$literal` cannot stand for.
        Some(fields) if matches!(key, b"$set" | b"$addFields") => nested(out, key, fields, |out, name, value| {
            out.document(name, |quoted| quoted.push("$literal", value));
            Ok(())
        })?,
        Some(data) => out.document(key, |quoted| quoted.push("$literal", data)),
        None => nested(out, key, value, expression)?,
    }
    Ok(())
}

/// For a place where MongoDB takes any value as it is.
fn literal(out: &mut DocBuilder, key: &[u8], value: Value<'_>) -> Copied {
    match data(value) {
        Some(data) => out.push(key, data),
        None => nested(out, key, value, literal)?,
    }
    Ok(())
}

/// For a place where a value cannot be quoted.
fn inert(out: &mut DocBuilder, key: &[u8], value: Value<'_>) -> Copied {
    let is_active =
        |name: &[u8], value: Value<'_>| is_positional(name) || value.kind() == ElementType::RegularExpression;
    match data(value) {
        Some(data) if is_active(b"", data) || any(data, &is_active) => return Err(would_be_operator()),
        Some(data) => out.push(key, data),
        None => nested(out, key, value, inert)?,
    }
    Ok(())
}

fn has_operators(value: Value<'_>) -> bool {
    value.is_document() && value.fields().any(|(name, _)| name.starts_with(b"$"))
}

/// Whether any part of a dotted path begins with `$`.
fn is_positional(path: &[u8]) -> bool {
    path.split(|byte| *byte == b'.').any(|part| part.starts_with(b"$"))
}

fn would_be_operator() -> Fault {
    Fault::new("a `$` key or a regular expression from the document would act as an operator in the script's write")
        .fix("use the value whole, as in `{field: e.document.field}`, or return null for such a document")
}
