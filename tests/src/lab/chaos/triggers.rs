//! A route with `when` and two with a `schedule`, through all the faults. They have a database and a ledger of their own.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::{Arc, Mutex};

use anyhow::{Result, ensure};
use bson::doc;
use mongodb::Database;
use opgate_tests::ledger::{Ledger, Writer};
use opgate_tests::{Mongo, Reply, Webhook, eventually_eq, until};
use serde_json::Value;

/// The name of the source and of its database.
pub const SOURCE: &str = "triggers";
/// A document is a member after its changes 1, 2, 5, 6 and so on.
pub const ROUTES: &str = "  - name: members
    source: triggers
    match:
      namespace: triggers.orders
      query: {$or: [{n: {$mod: [4, 1]}}, {n: {$mod: [4, 2]}}]}
      when: [enter, stay, leave]
    sinks: [{rest: {url: '${TRIGGERS_URL}/members', batch: {max_events: 100}}}]
  - name: rounds
    source: triggers
    schedule: {cron: '*/5 * * * * *'}
    match: {namespace: triggers.shelves}
    sinks: [{rest: {url: '${TRIGGERS_URL}/rounds', batch: {max_events: 100}}}]
  - {name: ticks, source: triggers, schedule: {cron: '*/5 * * * * *'}, sinks: [{rest: {url: '${TRIGGERS_URL}/ticks'}}]}
";
const MEMBERS: &str = "members";
const SHELVES: usize = 20;
const CHANGES_A_SECOND: u32 = 50;

pub struct Triggers {
    pub hook: Webhook,
    ledger: Ledger,
    seen: Arc<Mutex<Seen>>,
}

#[derive(Default)]
struct Seen {
    /// The events that had another transition than their change implies.
    wrong: Vec<Value>,
    /// The distinct keys and event ids of each run, by its route and its time.
    runs: BTreeMap<(String, String), BTreeSet<(String, String)>>,
}

fn transition_of(ledger: &Ledger, (document, change): (usize, usize)) -> Option<&'static str> {
    let is_member = |change: usize| matches!(change % 4, 1 | 2);
    match (change > 0 && is_member(change - 1), is_member(change) && !ledger.is_delete(document, change)) {
        (false, true) => Some("enter"),
        (true, true) => Some("stay"),
        (true, false) => Some("leave"),
        (false, false) => None,
    }
}

impl Triggers {
    pub async fn start(mongo: &Mongo) -> Result<Self> {
        let shelves = (0..SHELVES as i32).map(|id| doc! {"_id": id});
        mongo.client().database(SOURCE).collection("shelves").insert_many(shelves).await?;
        let triggers = Self { hook: Webhook::start().await, ledger: Ledger::default(), seen: Arc::default() };
        triggers.ledger.open_with_gaps(MEMBERS);
        let (ledger, seen) = (triggers.ledger.clone(), triggers.seen.clone());
        triggers.hook.stop_recording();
        triggers.hook.reply_with(move |request| {
            let (route, mut seen) = (&request.path[1..], seen.lock().unwrap());
            for event in request.events() {
                if route == MEMBERS {
                    ledger.receive(MEMBERS, &event);
                    let expected = ledger.identify(&event).and_then(|change| transition_of(&ledger, change));
                    seen.wrong.extend(expected.is_none_or(|name| event["transition"] != name).then_some(event));
                } else {
                    let run = (route.to_owned(), event["details"]["due"].as_str().unwrap_or_default().to_owned());
                    seen.runs.entry(run).or_default().insert((event["key"].to_string(), event["id"].to_string()));
                }
            }
            Reply::ok()
        });
        Ok(triggers)
    }

    pub fn write(&self, database: Database, seed: u64) -> Writer {
        Writer::start(&self.ledger, database, seed, CHANGES_A_SECOND)
    }

    /// Once the writer has finished. Returns a line for the report.
    pub async fn audit(&self) -> Result<String> {
        let missed = async || {
            let mut missed = self.ledger.missed(MEMBERS);
            missed.retain(|(change, _)| transition_of(&self.ledger, *change).is_some());
            missed
        };
        eventually_eq("every transition, in order", Vec::new(), missed).await;
        let end = jiff::Timestamp::now();
        let is_later = |due: &str| due.parse().is_ok_and(|due: jiff::Timestamp| due > end);
        // A document's events arrive in order, so once a later run is whole, the earlier ones have arrived too.
        let goes_on = |route: &str, size: usize| {
            let seen = self.seen.lock().unwrap();
            seen.runs.iter().any(|(run, events)| run.0 == route && is_later(&run.1) && events.len() >= size)
        };
        until("a further run of each schedule", async || goes_on("rounds", SHELVES) && goes_on("ticks", 1)).await;

        let seen = self.seen.lock().unwrap();
        ensure!(seen.wrong.is_empty(), "wrong transitions: {:.2000}", Value::from(seen.wrong.clone()).to_string());
        let runs = Vec::from_iter(seen.runs.iter().filter(|((_, due), _)| !is_later(due)));
        for ((route, due), events) in &runs {
            let keys = BTreeSet::from_iter(events.iter().map(|(key, _)| key));
            let expected = if route == "ticks" { 1 } else { SHELVES };
            ensure!([keys.len(), events.len()] == [expected; 2], "the run of `{route}` at {due} sent {events:?}");
            ensure!(due.ends_with("0.000Z") || due.ends_with("5.000Z"), "`{route}` has no run at {due}");
        }
        Ok(format!(
            "{} changes had the right transitions; {} scheduled runs were whole",
            self.ledger.written(),
            runs.len()
        ))
    }
}
