//! `group`: MongoDB runs the accumulators, so the matches are never fetched.

use bson::{Bson, Document, RawDocumentBuf, doc};
use opgate_event::{Doc, MAX_DEPTH, Value};
use opgate_mongo::state::Link;
use opgate_script::FindError;

use super::matches::{Joined, Joiner, Room, Wanted};
use crate::steps::index::{self, Index};

const ORDERED: [&str; 7] = ["$first", "$firstN", "$last", "$lastN", "$push", "$concatArrays", "$mergeObjects"];
const LISTS: [&str; 10] =
    ["$push", "$addToSet", "$firstN", "$lastN", "$topN", "$bottomN", "$minN", "$maxN", "$concatArrays", "$setUnion"];

/// Groups by `foreign_field`, in one query. None for a document whose matches are not exactly one of those groups.
pub async fn together(
    joiner: Joiner<'_>,
    wanted: &[Wanted<'_>],
    room: &mut Room,
) -> Result<Vec<Option<Joined>>, FindError> {
    let field = &joiner.options.lookup.foreign_field;
    // An expression cannot name an array position, or a field such as `$id`.
    if field.split('.').any(|name| name.starts_with('$') || name.parse::<usize>().is_ok()) {
        return Ok(wanted.iter().map(|_| None).collect());
    }
    let groups = fetch(joiner, wanted, format!("${field}").into()).await?;
    let by_value = Index::by(&groups, |group| flattened(index::id(group), 0));
    let choose = |wanted: &Wanted<'_>| match by_value.find(wanted.values())[..] {
        [] => room.take(result(joiner, None)?).map(Some),
        [at] if !index::id(&groups[at]).is_array() => room.take(result(joiner, Some(&groups[at]))?).map(Some),
        _ => Ok(None),
    };
    wanted.iter().map(choose).collect()
}

pub async fn alone(joiner: Joiner<'_>, wanted: &Wanted<'_>) -> Result<Joined, FindError> {
    result(joiner, fetch(joiner, std::slice::from_ref(wanted), Bson::Null).await?.first())
}

/// `{_id, result, ids}` for each group.
async fn fetch(joiner: Joiner<'_>, wanted: &[Wanted<'_>], by: Bson) -> Result<Vec<Doc>, FindError> {
    let (mut group, mut result) = (doc! {"_id": by}, Document::new());
    for (at, (name, accumulator, argument)) in joiner.options.group.iter().enumerate() {
        group.insert(format!("v{at}"), doc! {accumulator: argument.clone()});
        result.insert(name, format!("$v{at}"));
    }
    let mut shape = doc! {"result": result};
    if joiner.with_ids {
        group.insert("ids", doc! {"$push": "$_id"});
        shape.insert("ids", doc! {"$slice": ["$ids", Link::MAX_IDS as i32 + 1]});
    }
    let is_ordered = joiner.options.group.iter().any(|(_, accumulator, _)| ORDERED.contains(&accumulator.as_str()));
    joiner.fetch(wanted, is_ordered, vec![raw(&doc! {"$group": group})?, raw(&doc! {"$project": shape})?]).await
}

fn result(joiner: Joiner<'_>, group: Option<&Doc>) -> Result<Joined, FindError> {
    let field = |name: &str| group?.value().get(name);
    let ids = joiner.links(field("ids").into_iter().flat_map(Value::items));
    let result = match field("result").and_then(Value::as_document) {
        Some(result) => result.to_owned(),
        None => raw(&joiner.options.group.iter().map(|(name, with, _)| (name.clone(), of_nothing(with))).collect())?,
    };
    Ok(Joined { documents: vec![result.into()], ids })
}

/// An accumulator's value when nothing matches.
fn of_nothing(accumulator: &str) -> Bson {
    match accumulator {
        "$sum" | "$count" => Bson::Int32(0),
        _ if LISTS.contains(&accumulator) => Bson::Array(Vec::new()),
        _ => Bson::Null,
    }
}

fn flattened(value: Value<'_>, depth: usize) -> Vec<Value<'_>> {
    match value.is_array() && depth < MAX_DEPTH {
        true => value.items().flat_map(|item| flattened(item, depth + 1)).collect(),
        false => vec![value],
    }
}

fn raw(document: &Document) -> Result<RawDocumentBuf, FindError> {
    RawDocumentBuf::try_from(document).map_err(|error| FindError::Refused(error.to_string()))
}
