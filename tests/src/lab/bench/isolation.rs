//! The latency of a healthy route beside each kind of trouble.

use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use bson::{Document, doc};
use opgate_tests::{Opgate, Reply, Webhook};
use tokio::task::JoinSet;

use super::backlog::{Backlog, MARK, text};
use super::latency::{WRITES_A_SECOND, percentiles, write_steadily};
use super::receiver::Receiver;
use super::report::Bound::{AtLeast, AtMost};
use super::report::{Report, median};
use super::{Rig, Scenario};

const WARM_UP: u32 = 2 * WRITES_A_SECOND;
const COUNTED: u32 = 6 * WRITES_A_SECOND;
/// After the last write. A change that has not arrived by then counts with its delay so far.
const LAST_WAIT: Duration = Duration::from_secs(3);

/// In the texts, `DB` is the database, `URL` the endpoint, and `DOWN` an address that refuses connections.
#[derive(Clone, Copy)]
struct Trouble {
    name: &'static str,
    /// The options of the healthy route's `rest` sink.
    own_sink: &'static str,
    /// The keys of a second route. The troubled changes go to it if there is one, and otherwise to the healthy route.
    other_route: &'static str,
    /// The endpoint's status for a troubled change, and its delay in milliseconds.
    reply: (u16, u64),
    /// Troubled changes a second, how many documents they take turns on, and each document's size.
    rate: u32,
    documents: u32,
    kilobytes: u32,
}

const NONE: Trouble = Trouble {
    name: "No trouble",
    own_sink: "url: 'URL'",
    other_route: "",
    reply: (200, 0),
    rate: 0,
    documents: u32::MAX,
    kilobytes: 1,
};

const fn beside(name: &'static str, rate: u32, other_route: &'static str) -> Trouble {
    Trouble { name, rate, other_route, ..NONE }
}

const TROUBLES: [Trouble; 10] = [
    NONE,
    Trouble {
        name: "Bad documents in its own sink",
        reply: (500, 0),
        rate: 100,
        documents: 100,
        kilobytes: 20,
        ..NONE
    },
    Trouble {
        name: "A busy document on a slow endpoint",
        reply: (200, 200),
        rate: 100,
        documents: 1,
        kilobytes: 40,
        ..NONE
    },
    Trouble {
        name: "A host that is down under `target`",
        own_sink: r#"target: {script: 'e => ({url: e.document.n ? "DOWN" : "URL"})', allow_hosts: [127.0.0.1]}"#,
        rate: 100,
        kilobytes: 20,
        ..NONE
    },
    Trouble {
        kilobytes: 20,
        ..beside(
            "Another sink down, with a full queue and `when_full: skip`",
            100,
            "match: {namespace: DB.other}, sinks: [rest: {url: 'DOWN', max_queue_size: 1MiB, when_full: skip}]",
        )
    },
    Trouble {
        kilobytes: 5,
        ..beside(
            "A broken script filling its dead letters",
            100,
            "match: {namespace: DB.other}, steps: [map: {script: 'doc => doc.missing.field'}], sinks: [rest: {url: 'URL'}]",
        )
    },
    beside(
        "A `match.script` at its time limit",
        20,
        "match: {namespace: DB.other, script: 'e => { for (;;) {} }'}, sinks: [rest: {url: 'URL'}]",
    ),
    beside(
        "A script stuck in a built-in",
        20,
        "match: {namespace: DB.other}, steps: [map: {script: 'doc => { const a = []; a[2e9] = 1; a.sort() }'}], \
         sinks: [rest: {url: 'URL'}]",
    ),
    beside(
        "A slow regex",
        20,
        "match: {namespace: DB.other, query: {word: {$regex: '^(a+)+$'}}}, sinks: [rest: {url: 'URL'}]",
    ),
    beside(
        "A slow `lookup`",
        20,
        "match: {namespace: DB.other}, steps: [lookup: {from: slow, local_field: word, foreign_field: word, as: found}], \
         sinks: [rest: {url: 'URL'}]",
    ),
];

pub async fn run(rig: &Rig, report: &mut Report) -> Result<()> {
    if !rig.wants(Scenario::Isolation) {
        return Ok(());
    }
    let mut rows = Vec::new();
    for trouble in TROUBLES.into_iter().filter(|trouble| rig.admits(&format!("Opgate, {}", trouble.name))) {
        let mut runs = Vec::new();
        for round in 1..=rig.options.large_rounds {
            let run @ [p50, p99, count] = measure(rig, trouble).await?;
            eprintln!("Round {round}: {}: p50 {p50:.1} ms, p99 {p99:.1} ms, {count} of {COUNTED}", trouble.name);
            runs.push(run);
        }
        let medians: Vec<_> = (0..3).map(|column| median(runs.iter().map(|run| run[column]))).collect();
        rows.push((trouble.name.to_owned(), medians));
    }
    let worst = |column: usize, of: fn(f64, f64) -> f64| rows.iter().map(|row| row.1[column]).fold(f64::NAN, of);
    report.target("A healthy route beside trouble, the highest p99, ms", worst(1, f64::max), AtMost(250.0));
    report.target("The same, the fewest changes delivered", worst(2, f64::min), AtLeast(COUNTED.into()));
    let title = format!("A healthy route at {WRITES_A_SECOND} changes/s, medians of {}", rig.options.large_rounds);
    report.table(&title, &["p50 ms", "p99 ms", &format!("Delivered, of {COUNTED}")], rows);
    Ok(())
}

