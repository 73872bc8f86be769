//! The keys that match a job's values, found by one sorted query that runs in the background. Paging instead would sort
//! every match again for each page. A document that starts to match later has a change event of its own.

use std::{
    collections::{HashSet, VecDeque},
    time::Duration,
};

use bson::{RawArrayBuf, RawDocumentBuf, rawdoc};
use opgate_event::{Doc, DocBuilder};
use opgate_mongo::{Collection, Error, ErrorKind, Result, state::JoinRecords};
use opgate_proto::bus::MatchJob;
use tokio::sync::mpsc;
use tokio_util::task::AbortOnDropHandle;
use xxhash_rust::xxh3::xxh3_128;

use super::view_rows::ViewRows;

/// Beyond this many matches, a row of a view may be read twice.
const REMEMBERED: usize = 100_000;

pub(super) struct Search {
    batches: mpsc::Receiver<Result<Found>>,
    pub(super) found: VecDeque<Doc>,
    pub(super) is_over: bool,
    _query: AbortOnDropHandle<()>,
}

/// Keys, and whether they are the last.
type Found = (Vec<Doc>, bool);

impl Search {
    /// With `rows`, the keys of the rows that had the values before `caused_at` follow those that have them now.
    pub(super) fn start(collection: Collection, cursor: &MatchJob, rows: Option<ViewRows>, caused_at: u64) -> Self {
        let (sender, batches) = mpsc::channel(1);
        let (values, field) = (values(cursor), cursor.field.clone());
        let stages = stages(cursor, &values);
        let query = tokio::spawn(async move {
            let search = async {
                let (mut keys, mut sent) = (collection.aggregate(&stages, 1000).await?, HashSet::new());
                while let Some(batch) = keys.next_batch().await? {
                    if rows.is_some() && sent.len() < REMEMBERED {
                        sent.extend(batch.iter().map(|key| xxh3_128(key.as_bytes())));
                    }
                    let _ = sender.send(Ok((batch, keys.is_over() && rows.is_none()))).await;
                }
                let Some(rows) = rows else { return Ok(()) };
                let (former, mut received) = mpsc::channel::<Doc>(1000);
                let forward = async {
                    let mut batch = Vec::new();
                    while received.recv_many(&mut batch, 1000).await > 0 {
                        batch.retain(|key| !sent.contains(&xxh3_128(key.as_bytes())));
                        if !batch.is_empty() {
                            let _ = sender.send(Ok((std::mem::take(&mut batch), false))).await;
                        }
                    }
                };
                tokio::join!(rows.former(&field, values, caused_at, former), forward).0
            };
            if let Err(error) = search.await {
                let _ = sender.send(Err(error)).await;
            }
        });
        Self { batches, found: VecDeque::new(), is_over: false, _query: AbortOnDropHandle::new(query) }
    }

    /// The keys of a `join`'s records that had one of the job's links at `caused_at` or later.
    pub(super) fn of_links(records: JoinRecords, cursor: &MatchJob, caused_at: u64) -> Self {
        let (sender, batches) = mpsc::channel(1);
        let (links, after) = (values(cursor), Doc::new(cursor.after.clone()).ok());
        let query = tokio::spawn(async move {
            let search = async {
                let opened = records.search(links, caused_at, after.as_deref()).await;
                let (table, stages) =
                    opened.map_err(|error| Error::new(ErrorKind::Refused, error.to_string(), error.fix()))?;
                let mut keys = table.aggregate(&stages, 1000).await?;
                while let Some(batch) = keys.next_batch().await? {
                    let _ = sender.send(Ok((batch, keys.is_over()))).await;
                }
                Ok::<_, Error>(())
            };
            if let Err(error) = search.await {
                let _ = sender.send(Err(error)).await;
            }
        });
        Self { batches, found: VecDeque::new(), is_over: false, _query: AbortOnDropHandle::new(query) }
    }

    pub(super) async fn fill(&mut self, patience: Duration) -> Result<()> {
        if self.found.is_empty()
            && !self.is_over
            && let Ok(batch) = tokio::time::timeout(patience, self.batches.recv()).await
        {
            let (keys, is_over) = batch.unwrap_or(Ok((Vec::new(), true)))?;
            (self.found, self.is_over) = (keys.into(), is_over);
        }
        Ok(())
    }
}

/// The job's values. A hex string also stands for its ObjectId, and the reverse.
fn values(cursor: &MatchJob) -> RawArrayBuf {
    let mut keys: Vec<Doc> = cursor.values.iter().filter_map(|value| Doc::new(value.clone()).ok()).collect();
    let others: Vec<Doc> = keys.iter().filter_map(|key| key.value().get("_id")?.other_id_form()).collect();
    keys.extend(others);
    keys.iter().filter_map(|key| key.get("_id").ok()?).collect()
}

fn stages(cursor: &MatchJob, values: &RawArrayBuf) -> Vec<RawDocumentBuf> {
    let among = rawdoc! {"$in": values.clone()};
    let filter = DocBuilder::new().with(&cursor.field, (&*among).into());
    let mut stages = vec![rawdoc! {"$match": filter.finish()}, rawdoc! {"$project": {"_id": 1}}];
    stages.extend(Doc::new(cursor.after.clone()).ok().and_then(|after| opgate_mongo::after_key(&after)));
    stages.push(rawdoc! {"$sort": {"_id": 1}});
    stages
}
