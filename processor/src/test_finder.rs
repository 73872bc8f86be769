//! What steps find in `opgate test`: the documents that the test's events have left.
//!
//! It runs the stages that `lookup` and `join` send, and the common accumulators. It refuses anything else by name.

use std::cmp::Ordering;

use bson::{RawArrayBuf, RawBson, rawdoc};
use opgate_event::{Doc, DocBuilder, Mask, Query, Value, compare, text};
use opgate_script::{FindError, Finder, Found, Search};

use crate::Documents;

type Result<T> = std::result::Result<T, FindError>;

impl Finder for Documents {
    fn aggregate(&self, search: Search) -> Found<'_> {
        let own = self
            .all()
            .into_iter()
            .filter(|it| it.namespace.db == search.db && it.namespace.collection == search.collection);
        let documents = own.filter_map(|event| event.document).collect();
        let found = search.pipeline.iter().flat_map(|stage| Value::from(&**stage).fields()).try_fold(documents, run);
        Box::pin(std::future::ready(found))
    }
}

fn run(mut documents: Vec<Doc>, (stage, options): (&[u8], Value<'_>)) -> Result<Vec<Doc>> {
    match (stage, options.as_document()) {
        _ if documents.is_empty() => {}
        (b"$match", Some(query)) => {
            let query = Query::compile(query).map_err(|error| FindError::Refused(error.to_string()))?;
            documents.retain(|document| query.matches(document) == Ok(true));
        }
        (b"$sort", _) => documents.sort_by(|a, b| order(options, a, b)),
        (b"$limit", _) => documents.truncate(options.as_i64().ok_or_else(|| unknown(stage))? as usize),
        (b"$project", _) => return documents.iter().map(|document| project(options, document)).collect(),
        (b"$group", _) => return group(options, &documents),
        _ => return Err(unknown(stage)),
    }
    Ok(documents)
}

fn order(sort: Value<'_>, a: &Doc, b: &Doc) -> Ordering {
    sort.fields().fold(Ordering::Equal, |order, (path, direction)| {
        let [a, b] = [a, b].map(|document| document.value().at(&String::from_utf8_lossy(path)).unwrap_or(Value::NULL));
        order.then(if direction.as_i64() == Some(-1) { compare(b, a) } else { compare(a, b) })
    })
}

/// Either a list of paths to keep, or new fields.
fn project(shape: Value<'_>, document: &Doc) -> Result<Doc> {
    if shape.items().all(|value| value.as_i64() == Some(1)) {
        let paths = shape.fields().map(|(path, _)| String::from_utf8_lossy(path).into_owned());
        return Ok(Mask::including(&Vec::from_iter(paths.chain(["_id".into()]))).document(document, &|_| String::new()));
    }
    let mut out = DocBuilder::new().with("_id", document.value().get("_id").unwrap_or(Value::NULL));
    for (name, expression) in shape.fields() {
        if expression.is_number() || expression.as_bool().is_some() {
            return Err(unknown(b"$project"));
        }
        push(&mut out, name, evaluate(expression, document)?);
    }
    Ok(out.finish().into())
}

fn group(options: Value<'_>, documents: &[Doc]) -> Result<Vec<Doc>> {
    let mut groups = Vec::<(Doc, Vec<&Doc>)>::new();
    for document in documents {
        let mut key = DocBuilder::new();
        push(&mut key, b"_id", evaluate(options.get("_id").unwrap_or(Value::NULL), document)?);
        let key = Doc::from(key.finish());
        match groups.iter_mut().find(|(known, _)| compare(known.value(), key.value()).is_eq()) {
            Some((_, members)) => members.push(document),
            None => groups.push((key, vec![document])),
        }
    }
    let result = |(key, members): &(Doc, Vec<&Doc>)| {
        let mut out = DocBuilder::new().with("_id", key.value().get("_id").unwrap_or(Value::NULL));
        for (name, field) in options.fields().filter(|(name, _)| *name != b"_id") {
            let (accumulator, argument) = field.fields().next().ok_or_else(|| unknown(b"$group"))?;
            let values = members.iter().map(|member| evaluate(argument, member)).collect::<Result<_>>()?;
            push(&mut out, name, accumulate(accumulator, values)?);
        }
        Ok(out.finish().into())
    };
    groups.iter().map(result).collect()
}

/// `values` has one for each member, which is None where a field is missing.
fn accumulate(accumulator: &[u8], values: Vec<Option<RawBson>>) -> Result<Option<RawBson>> {
    let held = Vec::from_iter(values.iter().flatten().map(|value| rawdoc! {"v": value.clone()}));
    let present = Vec::from_iter(held.iter().filter_map(|holder| Value::from(&**holder).get("v")));
    let numbers =
        Vec::from_iter(present.iter().filter(|it| it.is_number()).filter_map(|it| text(*it).parse::<f64>().ok()));
    let (sum, not_null) = (numbers.iter().sum::<f64>(), present.iter().copied().filter(|value| !value.is_null()));
    let is_first = |at: &usize| !present[..*at].iter().any(|earlier| compare(*earlier, present[*at]).is_eq());
    Ok(match accumulator {
        b"$count" => Some(RawBson::Int64(values.len() as i64)),
        b"$sum" if sum.fract() == 0.0 => Some(RawBson::Int64(sum as i64)),
        b"$sum" => Some(sum.into()),
        b"$avg" => (!numbers.is_empty()).then(|| (sum / numbers.len() as f64).into()),
        b"$min" => not_null.min_by(|a, b| compare(*a, *b)).map(Value::to_raw_bson),
        b"$max" => not_null.max_by(|a, b| compare(*a, *b)).map(Value::to_raw_bson),
        b"$first" => values.first().cloned().flatten(),
        b"$last" => values.last().cloned().flatten(),
        b"$push" => Some(RawArrayBuf::from_iter(values.iter().flatten().cloned()).into()),
        b"$addToSet" => {
            Some(RawArrayBuf::from_iter((0..present.len()).filter(is_first).map(|at| present[at].to_raw_bson())).into())
        }
        _ => return Err(unknown(accumulator)),
    })
}

/// A path, a constant, or a document of those.
fn evaluate(expression: Value<'_>, document: &Doc) -> Result<Option<RawBson>> {
    if let Some(path) = expression.as_str().as_deref().and_then(|text| text.strip_prefix('$')) {
        return match path {
            "$ROOT" => Ok(Some(document.value().to_raw_bson())),
            _ if path.starts_with('$') => Err(unknown(expression.string_bytes())),
            _ => Ok(follow(document.value(), path)),
        };
    }
    if expression.is_array() {
        let items = expression.items().map(|item| Ok(evaluate(item, document)?.unwrap_or(RawBson::Null)));
        return Ok(Some(items.collect::<Result<RawArrayBuf>>()?.into()));
    }
    if !expression.is_document() {
        return Ok(Some(expression.to_raw_bson()));
    }
    let mut out = DocBuilder::new();
    for (name, inner) in expression.fields() {
        if name.starts_with(b"$") {
            return Err(unknown(name));
        }
        if let Some(value) = evaluate(inner, document)? {
            push(&mut out, name, Some(value));
        }
    }
    Ok(Some(out.finish().into()))
}

/// A path through an array gives an array.
fn follow(value: Value<'_>, path: &str) -> Option<RawBson> {
    if value.is_array() {
        return Some(RawArrayBuf::from_iter(value.items().filter_map(|item| follow(item, path))).into());
    }
    match path.split_once('.') {
        Some((name, rest)) => follow(value.get(name)?, rest),
        None => value.get(path).map(Value::to_raw_bson),
    }
}

fn push(out: &mut DocBuilder, name: &[u8], value: Option<RawBson>) {
    let holder = rawdoc! {"v": value.unwrap_or(RawBson::Null)};
    out.push(name, Value::from(&*holder).get("v").unwrap_or(Value::NULL));
}

fn unknown(operator: &[u8]) -> FindError {
    FindError::Refused(format!(
        "`opgate test` cannot run this `{}`, which needs MongoDB",
        String::from_utf8_lossy(operator)
    ))
}
