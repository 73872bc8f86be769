//! Reading a whole collection in `_id` order, from where an earlier attempt stopped.

use bson::rawdoc;
use opgate_event::{Doc, DocBuilder, Value};
use serde_json::{Value as Json, json};

use crate::{
    failure::Failure,
    input::{damaged, seal, unseal},
    record::Stamp,
    stream::Stream,
};

/// The final state holds no `_id`, so the next sync reads everything again.
pub async fn full_refresh(stream: &mut Stream<'_>, state: &Json) -> Result<(), Failure> {
    let from = unseal(&state["refresh_after"])?;
    scan(stream, from, 0, None, |key| json!({"refresh_after": key})).await?;
    stream.save(json!({"refresh_after": null}))
}

/// Emits the documents after the key `from`, no older than the cluster time `as_of`. `state` gets the encoded key.
pub async fn scan(
    stream: &mut Stream<'_>,
    from: Option<Doc>,
    as_of: u64,
    stamp: Option<Stamp>,
    state: impl Fn(Json) -> Json,
) -> Result<(), Failure> {
    let mut stages = Vec::new();
    if stream.is_collection() {
        if let Some(key) = from {
            let id = DocBuilder::new().with("$literal", key.value().get("_id").ok_or_else(damaged)?).finish();
            // A plain `$gt` would see only ids of the same type.
            stages.push(rawdoc! {"$match": {"$expr": {"$gt": ["$_id", id]}}});
        }
        stages.push(rawdoc! {"$sort": {"_id": 1}});
    }
    let mut cursor = stream.aggregate(&stages, as_of).await?;
    while let Some(documents) = cursor.next_batch().await? {
        for document in documents {
            stream.record(document.value(), stamp)?;
            if stream.is_state_due() && stream.is_collection() {
                let key = DocBuilder::new().with("_id", document.value().get("_id").unwrap_or(Value::NULL));
                stream.save(state(seal(&key.finish().into())))?;
            }
        }
    }
    Ok(())
}
