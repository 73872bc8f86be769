//! Incremental reads by change stream: a snapshot the first time, then every change up to the present.

use opgate_config::NamespacePattern;
use opgate_event::{Event, Namespace, Op};
use opgate_mongo::{Changes, ErrorKind, History, Position, Watch, complete_moves};
use serde_json::{Value as Json, json};

use crate::{
    by_id::scan,
    change_cursor::ChangeCursor,
    failure::Failure,
    input::{damaged, seal, unseal},
    record::Stamp,
    stream::Stream,
};

pub async fn read(stream: &mut Stream<'_>, state: &Json) -> Result<(), Failure> {
    let (mongo, db) = (&stream.database.mongo, &stream.database.name);
    let deployment = mongo.deployment().await.map_err(|error| match error.kind {
        ErrorKind::Unsupported => Failure::Setup(format!("{error}, or give the stream a `cursor_field`")),
        _ => error.into(),
    })?;
    let name = &deployment.identity.name;
    if state["replica_set"].as_str().is_some_and(|saved| saved != name) {
        return Err(Failure::Setup("the stream's state is from another deployment; refresh the stream".into()));
    }
    let state_at = |position: &Position, history: &History, cursor: ChangeCursor| {
        let (position, history) = (position.to_string(), seal(&history.to_doc()));
        json!({"replica_set": name, "position": position, "history": history, "change_cursor": cursor.to_state()})
    };
    let history = unseal(&state["history"])?.map(|history| History::from_doc(&history)).unwrap_or_default();
    let saved = match &state["position"] {
        Json::Null => None,
        text => Some(text.as_str().and_then(|text| text.parse::<Position>().ok()).ok_or_else(damaged)?),
    };
    let snapshot_after = unseal(&state["snapshot_after"])?;
    let needs_snapshot = saved.is_none() || snapshot_after.is_some();
    // Take the position before the snapshot, so a write made meanwhile may be sent twice but cannot be missed.
    let position = saved.unwrap_or(Position::after(deployment.time));
    let mut cursor =
        ChangeCursor::from_state(&state["change_cursor"])?.unwrap_or(ChangeCursor::end_of(position.time()));
    if needs_snapshot {
        let resumable = |key| {
            let mut state = state_at(&position, &history, cursor);
            state["snapshot_after"] = key;
            state
        };
        let stamp = Stamp { time: position.millis(), cursor, is_delete: false };
        scan(stream, snapshot_after, position.time(), Some(stamp), resumable).await?;
        stream.save(state_at(&position, &history, cursor))?;
    }

    let end = mongo.deployment().await?.time;
    let namespace = format!("{db}.{}", stream.name()).parse::<NamespacePattern>();
    let mut watch = Watch::new("airbyte", vec![namespace.map_err(|error| Failure::Setup(error.to_string()))?]);
    watch.ops = vec![Op::Insert, Op::Update, Op::Replace, Op::Delete, Op::Drop, Op::Rename];
    let collection = Namespace { source: watch.source.clone(), db: db.clone(), collection: stream.name().to_owned() };
    let mut changes = Changes::resume(mongo, watch, position, history).await?;
    loop {
        let mut batch = changes.next().await?;
        let stored = mongo.collection(db, stream.name()).after(batch.position.time());
        complete_moves(&mut batch.changes, &collection, &stored).await?;
        for change in &batch.changes {
            cursor = cursor.next(change.event.version);
            emit(stream, &change.event, cursor)?;
            // The insert that is added after the delete of a move has the same position.
            if stream.is_state_due() && !change.event.has_moved {
                stream.save(state_at(&change.position, &batch.history, cursor))?;
            }
        }
        if batch.complete >= end {
            return stream.save(state_at(&batch.position, &batch.history, cursor));
        }
    }
}

fn emit(stream: &mut Stream<'_>, event: &Event, cursor: ChangeCursor) -> Result<(), Failure> {
    // The reader treats a `*` in a collection's name as a wildcard, so skip events of other collections.
    if event.namespace.collection != stream.name() && event.renamed_to().is_none_or(|to| to.collection != stream.name())
    {
        return Ok(());
    }
    let stamp = Some(Stamp { time: event.time, cursor, is_delete: event.op == Op::Delete });
    match (event.op, &event.document, event.id_key()) {
        (Op::Drop | Op::Rename, ..) => Err(Failure::Setup(format!(
            "`{}` was dropped, renamed or replaced, and MongoDB reports no delete for each document; refresh the stream",
            stream.name()
        ))),
        (Op::Delete, _, Some(key)) => stream.record(key.value(), stamp),
        (_, Some(document), _) => stream.record(document.value(), stamp),
        // The document is gone, and its delete follows.
        _ => Ok(()),
    }
}
