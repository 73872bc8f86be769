//! Incremental reads by a top-level field, in the order of that field and then of `_id`.

use bson::{Bson, RawDocumentBuf, rawdoc, spec::ElementType as Kind};
use opgate_event::{
    Doc, DocBuilder, Value, compare,
    json::{self, Format},
    type_name,
};
use serde_json::{Value as Json, json};

use crate::{
    failure::Failure,
    input::{damaged, seal, unseal},
    messages::log,
    stream::Stream,
};

/// The most ids that a state lists for the last cursor value.
const MAX_TIES: usize = 1000;

/// How far a stream has been read. Each value is the only field, `v`, of its document.
///
/// A later write may have the last cursor value and a *lower* `_id`, so the ids read at that value are listed. If there
/// are too many, `floor` is set, and every id up to it counts as read.
struct ReadPosition {
    cursor: Doc,
    floor: Option<Doc>,
    /// Sorted.
    ties: Vec<Doc>,
}

pub async fn read(stream: &mut Stream<'_>, field: &str, state: &Json) -> Result<(), Failure> {
    log("INFO", &format!("`{}` is read by its field `{field}`, which cannot show deletes", stream.name()))?;
    let mut mark = ReadPosition::load(stream, field, state).await?;
    report_unusable(stream, field).await?;
    let mut stages = vec![rawdoc! {"$match": on(field, rawdoc! {"$not": {"$type": "array"}})}];
    // Null and missing fields sort first, so rows without a cursor are read only until the position passes null.
    if let Some(from) = mark.as_ref().map(|mark| held(&mark.cursor)).filter(|from| !from.is_null()) {
        let from = DocBuilder::new().with("$literal", from).finish();
        stages.push(rawdoc! {"$match": {"$expr": {"$gte": [format!("${field}"), from]}}});
    }
    let mut order = DocBuilder::new();
    for name in [field, "_id"].into_iter().take(if field == "_id" { 1 } else { 2 }) {
        order.push(name, held(&rawdoc! {"v": 1}.into()));
    }
    stages.push(rawdoc! {"$sort": order.finish()});

    let state =
        |mark: &Option<ReadPosition>| mark.as_ref().map_or(json!({"cursor_field": field}), |mark| mark.state(field));
    let mut cursor = stream.aggregate_bytewise(&stages).await?;
    let mut has_warned = false;
    while let Some(documents) = cursor.next_batch().await? {
        for document in documents {
            let [value, id] = [field, "_id"].map(|name| document.value().get(name).unwrap_or(Value::NULL));
            let mark_before = mark.as_ref().map(|mark| held(&mark.cursor)).filter(|before| !before.is_null());
            if let Some(before) = mark_before.filter(|before| !has_warned && !is_alike(*before, value)) {
                has_warned = true;
                let (lower, higher) = (type_name(before.kind()), type_name(value.kind()));
                stream.warn(&format!(
                    "`{field}` holds both {lower} and {higher}, and MongoDB sorts every {lower} first, so later syncs \
                     will miss new rows with a {lower}; give it one type"
                ))?;
            }
            if mark.get_or_insert_with(|| ReadPosition::at(hold(value))).advance(value, id) {
                stream.record(document.value(), None)?;
            }
            if stream.is_state_due() {
                stream.save(state(&mark))?;
            }
        }
    }
    stream.save(state(&mark))
}

async fn report_unusable(stream: &Stream<'_>, field: &str) -> Result<(), Failure> {
    let unusable = rawdoc! {"$or": [on(field, rawdoc! {"$eq": null}), on(field, rawdoc! {"$type": "array"})]};
    let counted = stream.aggregate_bytewise(&[rawdoc! {"$match": unusable}, rawdoc! {"$count": "v"}]).await?;
    let Some(count) = counted.collect(usize::MAX).await?.first().and_then(|count| held(count).as_i64()) else {
        return Ok(());
    };
    stream.warn(&format!(
        "{count} documents have no usable value in the cursor field `{field}`. Only the first sync reads those where \
         it is missing or null, and none reads those where it is an array; set the field, or read by change stream"
    ))
}

impl ReadPosition {
    fn at(cursor: Doc) -> Self {
        Self { cursor, floor: None, ties: Vec::new() }
    }

    /// Advances to a row, and returns false if it has already been read. Rows must come in order.
    fn advance(&mut self, value: Value<'_>, id: Value<'_>) -> bool {
        if compare(value, held(&self.cursor)).is_ne() {
            *self = Self::at(hold(value));
        }
        let is_below = self.floor.as_ref().is_some_and(|floor| compare(id, held(floor)).is_le());
        let (false, Err(at)) = (is_below, self.ties.binary_search_by(|tie| compare(held(tie), id))) else {
            return false;
        };
        if self.ties.len() < MAX_TIES {
            self.ties.insert(at, hold(id));
        } else {
            self.ties.drain(..at);
            self.floor = Some(hold(id));
        }
        true
    }

