//! Looks for work in all idle queues at once. It finds requests, and the writes that a subscription has missed.

use std::{
    collections::{HashMap, HashSet},
    time::Duration,
};

use tokio::{sync::watch, time::sleep};

use crate::{Bus, Role, log::ListedQueue};

const INBOX_POLL: Duration = Duration::from_secs(4);
/// Listing the streams is most of what idle queues cost, and it only makes up for a write that a subscription missed.
const STREAM_POLL: Duration = Duration::from_secs(30);
/// A lost connection is the usual reason for a missed write. The poll waits this long, so that the
/// subscriptions are restored first.
const AFTER_RECONNECT: Duration = Duration::from_secs(2);

/// The result of the latest polls, by [`crate::Queue::token`].
#[derive(Default)]
pub(super) struct Found {
    /// None before the first poll.
    streams: Option<HashMap<String, ListedQueue>>,
    requested: HashSet<String>,
}

impl Found {
    /// Whether a queue whose reader was last seen at `cursor` must be looked at again.
    pub fn may_have_work(&self, token: &str, cursor: u64) -> bool {
        let differs =
            |streams: &HashMap<String, ListedQueue>| streams.get(token).is_none_or(|it| it.last_sequence != cursor);
        self.requested.contains(token) || self.streams.as_ref().is_some_and(differs)
    }
}

pub(super) async fn streams(bus: &Bus, role: Role, found: &watch::Sender<Found>) {
    let subjects = if role == Role::Processor { "steps.>" } else { "sink.>" };
    let mut connection = bus.nats.connection.clone();
    connection.mark_unchanged();
    loop {
        tokio::select! {
            () = sleep(STREAM_POLL) => {}
            Ok(()) = connection.changed() => sleep(AFTER_RECONNECT).await,
        }
        if found.receiver_count() > 0 && bus.connected().is_ok() {
            let streams = bus.list_queues(subjects).await;
            found.send_modify(|found| found.streams = Some(streams));
        }
    }
}

pub(super) async fn inboxes(bus: &Bus, found: &watch::Sender<Found>) {
    let mut ticker = bus.ticker(INBOX_POLL);
    loop {
        ticker.tick_aligned().await;
        if found.receiver_count() > 0
            && let Ok(requested) = bus.requested_units().await
        {
            found.send_if_modified(|found| {
                found.requested = requested;
                !found.requested.is_empty()
            });
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_queue_is_looked_at_unless_the_polls_show_it_unchanged() {
        let streams = ["quiet", "asked"]
            .map(|token| (token.to_owned(), ListedQueue { last_sequence: 7, ..ListedQueue::default() }));
        let found = Found { streams: Some(streams.into()), requested: ["asked".to_owned()].into() };
        for (token, cursor, expected) in
            [("quiet", 7, false), ("quiet", 6, true), ("quiet", 8, true), ("asked", 7, true), ("unlisted", 0, true)]
        {
            assert_eq!(found.may_have_work(token, cursor), expected, "{token} at {cursor}");
        }
    }
}
