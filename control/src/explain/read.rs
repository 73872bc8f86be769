//! Reads one document's changes as its source does, so that they have the same event ids, and its present state.

use std::{collections::VecDeque, sync::Arc};

use bson::RawDocumentBuf;
use opgate_bus::now_ms;
use opgate_config::{Documents, Source};
use opgate_event::{Doc, Event, EventId, Namespace, Op, date_text};
use opgate_mongo::{Change, Changes, Deployment, Error, ErrorKind, Mongo, Position, Watch};
use opgate_proto::v1::ExplainResponse;
use tonic::Status;

use super::{Question, Replies};

/// Only the newest changes are kept, within both limits.
const MAX_CHANGES: usize = 100;
const MAX_BYTES: usize = 64 << 20;

pub(super) struct Found {
    /// Oldest first.
    pub changes: Vec<Change>,
    /// A `read` for each document with the id. There can be several, such as `42` and `"42"`.
    pub now: Vec<Event>,
    /// The document exists, but the source's `pipeline` drops it from a read.
    pub is_dropped: bool,
}

pub(super) async fn document(question: &Question, source: &Source, replies: &Replies) -> Result<Found, Status> {
    let read = async {
        let mongo = opgate_mongo::connect_source(source).await?;
        let deployment = mongo.deployment().await?;
        let changes = match changes(question, source, &mongo, &deployment, replies).await {
            // For example, the namespace is a view.
            Err(error) if error.kind == ErrorKind::Unsupported => {
                replies.note(format!("its changes cannot be read: {}", error.cause)).await;
                Vec::new()
            }
            changes => changes?,
        };
        let stages = opgate_mongo::read_stages(source, &question.db, &question.collection).await?;
        let has_stages = !stages.is_empty();
        let now = stored(question, source, &mongo, deployment.time, stages).await?;
        let is_dropped = now.is_empty()
            && has_stages
            && !stored(question, source, &mongo, deployment.time, Vec::new()).await?.is_empty();
        Ok(Found { changes, now, is_dropped })
    };
    read.await.map_err(|error: Error| match error.kind {
        ErrorKind::HistoryLost => Status::out_of_range(format!("{}; give a later --since", error.cause)),
        _ => Status::unavailable(format!("source `{}`: {error}", source.name)),
    })
}

async fn changes(
    question: &Question,
    source: &Source,
    mongo: &Mongo,
    deployment: &Deployment,
    replies: &Replies,
) -> Result<Vec<Change>, Error> {
    // It is prepared before it is narrowed, because a pipeline's script is told the source's scope.
    let mut watch = Watch::of_source(&question.deployed.plan, source);
    watch.prepare(source, false).await?;
    let watch = Watch {
        namespaces: vec![question.pattern.clone()],
        ops: vec![Op::Insert, Op::Update, Op::Replace, Op::Delete, Op::Drop, Op::Rename],
        keys: question.keys.clone(),
        ..watch
    };
    let mut from = Position::at_millis(question.since.unwrap_or(0)).no_later_than(deployment);
    if let Some(oldest) = opgate_mongo::oldest_if_lost(mongo, &watch, &from).await? {
        replies.note(format!("the oplog of `{}` begins at {}", source.name, date_text(oldest.millis()))).await;
        from = oldest;
    }
    let read = async |watch| newest(Changes::open(mongo, watch, Some(from.clone())).await?, deployment, replies).await;
    let seen = read(watch.clone()).await?;
    let mut notes = Vec::from_iter(seen.of_collection.iter().map(|event| format!("there was a {event}")));
    let mut is_unchanged = seen.changes.is_empty();

    // Only a second reading shows what the pipeline drops. Its documents are not shown, as the pipeline may trim them.
    if watch.stages.iter().any(can_drop) {
        let all = read(Watch { stages: Vec::new(), documents: Documents::None, before: false, ..watch }).await?;
        let first_kept = seen.changes.front().filter(|_| seen.left_out > 0).map_or(0, |first| first.event.version);
        for Change { event, .. } in all.changes.iter().filter(|change| change.event.version > first_kept) {
            if seen.changes.iter().all(|change| change.event.id != event.id) {
                let (op, time) = (event.op, date_text(event.time));
                notes
                    .push(format!("the `pipeline` of `{}` drops the {op} at {time}, so no route sees it", source.name));
                is_unchanged = false;
            }
        }
    }
    if is_unchanged {
        notes.push(format!("the oplog of `{}` has no change of this document in that time", source.name));
    }
    if seen.left_out > 0 {
        let (left_out, shown) = (seen.left_out, seen.changes.len());
        notes.push(format!("the oldest {left_out} changes are left out, and the newest {shown} shown"));
    }
    if source.documents != Documents::None && seen.changes.iter().any(|change| change.looked_up_at.is_some()) {
        let doubt = "an update's document was looked up just now, so the fields that the update did not set may differ \
                     from what its route saw";
        notes.push(doubt.to_owned());
    }
    for note in notes {
        replies.note(note).await;
    }
    Ok(seen.changes.into())
}

