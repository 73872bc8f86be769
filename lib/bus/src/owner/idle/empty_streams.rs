//! Confirms that the queues which are reported as idle hold nothing.

use std::{
    collections::{HashMap, HashSet},
    time::Duration,
};

use tokio::time::Instant;

use crate::log::ListedQueue;

/// A queue that is written to stops being idle. If its replica misses the write, the metrics show it as empty for at most
/// this long.
const VALID_FOR: Duration = Duration::from_secs(60);

/// The queues that were empty when their streams were last listed. Listing a thousand takes about 70 ms of CPU, so a caller
/// that asks often keeps this between its calls. The default value has no listing, so its first use lists the streams.
#[derive(Default)]
pub struct EmptyStreams {
    tokens: HashSet<String>,
    listed: Option<Instant>,
}

impl EmptyStreams {
    pub(super) fn of(streams: HashMap<String, ListedQueue>, now: Instant) -> Self {
        let empty = streams.into_iter().filter(|(_, stream)| stream.messages == 0);
        Self { tokens: empty.map(|(token, _)| token).collect(), listed: Some(now) }
    }

    pub(super) fn has(&self, token: &str, now: Instant) -> bool {
        self.listed.is_some_and(|listed| now < listed + VALID_FOR) && self.tokens.contains(token)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_recent_listing_shows_that_a_queue_is_empty() {
        let streams = [("empty", 0), ("used", 1)]
            .map(|(token, messages)| (token.to_owned(), ListedQueue { messages, ..ListedQueue::default() }));
        let now = Instant::now();
        let listing = EmptyStreams::of(streams.into(), now);
        assert_eq!(["empty", "used", "unlisted"].map(|token| listing.has(token, now)), [true, false, false]);
        assert!(!listing.has("empty", now + VALID_FOR));
    }
}
