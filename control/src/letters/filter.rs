//! Chooses dead letters by their cause, their time and their ids.

use std::sync::Arc;

use opgate_event::{Doc, Event, EventId, Op, Selection, Verdict};
use opgate_proto::bus::Letter;
use tonic::Status;

use crate::arguments;

pub(super) struct Filter {
    /// In lower case.
    cause: String,
    /// Epoch milliseconds.
    since: i64,
    ids: Vec<String>,
    documents: Selection,
}

impl Filter {
    /// What is empty is no condition.
    pub fn new(cause: &str, since: &str, ids: &[String]) -> Result<Self, Status> {
        let since = if since.is_empty() { 0 } else { arguments::time("--since", since)? };
        let documents = Selection::new(None, &arguments::ids(ids)?, false);
        Ok(Self { cause: cause.to_lowercase(), since, ids: ids.to_vec(), documents })
    }

    pub fn admits(&self, letter: &Letter) -> bool {
        letter.time >= self.since && letter.cause.to_lowercase().contains(&self.cause) && self.has_id(letter)
    }

    fn has_id(&self, letter: &Letter) -> bool {
        if self.ids.is_empty() || self.ids.contains(&letter.id) || self.ids.contains(&letter.event_id) {
            return true;
        }
        let key = Doc::new(letter.key.clone()).ok();
        self.documents.judge(&Event { key, ..Event::new(EventId(0), Op::Read, Arc::default()) }) == Verdict::Selected
    }
}
