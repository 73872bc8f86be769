//! Today's build takes over from a release that was killed. Nothing is lost, and nothing is backfilled again.

use bson::doc;
use opgate_tests::{Nats, Opgate, Release, Reply, STAGES, eventually, eventually_eq, until};
use serde_json::Value;

use super::shop::{Shop, expect_counted};

const ROUTES: &str = "
  - name: steps
    match: {namespace: $DB.orders}
    backfill: true
    steps: [{transform: {script: 'event => event'}}]
    sinks: [{rest: {url: '$HOOK/steps'}}]
  - name: paused
    match: {namespace: $DB.orders, ops: [insert]}
    sinks: [{rest: {url: '$HOOK/paused'}}]
  - name: followed
    match: {namespace: $DB.orders, query: {status: open}, follow: true}
    sinks: [{rest: {url: '$HOOK/followed'}}]
  - name: counts
    match: {namespace: $DB.orders}
    backfill: true
    sinks:
      - stats: {name: documents, count: documents, dimensions: {region: region}}
      - stats: {name: events, count: events, dimensions: {region: region}}
  # A mirror is scanned again if the hash of its query, steps or index changes.
  - name: index
    match: {namespace: $DB.orders, query: {region: {$regex: '^(eu|us)$'}, _id: {$gte: 1}}}
    backfill: true
    steps: [{map: {script: 'doc => doc'}}]
    sinks: [{elastic: {url: '$SEARCH', index: '$DB.{document.region}', deletes: stateful}}]";

/// Added with `opgate apply`, so it is only in the stored config.
const REFUNDS: &str = "
  - {name: refunds, match: {namespace: $DB.refunds}, sinks: [{rest: {url: '$HOOK/refunds'}}]}";

#[tokio::test]
async fn all_that_killed_services_stored_is_taken_over() {
    for release in Release::all() {
        eprintln!("Upgrading from {}", release.commit);
        let (shop, nats) = (Shop::open().await, Nats::start().await);
        let letter = run_and_kill(&release, &shop, &nats).await;
        nats.restart(0).await;
        // Only the checkpoint leads to these. They need the stored locations, counts and followed ids too.
        shop.insert(13, "open", "us").await;
        shop.delete(2).await;
        shop.set(3, doc! {"region": "eu"}).await;
        shop.set(4, doc! {"note": "late"}).await;
        check_upgrade(&shop, &nats, &letter).await;
        shop.remove_indexes().await;
    }
}

/// Leaves one of everything that is stored, and gives the dead letter.
async fn run_and_kill(release: &Release, shop: &Shop, nats: &Nats) -> Value {
    for (id, status, region) in [(1, "open", "eu"), (2, "closed", "eu"), (3, "closed", "us")] {
        shop.insert(id, status, region).await;
    }
    let (binaries, stages) = (release.binaries(), STAGES.into_iter());
    let stages = stages.filter(|stage| binaries.join(format!("opgate-{stage}")).exists());
    let stages = Vec::from_iter(stages.map(|stage| (stage, Opgate::stage(stage, nats).release(release).spawn())));
    let control = Opgate::control(&shop.config(ROUTES), nats).release(release).start().await;
    shop.expect_delivered("/steps", "1 read; 2 read; 3 read").await;
    shop.expect_indexed("eu", &[1, 2]).await;
    expect_counted(&control, "counts/documents", [2, 1]).await;
    until("the end of the backfills", async || status(&control).await["sources"][0]["tailer"]["scans"][0].is_null())
        .await;

    control.write("applied.yaml", &shop.config(&format!("{ROUTES}{REFUNDS}")));
    control.cli(&["apply", "-c", "applied.yaml"]).await.success();
    shop.hook.reply_with(|request| Reply::status(if request.path == "/refunds" { 422 } else { 200 }));
    shop.collection("refunds").insert_one(doc! {"_id": 1, "amount": 9.5}).await.unwrap();
    let letter = eventually("a dead letter", async || dead_letters(&control).await.pop()).await;
    shop.hook.reply_with(|_| Reply::ok());

    shop.insert(4, "open", "us").await;
    shop.set(4, doc! {"status": "closed"}).await;
    shop.expect_delivered("/followed", "4 insert update").await;
    shop.expect_delivered("/paused", "4 insert").await;
    shop.expect_delivered("/steps", "1 read; 2 read; 3 read; 4 insert update").await;
    shop.expect_indexed("us", &[3, 4]).await;
    expect_counted(&control, "counts/events", [0, 2]).await;
    expect_counted(&control, "counts/documents", [2, 2]).await;
    until("empty queues", async || backlogs(&control).await.is_empty()).await;
    control.cli(&["pause", "paused"]).await.success();

    // From the last stage to the first, so that one insert stays in each kind of queue.
    let sinks = "steps/rest paused/rest followed/rest counts/documents counts/events index/elastic";
    let rounds = [
        ("publisher", 10, sinks.to_owned()),
        ("processor", 11, format!("steps index {sinks}")),
        ("router", 12, format!("shop steps index {sinks}")),
    ];
    for (killed, id, expected) in rounds {
        stages.iter().filter(|(name, _)| name.starts_with(killed)).for_each(|(_, stage)| stage.kill());
        shop.insert(id, "open", "us").await;
        eventually_eq("the queues with a backlog", expected, async || backlogs(&control).await).await;
    }
    // Dropping the tailer and control kills them.
    letter
}

