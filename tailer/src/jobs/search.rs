//! The keys that match a job's values, found by one sorted query that runs in the background. Paging instead would sort
//! every match again for each page. A document that starts to match later has a change event of its own.

use std::{collections::VecDeque, time::Duration};

use bson::{RawDocumentBuf, rawdoc};
use opgate_event::{Doc, DocBuilder};
use opgate_mongo::{Collection, Result};
use opgate_proto::bus::MatchJob;
use tokio::sync::mpsc;
use tokio_util::task::AbortOnDropHandle;

pub(super) struct Search {
    batches: mpsc::Receiver<Result<Found>>,
    pub(super) found: VecDeque<Doc>,
    pub(super) is_over: bool,
    _query: AbortOnDropHandle<()>,
}

/// Keys, and whether they are the last.
type Found = (Vec<Doc>, bool);

impl Search {
    pub(super) fn start(collection: Collection, cursor: &MatchJob) -> Self {
        let (sender, batches) = mpsc::channel(1);
        let stages = stages(cursor);
        let query = tokio::spawn(async move {
            let search = async {
                let mut keys = collection.aggregate(&stages, 1000).await?;
                while let Some(batch) = keys.next_batch().await? {
                    let _ = sender.send(Ok((batch, keys.is_over()))).await;
                }
                Ok(())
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

fn stages(cursor: &MatchJob) -> Vec<RawDocumentBuf> {
    let values: Vec<Doc> = cursor.values.iter().filter_map(|value| Doc::new(value.clone()).ok()).collect();
    let mut filter = DocBuilder::new();
    filter.document(&cursor.field, |among| among.array("$in", values.iter().filter_map(|key| key.value().get("_id"))));
    let mut stages = vec![rawdoc! {"$match": filter.finish()}, rawdoc! {"$project": {"_id": 1}}];
    stages.extend(Doc::new(cursor.after.clone()).ok().and_then(|after| opgate_mongo::after_key(&after)));
    stages.push(rawdoc! {"$sort": {"_id": 1}});
    stages
}