    /// The state to save. `cursor` is for people to read and edit; `read` holds the exact value, with the ids.
    fn state(&self, field: &str) -> Json {
        let mut read = DocBuilder::new().with("cursor", held(&self.cursor));
        read.array("floor", self.floor.iter().map(held));
        read.array("ties", self.ties.iter().map(held));
        json!({"cursor_field": field, "cursor": extended(held(&self.cursor)), "read": seal(&read.finish().into())})
    }

    async fn load(stream: &Stream<'_>, field: &str, state: &Json) -> Result<Option<Self>, Failure> {
        if state["cursor_field"].as_str().is_some_and(|saved| saved != field) {
            stream.warn("its cursor field has changed, so it is read from the start")?;
            return Ok(None);
        }
        // Other connectors keep the value under the field's own name.
        let by_name = state.get(field).filter(|_| state.get("read").is_none() && state["cursor_field"].is_null());
        let written = state.get("cursor").or(by_name).unwrap_or(&Json::Null);
        if let Some(read) = unseal(&state["read"])? {
            let cursor = read.value().get("cursor").ok_or_else(damaged)?;
            let list = |name| read.value().get(name).unwrap_or(Value::NULL).items().map(hold);
            if extended(cursor) == *written {
                return Ok(Some(Self {
                    cursor: hold(cursor),
                    floor: list("floor").next(),
                    ties: list("ties").collect(),
                }));
            }
        }
        if written.is_null() {
            return Ok(None);
        }
        let filled = rawdoc! {"$match": on(field, rawdoc! {"$nin": [null, ""]})};
        let found = stream.aggregate_bytewise(&[filled, rawdoc! {"$limit": 1}]).await?.collect(usize::MAX).await?;
        let kind = found.first().and_then(|document| document.value().get(field)).map(Value::kind);
        let kind = kind.unwrap_or_else(|| kind_by_name(field));
        let cursor = typed(written, kind).and_then(|value| RawDocumentBuf::try_from(bson::doc! {"v": value}).ok());
        let unfit = || Failure::Input(format!("the state's cursor is not a {}, as `{field}` is", type_name(kind)));
        Ok(Some(Self::at(cursor.ok_or_else(unfit)?.into())))
    }
}

/// Guesses the type of a plain JSON cursor from the field's name, when no document shows the type.
fn kind_by_name(field: &str) -> Kind {
    let name = field.to_lowercase();
    if ["time", "date", "_at", "ts"].iter().any(|hint| name.contains(hint)) { Kind::DateTime } else { Kind::Int64 }
}

/// Extended JSON names its own type; plain JSON is read as `kind`.
fn typed(written: &Json, kind: Kind) -> Option<Bson> {
    match (written, kind) {
        (Json::String(text), Kind::DateTime) => {
            // A time with no offset, or a bare date, is in UTC.
            let time =
                ["", "Z", "T00:00Z"].iter().find_map(|rest| format!("{text}{rest}").parse::<jiff::Timestamp>().ok());
            Some(bson::DateTime::from_millis(time?.as_millisecond()).into())
        }
        (Json::Number(millis), Kind::DateTime) => Some(bson::DateTime::from_millis(millis.as_i64()?).into()),
        (Json::String(text), Kind::Int32 | Kind::Int64) => text.parse::<i64>().ok().map(Bson::from),
        (Json::String(text), Kind::Double) => text.parse::<f64>().ok().map(Bson::from),
        (Json::String(text), Kind::Decimal128) => text.parse().ok().map(Bson::Decimal128),
        (Json::String(text), Kind::ObjectId) => text.parse().ok().map(Bson::ObjectId),
        _ => written.clone().try_into().ok(),
    }
}

fn is_alike(a: Value<'_>, b: Value<'_>) -> bool {
    a.kind() == b.kind() || (a.is_number() && b.is_number())
}

fn extended(value: Value<'_>) -> Json {
    serde_json::from_str(&json::to_string(value, Format::Extended)).unwrap_or_default()
}

fn on(field: &str, condition: RawDocumentBuf) -> RawDocumentBuf {
    DocBuilder::new().with(field, Value::from(&*condition)).finish()
}

fn hold(value: Value<'_>) -> Doc {
    DocBuilder::new().with("v", value).finish().into()
}

fn held(holder: &Doc) -> Value<'_> {
    holder.value().get("v").unwrap_or(Value::NULL)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_decides_the_type_where_no_document_does() {
        for name in ["updatedTime", "Date", "created_at", "timestamp", "ts"] {
            assert_eq!(
                typed(&json!("1970-01-01T00:00:01.5Z"), kind_by_name(name)),
                Some(bson::DateTime::from_millis(1500).into())
            );
        }
        assert_eq!(typed(&json!("9007199254740993"), kind_by_name("serial")), Some(9007199254740993_i64.into()));
    }
}
