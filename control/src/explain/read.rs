//! Reads one document's changes as its source does, so that they have the same event ids, and its present state.

use std::{collections::VecDeque, sync::Arc};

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
        Ok(Found { changes, now: now(question, source, &mongo, deployment.time).await? })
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
    let mut watch = Watch {
        namespaces: vec![question.pattern.clone()],
        ops: vec![Op::Insert, Op::Update, Op::Replace, Op::Delete, Op::Drop, Op::Rename],
        keys: question.keys.clone(),
        ..Watch::of_source(&question.deployed.plan, source)
    };
    watch.prepare(source, false).await?;
    let mut from = Position::at_millis(question.since.unwrap_or(0)).no_later_than(deployment);
    if let Some(oldest) = opgate_mongo::oldest_if_lost(mongo, &watch, &from).await? {
        replies.note(format!("the oplog of `{}` begins at {}", source.name, date_text(oldest.millis()))).await;
        from = oldest;
    }
    let mut stream = Changes::open(mongo, watch, Some(from)).await?;
    let (mut kept, mut bytes, mut left_out, mut first) = (VecDeque::<Change>::new(), 0, 0, None);
    loop {
        let batch = stream.next().await?;
        for change in batch.changes.into_iter().filter(|change| change.event.version <= deployment.time) {
            let Event { op, namespace, time, .. } = &change.event;
            if !op.is_document() {
                replies.note(format!("there was a {op} of {namespace} at {}", date_text(*time))).await;
                continue;
            }
            bytes += change.event.size();
            kept.push_back(change);
            while let Some(oldest) = (kept.len() > MAX_CHANGES || bytes > MAX_BYTES).then(|| kept.pop_front()).flatten()
            {
                (bytes, left_out) = (bytes - oldest.event.size(), left_out + 1);
            }
        }
        if batch.complete >= deployment.time {
            break;
        }
        let (first, reached) = (*first.get_or_insert(batch.position.time()), batch.position.time());
        let progress = reached.saturating_sub(first) as f64 / deployment.time.saturating_sub(first).max(1) as f64;
        replies.send(ExplainResponse { progress: Some(progress.min(1.0)), ..ExplainResponse::default() }).await;
    }
    if kept.is_empty() {
        replies.note(format!("the oplog of `{}` has no change of this document in that time", source.name)).await;
    }
    if left_out > 0 {
        replies.note(format!("the oldest {left_out} changes are left out, and the newest {} shown", kept.len())).await;
    }
    if source.documents != Documents::None && kept.iter().any(|change| change.looked_up_at.is_some()) {
        let doubt = "an update's document was looked up just now, so the fields that the update did not set may differ \
                     from what its route saw";
        replies.note(doubt.to_owned()).await;
    }
    Ok(kept.into())
}

async fn now(question: &Question, source: &Source, mongo: &Mongo, version: u64) -> Result<Vec<Event>, Error> {
    let (db, name) = (question.db.clone(), question.collection.clone());
    let stages = opgate_mongo::read_stages(source, &db, &name).await?;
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
