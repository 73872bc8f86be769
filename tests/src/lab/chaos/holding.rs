//! Routes with `debounce` and `timer`. They take a tenth of the documents, so that their writes do not set the pace.

use opgate_tests::ledger::Ledger;

const EVERY: usize = 10;
const DEBOUNCED: &str = "debounced";
const TIMED: &str = "timed";

pub fn open(ledger: &Ledger) {
    ledger.open_for_last_words(DEBOUNCED, EVERY, true);
    ledger.open_for_last_words(TIMED, EVERY, false);
}

/// Each revision has other times, and every third has no `debounce`.
pub fn routes(revision: u32) -> String {
    let seconds = 1 + revision % 2;
    let debounce =
        if revision % 3 == 2 { String::new() } else { format!("debounce: {{period: {seconds}s, max_wait: 4s}}") };
    let route = |(name, step)| {
        format!(
            "  - name: {name}
    source: oplog
    match: {{namespace: shop.orders, query: {{_id: {{$mod: [{EVERY}, 0]}}}}}} # nowarn
    steps: [{step}]
    sinks: [{{rest: {{url: '${{WEBHOOK_URL}}/{name}', batch: {{max_events: 500}}}}}}]
"
        )
    };
    [(DEBOUNCED, debounce), (TIMED, format!("timer: {{after: {seconds}s}}"))].map(route).concat()
}