fn can_drop(stage: &RawDocumentBuf) -> bool {
    ["$match", "$redact"].into_iter().any(|name| stage.get(name).is_ok_and(|value| value.is_some()))
}

#[derive(Default)]
struct Newest {
    changes: VecDeque<Change>,
    left_out: usize,
    /// Drops and renames, in words.
    of_collection: VecDeque<String>,
}

/// Reads up to the deployment's time, and reports its progress.
async fn newest(mut stream: Changes, deployment: &Deployment, replies: &Replies) -> Result<Newest, Error> {
    let (mut kept, mut bytes, mut first) = (Newest::default(), 0, None);
    loop {
        let batch = stream.next().await?;
        for change in batch.changes.into_iter().filter(|change| change.event.version <= deployment.time) {
            let Event { op, namespace, time, .. } = &change.event;
            if !op.is_document() {
                kept.of_collection.push_back(format!("{op} of {namespace} at {}", date_text(*time)));
                kept.of_collection.drain(..kept.of_collection.len().saturating_sub(MAX_CHANGES));
                continue;
            }
            bytes += change.event.size();
            kept.changes.push_back(change);
            while (kept.changes.len() > MAX_CHANGES || bytes > MAX_BYTES)
                && let Some(oldest) = kept.changes.pop_front()
            {
                bytes -= oldest.event.size();
                kept.left_out += 1;
            }
        }
        if batch.complete >= deployment.time {
            return Ok(kept);
        }
        let (first, reached) = (*first.get_or_insert(batch.position.time()), batch.position.time());
        let progress = reached.saturating_sub(first) as f64 / deployment.time.saturating_sub(first).max(1) as f64;
        replies.send(ExplainResponse { progress: Some(progress.min(1.0)), ..ExplainResponse::default() }).await;
    }
}

async fn stored(
    question: &Question,
    source: &Source,
    mongo: &Mongo,
    version: u64,
    stages: Vec<RawDocumentBuf>,
) -> Result<Vec<Event>, Error> {
    let (db, name) = (question.db.clone(), question.collection.clone());
    let collection = mongo.collection(&db, &name).after(version).through(stages);
    let namespace = Arc::new(Namespace { source: source.name.clone(), db, collection: name });
    let mut documents = Vec::<Doc>::new();
    for key in &question.keys {
        for document in collection.by_ids(std::slice::from_ref(key)).await?.concat() {
            documents.extend((!documents.contains(&document)).then_some(document));
        }
    }
    let event = |document: Doc| {
        let read = Event::new(EventId(0), Op::Read, namespace.clone());
        Ok(Event {
            key: Some(collection.key_of(&document)?),
            document: Some(document),
            time: now_ms(),
            version,
            ..read
        })
    };
    documents.into_iter().map(event).collect()
}