/// The healthy changes' median and 99th percentile in milliseconds, and how many arrived.
async fn measure(rig: &Rig, trouble: Trouble) -> Result<[f64; 3]> {
    let (backlog, receiver) = (Backlog::empty(&rig.mongo).await?, Receiver::start(WARM_UP + COUNTED).await?);
    create_slow_view(&backlog).await?;
    let (endpoint, down, got_through) = (Webhook::start().await, Webhook::start().await, Arc::new(AtomicU32::new(0)));
    down.close();
    endpoint.stop_recording();
    let (tally, counter, (status, delay)) = (receiver.tally.clone(), got_through.clone(), trouble.reply);
    endpoint.reply_with(move |request| {
        if memchr::memchr(MARK, &request.body).is_some() {
            tally.scan(&request.body);
            return Reply::ok();
        }
        counter.fetch_add((status == 200).into(), Relaxed);
        Reply::status(status).after(Duration::from_millis(delay))
    });
    let mut routes =
        format!("  - {{name: orders, match: {{namespace: DB.orders}}, sinks: [rest: {{{}}}]}}\n", trouble.own_sink);
    if !trouble.other_route.is_empty() {
        routes += &format!("  - {{name: other, {}}}\n", trouble.other_route);
    }
    let routes =
        routes.replace("DB", backlog.database.name()).replace("URL", &endpoint.url()).replace("DOWN", &down.url());
    let sources = format!("sources: {{shop: {{uri: '{}'}}}}", rig.mongo.uri());
    let opgate = Opgate::run(&format!("{sources}\nbus: {{max_dead_letter_size: 1MiB}}\nroutes:\n{routes}")).await;

    let collection = backlog.database.collection(if trouble.other_route.is_empty() { "orders" } else { "other" });
    let (sent, troubled) =
        tokio::try_join!(write_steadily(&backlog, WARM_UP + COUNTED), write_trouble(collection, trouble))?;
    let deadline = Instant::now() + LAST_WAIT;
    while receiver.tally.get().distinct < WARM_UP + COUNTED && Instant::now() < deadline {
        tokio::time::sleep(Duration::from_millis(10)).await;
    }
    let (ended, arrivals) = (Instant::now(), receiver.tally.get().arrivals[WARM_UP as usize..].to_vec());
    ensure!(opgate.status().is_none(), "{}: Opgate ended: {}", trouble.name, opgate.logs());
    ensure!(got_through.load(Relaxed) <= troubled / 2, "{}: most troubled changes were delivered", trouble.name);
    drop(opgate);
    receiver.check()?;
    backlog.database.drop().await?;

    let delays = arrivals.iter().zip(&sent[WARM_UP as usize..]).map(|(arrived, sent)| arrived.unwrap_or(ended) - *sent);
    let [p50, p99] = percentiles(delays);
    Ok([p50, p99, arrivals.iter().flatten().count() as f64])
}

/// Writes on schedule for as long as the healthy changes last, and returns the number of writes.
async fn write_trouble(collection: mongodb::Collection<Document>, trouble: Trouble) -> Result<u32> {
    let count = trouble.rate * (WARM_UP + COUNTED) / WRITES_A_SECOND;
    let (mut ticks, mut writes) = (tokio::time::interval(Duration::from_secs(1) / trouble.rate.max(1)), JoinSet::new());
    for n in 1..=count {
        let parts = trouble.kilobytes * 1000 / text(0).len() as u32;
        let filler: String = (0..parts).map(|part| text(n * parts + part)).collect();
        let id = doc! {"_id": format!("troubled{}", n % trouble.documents)};
        let (collection, document) =
            (collection.clone(), doc! {"n": n, "word": "a".repeat(40) + "!", "filler": filler});
        ticks.tick().await;
        writes.spawn(async move { collection.replace_one(id, document).upsert(true).await });
    }
    writes.join_all().await.into_iter().try_for_each(|write| write.map(drop))?;
    Ok(count)
}

/// Any query of the view `slow` takes ten seconds, and no CPU.
async fn create_slow_view(backlog: &Backlog) -> Result<()> {
    backlog.database.collection("one").insert_one(doc! {}).await?;
    let sleep = doc! {"$function": {"body": "function() { sleep(10000); return '' }", "args": [], "lang": "js"}};
    let view = backlog.database.create_collection("slow").view_on("one".to_owned());
    Ok(view.pipeline([doc! {"$set": {"word": sleep}}]).await?)
}
