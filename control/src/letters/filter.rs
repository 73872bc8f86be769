//! Chooses dead letters by their cause, their time and their ids.

use std::sync::Arc;

use opgate_event::{Doc, Event, EventId, Op, Selection, Verdict};
use opgate_proto::bus::Letter;
use tonic::Status;

use crate::arguments;

pub(super) struct Filter {
    /// In lower case.
    cause: String,
    whole_cause: Option<String>,
    /// Epoch milliseconds.
    since: i64,
    until: i64,
    ids: Vec<String>,
    documents: Selection,
}

impl Filter {
    /// What is empty is no condition.
    pub fn new(cause: &str, since: &str, ids: &[String]) -> Result<Self, Status> {
        let since = if since.is_empty() { 0 } else { arguments::time("--since", since)? };
        let documents = Selection::new(None, &arguments::ids(ids)?, false);
        Ok(Self {
            cause: cause.to_lowercase(),
            whole_cause: None,
            since,
            until: i64::MAX,
            ids: ids.to_vec(),
            documents,
        })
    }

    /// Leaves out the letters that a count did not show: those with a longer cause, and those that came after it.
    pub fn only_counted(self, whole_cause: Option<&str>, until: &str) -> Result<Self, Status> {
        let until = if until.is_empty() { i64::MAX } else { arguments::time("`until`", until)? };
        Ok(Self { whole_cause: whole_cause.map(str::to_owned), until, ..self })
    }

    pub fn admits(&self, letter: &Letter) -> bool {
        let has_cause = match &self.whole_cause {
            Some(cause) => letter.cause == *cause,
            None => letter.cause.to_lowercase().contains(&self.cause),
        };
        (self.since..=self.until).contains(&letter.time) && has_cause && self.has_id(letter)
    }

    fn has_id(&self, letter: &Letter) -> bool {
        if self.ids.is_empty() || self.ids.contains(&letter.id) || self.ids.contains(&letter.event_id) {
            return true;
        }
        let key = Doc::new(letter.key.clone()).ok();
        self.documents.judge(&Event { key, ..Event::new(EventId(0), Op::Read, Arc::default()) }) == Verdict::Selected
    }
}
