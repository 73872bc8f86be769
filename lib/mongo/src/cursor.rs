//! Server cursors, read a reply at a time with no copy.

use std::time::Duration;

use bson::{RawDocument, RawDocumentBuf, raw::cstr};
use bytes::Bytes;
use futures::TryStreamExt;
use mongodb::{
    options::RunCursorCommandOptions,
    raw_batch_cursor::{RawBatch, RawBatchCursor},
};
use opgate_event::Doc;

use crate::{Error, ErrorKind, Mongo, Result, deadline::Tag, deployment::cluster_time, time_limit::TimeLimit};

/// Dropping it closes it on the server.
pub struct Cursor {
    mongo: Mongo,
    tag: Tag,
    /// None for a cursor that tails.
    limit: Option<TimeLimit>,
    batches: RawBatchCursor,
    is_over: bool,
}

/// The `cursor` field of one reply.
pub(crate) struct Reply(pub(crate) Doc);

struct Owner(RawBatch);

impl Mongo {
    /// Runs `find`, `aggregate` or another command that answers with a cursor. `batch_size` is for later batches.
    pub async fn cursor(&self, db: &str, command: RawDocumentBuf, batch_size: Option<u32>) -> Result<Cursor> {
        self.open(db, command, self.options(batch_size, false)).await
    }

    /// A cursor that waits for more, and answers with an empty batch after a second without any.
    pub(crate) async fn tail(&self, db: &str, command: RawDocumentBuf, size: u32, primary: bool) -> Result<Cursor> {
        let mut options = self.options(Some(size), primary);
        options.max_time = Some(Duration::from_secs(1));
        self.open(db, command, options).await
    }

    pub(crate) fn options(&self, batch_size: Option<u32>, primary: bool) -> RunCursorCommandOptions {
        let mut options = RunCursorCommandOptions::default();
        options.batch_size = batch_size;
        options.selection_criteria = self.preference().filter(|_| !primary);
        options
    }

    pub(crate) async fn open(
        &self,
        db: &str,
        mut command: RawDocumentBuf,
        options: RunCursorCommandOptions,
    ) -> Result<Cursor> {
        let database = self.client().database(db);
        // Only a tailing cursor sets `max_time`, which is how long MongoDB waits for new data.
        let tag = Tag::new(options.max_time.is_some());
        let limit = options.max_time.is_none().then(|| self.time_limits().impose(db, &mut command));
        command.append(cstr!("comment"), tag.comment.as_str());
        let mut attempts = self.attempts();
        let batches = loop {
            let mut options = options.clone();
            options.comment = (!attempts.omits_comment()).then(|| tag.comment.as_str().into());
            if attempts.needs_primary() {
                options.selection_criteria = None;
            }
            let first = database.run_raw_cursor_command(attempts.command(&command)).with_options(options).batch();
            let result = self.wait_for(Some(&tag), first).await;
            if !attempts.should_repeat(&result) {
                break result.map_err(|error| self.failure(limit.as_ref(), error))?;
            }
        };
        Ok(Cursor { mongo: self.clone(), tag, limit, batches, is_over: false })
    }

    fn failure(&self, limit: Option<&TimeLimit>, error: mongodb::error::Error) -> Error {
        if let Some(limit) = limit {
            self.time_limits().note(limit, &error);
        }
        error.into()
    }
}

impl Cursor {
    /// The next batch, which may be empty, or None at the end. Any one document keeps its whole batch in memory.
    pub async fn next_batch(&mut self) -> Result<Option<Vec<Doc>>> {
        self.next_reply().await?.map(|reply| reply.documents()).transpose()
    }

    /// Whether the batch just read is known to be the last.
    pub fn is_over(&self) -> bool {
        self.is_over
    }

    /// Reads every document. Fails if together they are over `max_bytes`.
    pub async fn collect(mut self, max_bytes: usize) -> Result<Vec<Doc>> {
        let (mut documents, mut bytes) = (Vec::new(), 0);
        while let Some(batch) = self.next_batch().await? {
            bytes += size_of_all(&batch);
            if bytes > max_bytes {
                let cause = format!("the result of a query is over {max_bytes} bytes");
                return Err(Error::new(ErrorKind::TooLarge, cause, "narrow the query, or ask for fewer fields"));
            }
            documents.extend(batch);
        }
        Ok(documents)
    }

    pub(crate) async fn next_reply(&mut self) -> Result<Option<Reply>> {
        let next = self.mongo.wait_for(Some(&self.tag), self.batches.try_next()).await;
        let Some(batch) = next.map_err(|error| self.mongo.failure(self.limit.as_ref(), error))? else {
            return Ok(None);
        };
        let whole = Doc::new(Bytes::from_owner(Owner(batch)))?;
        let reply = Reply(whole.slice(whole.get_document("cursor")?));
        if let Ok(time) = whole.get_timestamp("operationTime") {
            self.mongo.note_read_time(cluster_time(time));
        }
        self.is_over = reply.is_last();
        Ok(Some(reply))
    }
}

impl Reply {
    pub(crate) fn documents(&self) -> Result<Vec<Doc>> {
        let batch = self.0.get_array("nextBatch").or_else(|_| self.0.get_array("firstBatch"))?;
        let document = |value: bson::RawBsonRef<'_>| value.as_document().map(|found| self.0.slice(found));
        batch.into_iter().map(|value| document(value?).ok_or_else(|| Error::malformed("a batch"))).collect()
    }

    /// Whether the server has closed the cursor.
    pub(crate) fn is_last(&self) -> bool {
        self.0.get_i64("id").is_ok_and(|id| id == 0)
    }

    /// How far the server has scanned, whether or not it found anything.
    pub(crate) fn progress(&self) -> Option<&RawDocument> {
        self.0.get_document("postBatchResumeToken").ok()
    }
}

impl AsRef<[u8]> for Owner {
    fn as_ref(&self) -> &[u8] {
        self.0.as_raw_document().as_bytes()
    }
}

pub(crate) fn size_of_all<'d>(documents: impl IntoIterator<Item = &'d Doc>) -> usize {
    documents.into_iter().map(|document| document.as_bytes().len()).sum()
}
