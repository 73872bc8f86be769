//! The `maxTimeMS` of each query.
//!
//! A query that reaches its limit counts as an outage, so its events wait and none is lost. The collection's limit then
//! doubles, so that a query that is merely slow gets through in the end.

use std::{
    collections::HashMap,
    sync::{
        Mutex, MutexGuard, PoisonError,
        atomic::{AtomicBool, Ordering},
    },
};

use bson::{RawDocumentBuf, raw::cstr};
use mongodb::error::{Error, ErrorKind};
use opgate_event::Value;

use crate::error::TIME_LIMIT_REACHED;

const FIRST_MILLIS: i32 = 60_000;
/// MongoDB takes up to `i32::MAX`, but mongos adds a little before it passes a limit on to the shards.
const LONGEST_MILLIS: i32 = i32::MAX - 3_600_000;

static IS_LIFTED: AtomicBool = AtomicBool::new(false);

/// Gives this process's queries the longest limit that MongoDB takes. It is for a command that runs once: nothing would
/// repeat its query, and whoever started it can stop it.
pub fn allow_long_queries() {
    IS_LIFTED.store(true, Ordering::Relaxed);
}

/// The milliseconds for each `db.collection` that has reached a limit.
#[derive(Default)]
pub(crate) struct TimeLimits(Mutex<HashMap<String, i32>>);

/// The limit that one query was given. It covers all the batches of its cursor, and only MongoDB's own time.
pub(crate) struct TimeLimit {
    namespace: String,
    millis: i32,
}

impl TimeLimits {
    /// Adds `maxTimeMS` to a command, whose first field names its collection if it has one.
    pub(crate) fn impose(&self, db: &str, command: &mut RawDocumentBuf) -> TimeLimit {
        let collection = Value::from(&**command).items().next().and_then(Value::as_str);
        let namespace = format!("{db}.{}", collection.unwrap_or_default());
        let first = if IS_LIFTED.load(Ordering::Relaxed) { LONGEST_MILLIS } else { FIRST_MILLIS };
        let millis = self.raised().get(&namespace).copied().unwrap_or(first);
        command.append(cstr!("maxTimeMS"), millis);
        TimeLimit { namespace, millis }
    }

    /// Doubles the limit if the error says that it was reached.
    pub(crate) fn note(&self, limit: &TimeLimit, error: &Error) {
        if matches!(&*error.kind, ErrorKind::Command(refusal) if refusal.code == TIME_LIMIT_REACHED) {
            let mut raised = self.raised();
            let millis = raised.entry(limit.namespace.clone()).or_default();
            *millis = limit.millis.saturating_mul(2).clamp(*millis, LONGEST_MILLIS);
        }
    }

    fn raised(&self) -> MutexGuard<'_, HashMap<String, i32>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