async fn check_upgrade(shop: &Shop, nats: &Nats, letter: &Value) {
    let opgate = Opgate::new(&shop.config(ROUTES)).nats(nats).start().await;
    let backlog = "10 insert; 11 insert; 12 insert; 13 insert";
    shop.expect_delivered("/followed", &format!("4 insert update update; {backlog}")).await;
    shop.expect_indexed("us", &[4, 10, 11, 12, 13]).await;
    shop.expect_indexed("eu", &[1, 3]).await;
    expect_counted(&opgate, "counts/documents", [2, 5]).await;
    expect_counted(&opgate, "counts/events", [1, 7]).await;

    assert_eq!(status(&opgate).await["routes"][1]["paused"], true);
    assert_eq!(shop.delivered("/paused"), "4 insert");
    opgate.cli(&["resume", "paused"]).await.success();
    shop.expect_delivered("/paused", &format!("4 insert; {backlog}")).await;

    let letters = dead_letters(&opgate).await;
    assert_eq!(letters.len(), 1, "{letters:?}");
    for (field, value) in letter.as_object().unwrap() {
        assert_eq!(&letters[0][field], value, "the dead letter's `{field}`");
    }
    opgate.cli(&["dead-letters", "replay", letter["id"].as_str().unwrap()]).await.success();
    shop.expect_delivered("/refunds", "1 insert").await;
    let replayed = shop.hook.accepted().into_iter().find(|request| request.path == "/refunds").unwrap().json();
    assert_eq!((&replayed["id"], &replayed["document"]["amount"]), (&letter["event_id"], &9.5.into()));

    shop.delete(4).await;
    shop.expect_delivered("/followed", &format!("4 insert update update delete; {backlog}")).await;
    let orders = format!("1 read; 2 read delete; 3 read update; 4 insert update update delete; {backlog}");
    shop.expect_delivered("/steps", &orders).await;
    shop.expect_indexed("us", &[10, 11, 12, 13]).await;
    expect_counted(&opgate, "counts/documents", [2, 4]).await;
    expect_no_scan_or_gap(&opgate).await;
    opgate.cli(&["verify", "index"]).await.success();
}

#[tokio::test]
async fn the_data_directory_of_a_killed_run_is_taken_over() {
    for release in Release::all() {
        eprintln!("Upgrading from {}", release.commit);
        let (shop, data) = (Shop::open().await, tempfile::tempdir().unwrap());
        let route =
            "[{name: orders, match: {namespace: $DB.orders}, backfill: true, sinks: [{rest: {url: '$HOOK/'}}]}]";
        let run =
            || Opgate::new(&shop.config(&format!(" {route}"))).arg("--data-dir").arg(data.path().to_str().unwrap());
        shop.insert(1, "open", "eu").await;
        let old = run().release(&release).start().await;
        shop.expect_delivered("/", "1 read").await;
        let is_done = async || status(&old).await["sources"][0]["tailer"]["scans"][0].is_null();
        until("the end of the backfill", async || is_done().await && backlogs(&old).await.is_empty()).await;
        shop.hook.reply_with(|_| Reply::status(429));
        shop.insert(2, "open", "eu").await;
        until("a backlog", async || backlogs(&old).await == "orders/rest").await;
        old.kill();

        shop.insert(3, "open", "eu").await;
        shop.hook.reply_with(|_| Reply::ok());
        let new = run().start().await;
        shop.expect_delivered("/", "1 read; 2 insert; 3 insert").await;
        expect_no_scan_or_gap(&new).await;
    }
}

async fn expect_no_scan_or_gap(opgate: &Opgate) {
    until("a healthy status", async || status(opgate).await["healthy"] == true).await;
    let status = status(opgate).await;
    assert!(status["sources"][0]["tailer"]["scans"][0].is_null(), "{status}");
    assert!(!opgate.logs().contains("scan started"), "the upgrade started a scan");
    assert!(!status.to_string().contains(r#""gaps":[{"#), "{status}");
}

async fn status(opgate: &Opgate) -> Value {
    opgate.cli(&["status", "--json"]).await.success().json()
}

async fn dead_letters(opgate: &Opgate) -> Vec<Value> {
    opgate.cli(&["dead-letters", "list", "--json"]).await.success().json_lines()
}

/// The queues that hold events: the source's, then those of steps, then those of sinks.
async fn backlogs(opgate: &Opgate) -> String {
    let status = status(opgate).await;
    let name = |part: &Value| part["name"].as_str().unwrap().to_owned();
    let (source, routes) = (&status["sources"][0], status["routes"].as_array().unwrap());
    let mut queues = vec![(name(source), &source["router"])];
    queues.extend(routes.iter().map(|route| (name(route), &route["steps"])));
    for route in routes {
        let sinks = route["sinks"].as_array().unwrap();
        queues.extend(sinks.iter().map(|sink| (format!("{}/{}", name(route), name(sink)), &sink["publisher"])));
    }
    queues.retain(|(_, reader)| reader["queue_batches"].as_u64() > Some(0));
    Vec::from_iter(queues.into_iter().map(|(name, _)| name)).join(" ")
}
