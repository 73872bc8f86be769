//! Keeps requests away from a stream that is still being created.
//!
//! NATS 2.9 lists a new stream before it has set up the stream's storage, and a request that uses the storage in between
//! crashes the server. A plain `STREAM.INFO` is safe, and shows a time of creation only once the storage is there.

use std::{
    collections::HashMap,
    sync::{Mutex, MutexGuard, PoisonError},
    time::{Duration, Instant},
};

use serde_json::Value;

/// How long a stream is assumed to stay. It is short because another process may delete the stream and create it again.
const TRUSTED_FOR: Duration = Duration::from_secs(1);

/// The streams that were recently seen to be fully created.
#[derive(Default)]
pub(crate) struct CreatedStreams(Mutex<HashMap<String, Instant>>);

impl CreatedStreams {
    pub fn has(&self, stream: &str) -> bool {
        self.seen().get(stream).is_some_and(|seen| seen.elapsed() < TRUSTED_FOR)
    }

    /// Takes a reply to `STREAM.INFO`, and returns whether the stream is fully created.
    pub fn record(&self, stream: &str, info: &Value) -> bool {
        let is_created = !info["created"].as_str().is_some_and(|time| time.starts_with("0001-"));
        if is_created {
            self.seen().insert(stream.to_owned(), Instant::now());
        }
        is_created
    }

    pub fn forget(&self, stream: &str) {
        self.seen().remove(stream);
    }

    fn seen(&self) -> MutexGuard<'_, HashMap<String, Instant>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// The stream whose storage this call of the JetStream API uses.
pub(crate) fn stream_used_by<'m>(method: &'m str, body: &Value) -> Option<&'m str> {
    let (action, stream) = method.strip_prefix("STREAM.")?.rsplit_once('.')?;
    let is_safe = action == "CREATE" || action == "DELETE" || (action == "INFO" && body.is_null());
    (!is_safe).then_some(stream)
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn calls_that_use_storage_name_their_stream() {
        for (method, body, stream) in [
            ("STREAM.MSG.GET.a", json!({"seq": 1}), Some("a")),
            ("STREAM.MSG.DELETE.a", json!({"seq": 1}), Some("a")),
            ("STREAM.UPDATE.a", json!({}), Some("a")),
            ("STREAM.INFO.a", json!({"subjects_filter": ">"}), Some("a")),
            ("STREAM.INFO.a", Value::Null, None),
            ("STREAM.CREATE.a", json!({}), None),
            ("STREAM.NAMES", json!({}), None),
        ] {
            assert_eq!(stream_used_by(method, &body), stream, "{method}");
        }
    }

    #[test]
    fn a_stream_without_a_time_of_creation_is_not_trusted() {
        let streams = CreatedStreams::default();
        assert!(!streams.record("a", &json!({"created": "0001-01-01T00:00:00Z"})) && !streams.has("a"));
        assert!(streams.record("a", &json!({"created": "2026-03-01T10:15:00Z"})));
    }
}
