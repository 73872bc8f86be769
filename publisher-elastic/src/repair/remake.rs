//! Gives a deleted index its `create` back, where a write has brought it back without.

use opgate_bus::Failure;
use serde_json::{Value, json};

use crate::sink::Sink;

/// Call it as a backfill starts, since that fills the index again.
pub async fn if_auto_created(sink: &Sink, index: &str) -> Result<(), Failure> {
    let Some(definition) = &sink.options().create else { return Ok(()) };
    let record = sink.index_record(index).await?;
    let Some(state) = sink.state_in(&record).filter(|state| state.replaces > 0) else { return Ok(()) };
    // An index that was restored from a snapshot keeps its date.
    let found = sink.cluster.instance(index).await?;
    let is_new = found.is_some_and(|it| it.name == index && it.created > state.replaces && it.uuid != record.remade);
    let is_auto_created = is_new && is_dynamic(&sink.cluster.definition(index).await?["mappings"]);
    if is_auto_created && sink.may_hold_foreign(index, !state.was_shared).await? {
        tracing::warn!(sink = %sink.label, %index, "the index may lack the mappings of `create`; run `opgate reindex`");
    } else if is_auto_created {
        // With no uuid on record, its absence starts no further backfill.
        sink.edit_state(index, |state| state.uuid.clear()).await?;
        sink.cluster.delete(index).await?;
        sink.cluster.create(index, definition).await?;
        let uuid = sink.cluster.instance(index).await?.map(|it| it.uuid).unwrap_or_default();
        sink.update_index_record(index, |record| record.remade.clone_from(&uuid)).await?;
        sink.edit_state(index, |state| state.is_exclusive = true).await?;
        tracing::info!(sink = %sink.label, %index, "made the index again from `create`");
    }
    sink.edit_state(index, |state| state.replaces = 0).await
}

/// Whether a mapping holds nothing but what the server makes up by itself.
fn is_dynamic(mapping: &Value) -> bool {
    let text = json!({"type": "text", "fields": {"keyword": {"type": "keyword", "ignore_above": 256}}});
    let is_plain = |(key, value): (&String, &Value)| match (key.as_str(), value) {
        ("properties", Value::Object(fields)) => fields.values().all(is_dynamic),
        ("type", Value::String(kind)) => ["long", "float", "boolean", "date", "object"].contains(&kind.as_str()),
        _ => false,
    };
    *mapping == text || mapping.as_object().is_some_and(|keys| keys.iter().all(is_plain))
}
