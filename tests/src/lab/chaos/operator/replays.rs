//! Tells the events of `opgate replay` from the others. They come late by design, so the ledger must not judge their order.

use std::collections::HashSet;

use opgate_tests::{Request, ledger::Ledger};

/// A webhook, a document, and the number of its change.
type Arrival = (String, (usize, usize));

#[derive(Default)]
pub struct Replays {
    seen: HashSet<Arrival>,
    replayed: HashSet<Arrival>,
}

impl Replays {
    /// Gives the ledger every event but the repeats in a request that says that it holds a replay.
    pub fn receive(&mut self, ledger: &Ledger, webhook: &str, request: &Request) {
        for event in request.events() {
            let arrival = ledger.identify(&event).map(|change| (webhook.to_owned(), change));
            let repeat = arrival.filter(|arrival| !self.seen.insert(arrival.clone()));
            match repeat.filter(|_| request.header("opgate-replay").is_some()) {
                Some(arrival) => _ = self.replayed.insert(arrival),
                None => ledger.receive(webhook, &event),
            }
        }
    }

    /// How many different changes have been replayed to the webhook.
    pub fn count(&self, webhook: &str) -> u64 {
        self.replayed.iter().filter(|(to, _)| to == webhook).count() as u64
    }
}
