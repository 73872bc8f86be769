//! A script cannot tell an ObjectId from a string of 24 hex digits, so in its queries such a string matches both.

use bson::{Bson, Document, doc, oid::ObjectId};

/// Rewrites a `$match`, also inside the pipelines that a stage holds.
pub fn widen_stage(stage: &mut Document) {
    for (name, body) in stage.iter_mut() {
        match (name.as_str(), body) {
            ("$match", Bson::Document(filter)) => *filter = widen(filter),
            ("$lookup" | "$unionWith" | "$facet", Bson::Document(options)) => {
                let stages = options.iter_mut().filter_map(|option| option.1.as_array_mut()).flatten();
                stages.filter_map(Bson::as_document_mut).for_each(widen_stage);
            }
            _ => {}
        }
    }
}

fn widen(filter: &Document) -> Document {
    let mut clauses = Vec::new();
    let mut kept = Document::new();
    for (field, condition) in filter {
        match (field.as_str(), condition) {
            _ if with_ids(condition) == *condition => drop(kept.insert(field, condition)),
            ("$and" | "$or" | "$nor", Bson::Array(filters)) => {
                let each = |one: &Bson| one.as_document().map_or_else(|| one.clone(), |one| widen(one).into());
                kept.insert(field, filters.iter().map(each).collect::<Vec<_>>());
            }
            ("$expr", _) => clauses.push(doc! {"$or": [{"$expr": condition}, {"$expr": with_ids(condition)}]}),
            (name, _) if name.starts_with('$') => drop(kept.insert(field, condition)),
            (_, Bson::Document(operators)) if is_operators(operators) => {
                let mut others = Document::new();
                for (operator, operand) in operators {
                    match widen_operator(field, operator, operand) {
                        Some(clause) => clauses.push(clause),
                        None => drop(others.insert(operator, operand)),
                    }
                }
                if !others.is_empty() {
                    kept.insert(field, others);
                }
            }
            _ => clauses.extend(widen_operator(field, "$eq", condition)),
        }
    }
    clauses.extend((!kept.is_empty()).then_some(kept));
    if clauses.len() <= 1 {
        clauses.pop().unwrap_or_default()
    } else {
        doc! {"$and": clauses}
    }
}

fn widen_operator(field: &str, operator: &str, operand: &Bson) -> Option<Document> {
    let ids = Some(with_ids(operand)).filter(|ids| ids != operand)?;
    Some(match (operator, operand, &ids) {
        ("$eq", ..) => doc! {field: {"$in": [operand, ids]}},
        ("$ne", ..) => doc! {field: {"$nin": [operand, ids]}},
        ("$in" | "$nin", Bson::Array(texts), Bson::Array(ids)) => {
            doc! {field: {operator: texts.iter().chain(ids).collect::<Vec<_>>()}}
        }
        ("$all", Bson::Array(all), _) => {
            doc! {"$and": all.iter().map(|one| widen(&doc! {field: one})).collect::<Vec<_>>()}
        }
        ("$not", ..) => doc! {"$nor": [widen(&doc! {field: operand})]},
        ("$elemMatch", Bson::Document(inner), _) if !is_operators(inner) => doc! {field: {operator: widen(inner)}},
        ("$gt" | "$gte" | "$lt" | "$lte" | "$elemMatch", ..) => {
            doc! {"$or": [{field: {operator: operand}}, {field: {operator: ids}}]}
        }
        _ => return None,
    })
}

fn is_operators(condition: &Document) -> bool {
    condition.keys().next().is_some_and(|key| key.starts_with('$') && !matches!(key.as_str(), "$ref" | "$and" | "$or"))
}

/// The value with an ObjectId for each string that could be one.
fn with_ids(value: &Bson) -> Bson {
    match value {
        Bson::String(text) => ObjectId::parse_str(text).map_or_else(|_| value.clone(), Bson::ObjectId),
        Bson::Array(items) => items.iter().map(with_ids).collect(),
        Bson::Document(fields) => Bson::Document(fields.iter().map(|(k, v)| (k.clone(), with_ids(v))).collect()),
        other => other.clone(),
    }
}
