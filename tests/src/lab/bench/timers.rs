//! The memory of many waiting timers, and how late timers fire under a steady load.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use anyhow::Result;
use bson::{DateTime, Document, doc};
use mongodb::Collection;
use opgate_tests::{Opgate, Reply, Webhook, within};

use super::latency::percentiles;
use super::report::Bound::AtMost;
use super::report::Report;
use super::{Rig, Scenario};

const TIMERS_A_SECOND: u32 = 1000;
/// Milliseconds in which the timers that are to fire are written and set.
const LEAD: i64 = 10_000;
const LONGEST_WAIT: Duration = Duration::from_secs(1800);
const MEGABYTE: f64 = 1e6;

pub async fn run(rig: &Rig, report: &mut Report) -> Result<()> {
    if !rig.wants(Scenario::Timers) {
        return Ok(());
    }
    let (database, hook, delays) = (rig.mongo.database(), Webhook::start().await, Arc::new(Mutex::new(Vec::new())));
    let seen = delays.clone();
    hook.stop_recording();
    hook.reply_with(move |request| {
        let now = DateTime::now().timestamp_millis();
        for event in request.events() {
            let due = DateTime::parse_rfc3339_str(event["details"]["due"].as_str().unwrap()).unwrap();
            seen.lock().unwrap().push(Duration::from_millis((now - due.timestamp_millis()).max(0) as u64));
        }
        Reply::ok()
    });
    let (name, bookings) = (database.name(), database.collection("bookings"));
    let opgate = Opgate::run(&format!(
        "sources: {{shop: {{uri: '{}'}}}}
state: {{database: {name}_state}}
routes:
  - name: reminders
    match: {{namespace: {name}.bookings}}
    steps: [timer: {{at: at}}]
    sinks: [rest: {{url: '{}', batch: {{max_events: 500}}}}]",
        rig.mongo.uri(),
        hook.url()
    ))
    .await;

    // The first few fill the buffers that any backlog would.
    let (many, next_year) = (rig.options.documents * 5, DateTime::now().timestamp_millis() + 365 * 86_400_000);
    let few = many / 20;
    let mut memory = Vec::new();
    for ids in [0..few, few..few + many] {
        let count = ids.end;
        eprintln!("Setting {} timers", ids.len());
        insert(&bookings, ids, |id| next_year + i64::from(id)).await?;
        let waiting =
            async || opgate.cli(&["status", "--json"]).await.json()["routes"][0]["steps"]["waiting_documents"] == count;
        within(LONGEST_WAIT, "the timers to be set", async || waiting().await.then_some(())).await;
        memory.push(opgate.memory() as f64 / MEGABYTE);
    }

    let (first, count) = (few + many, rig.options.seconds * 5 * TIMERS_A_SECOND);
    let start = DateTime::now().timestamp_millis() + LEAD + i64::from(count / 10);
    insert(&bookings, first..first + count, |id| start + i64::from(id - first) * 1000 / i64::from(TIMERS_A_SECOND))
        .await?;
    within(LONGEST_WAIT, "the timers to fire", async || (delays.lock().unwrap().len() >= count as usize).then_some(()))
        .await;
    let delays = std::mem::take(&mut *delays.lock().unwrap());
    let latest = delays.iter().max().map_or(f64::NAN, |delay| delay.as_secs_f64() * 1e3);
    let [median, high] = percentiles(delays.into_iter());

    let rows = [(format!("{few} waiting"), vec![memory[0]]), (format!("{many} more"), vec![memory[1]])];
    report.table("Memory with waiting timers", &["MB"], rows);
    let rows = [(format!("{count} timers"), vec![median, high, latest])];
    report.table("Timers at 1,000 a second: from due to webhook", &["Median ms", "p99 ms", "Latest ms"], rows);
    report.target(&format!("MB added by {many} waiting timers"), memory[1] - memory[0], AtMost(30.0));
    report.target("Lateness of timers at 1,000 a second, the latest, in ms", latest, AtMost(1000.0));
    drop(opgate);
    rig.mongo.client().database(&format!("{name}_state")).drop().await?;
    Ok(database.drop().await?)
}

async fn insert(bookings: &Collection<Document>, ids: std::ops::Range<u32>, at: impl Fn(u32) -> i64) -> Result<()> {
    for first in ids.clone().step_by(1000) {
        let booking = |id| doc! {"_id": i64::from(id), "at": DateTime::from_millis(at(id))};
        bookings.insert_many((first..ids.end.min(first + 1000)).map(booking)).await?;
    }
    Ok(())
}
