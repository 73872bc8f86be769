//! What waits in `debounce` and `timer` when the route, its collection or the state database changes.

use bson::doc;
use opgate_tests::{Opgate, opgate, output};

use super::{HOUR, Shop, apply, await_waiting, from_now};

#[tokio::test]
async fn a_new_state_database_loses_no_debounced_change() {
    let shop = Shop::open().await;
    let routes = "
  - {name: drafts, match: {namespace: $DB.drafts}, steps: [debounce: {period: 1h}], sinks: [rest: {url: $HOOK/drafts}]}
  - {name: timed, match: {namespace: $DB.drafts}, steps: [timer: {after: 1h}], sinks: [log]}";
    let config = shop.config("", routes);
    let opgate = Opgate::run(&config).await;
    shop.collection("drafts").insert_one(doc! {"_id": 1}).await.unwrap();
    await_waiting(&opgate, 0, 1).await;
    await_waiting(&opgate, 1, 1).await;

    let renamed = config
        .replace("name: timed", "name: later")
        .replace("after: 1h}], sinks: [log]", "after: 2h}], sinks: [rest: {url: 'http://localhost:1'}]");
    for edited in [renamed, config.replace("timer: {after", "debounce: {period"), config.replace("_state}", "_next}")] {
        opgate.write("opgate.yaml", &edited);
        let refused = opgate.cli(&["apply", "-c", "opgate.yaml"]).await;
        assert!(refused.code != 0 && refused.stderr.contains("timed: its timers (waiting: 1)"), "{refused:?}");
    }
    opgate.write("opgate.yaml", &config.replace("_state}", "_next}"));
    let said = opgate.cli(&["apply", "-c", "opgate.yaml", "--force"]).await.success().stdout;
    shop.await_ids("/drafts", &[1]).await;
    assert!(said.contains("timed: its timers (waiting: 1) stay behind") && !said.contains("debounced"), "{said}");
    shop.collection("drafts").insert_many([2, 3].map(|id| doc! {"_id": id})).await.unwrap();
    await_waiting(&opgate, 0, 2).await;
}

fn timed(shop: &Shop, conditions: &str, step: &str) -> String {
    let route = format!(
        "
  - name: bookings
    match: {{namespace: $DB.bookings, {conditions}}}
    backfill: true
    steps: [{step}]
    sinks: [rest: {{url: $HOOK/due}}]"
    );
    shop.config("", &route)
}

#[tokio::test]
async fn with_backfill_an_edit_gives_existing_documents_their_timers() {
    let shop = Shop::open().await;
    let booking = |id: i32| doc! {"_id": id, "open": id == 1, "at": from_now(HOUR)};
    shop.collection("bookings").insert_many([1, 2].map(booking)).await.unwrap();
    let opgate = Opgate::run(&timed(&shop, "query: {open: true}", "")).await;
    shop.await_ids("/due", &[1]).await;
    apply(&opgate, &timed(&shop, "query: {open: true}", "timer: {at: at}")).await;
    await_waiting(&opgate, 0, 1).await;
    apply(&opgate, &timed(&shop, "", "timer: {at: at}")).await;
    await_waiting(&opgate, 0, 2).await;
}

#[tokio::test]
async fn timers_survive_a_replaced_collection_and_a_seek_back_over_a_drop() {
    let shop = Shop::open().await;
    let bookings = shop.collection("bookings");
    let booking = |id: i32| doc! {"_id": id, "at": from_now(HOUR)};
    bookings.insert_one(booking(1)).await.unwrap();
    let opgate = Opgate::run(&timed(&shop, "", "timer: {at: at}")).await;
    await_waiting(&opgate, 0, 1).await;
    let since = jiff::Timestamp::now().to_string();
    bookings.drop().await.unwrap();
    await_waiting(&opgate, 0, 0).await;

    // `$out` is a rename, which brings documents with no event for any.
    let next = shop.collection("next");
    next.insert_many([2, 3].map(booking)).await.unwrap();
    next.aggregate([doc! {"$out": "bookings"}]).await.unwrap();
    await_waiting(&opgate, 0, 2).await;

    // Without `backfill`, nothing could set those timers again.
    apply(&opgate, &timed(&shop, "", "timer: {at: at}").replace("backfill: true", "backfill: false")).await;
    opgate.cli(&["seek", "shop", &since]).await.success();
    bookings.insert_one(doc! {"_id": 4, "at": from_now(0)}).await.unwrap();
    shop.await_ids("/due", &[4]).await;
    await_waiting(&opgate, 0, 2).await;
}

#[tokio::test]
async fn what_when_leaves_out_still_moves_a_date_and_deletes_no_item() {
    let set =
        |fields| format!("{{op: update, db: a, collection: b, key: {{_id: 1}}, changes: {{updated: {{{fields}}}}}}}");
    let date = |hour| format!("at: {{$date: '1970-01-01T0{hour}:00:00Z'}}");
    let (first, earlier, close) = (date(9), set(date(1)), set("open: false".to_owned()));
    let config = format!(
        "sources: {{s: {{uri: 'mongodb://localhost'}}}}
routes:
  - name: timed
    match: {{namespace: a.b, query: {{open: true}}, when: enter}}
    steps: [timer: {{at: at}}, transform: {{script: 'e => e.details.due'}}]
    sinks: [log]
  - name: items
    match: {{namespace: a.b, query: {{open: true}}, when: enter}}
    steps: [unwind: {{path: lines, as: line, id: '{{document.line.n}}'}}, transform: {{script: 'e => e.op'}}]
    sinks: [log]
tests:
  - name: only the enter is delivered
    events:
      [{{op: insert, db: a, collection: b, document: {{_id: 1, open: true, lines: [{{n: 1}}], {first}}}}}, {earlier}, wait: 2h,
       {close}]
    expect:
      timed/log: [body: '1970-01-01T01:00:00.000Z']
      items/log: [body: insert]"
    );
    let directory = tempfile::tempdir().unwrap();
    std::fs::write(directory.path().join("opgate.yaml"), config).unwrap();
    let mut command = opgate(&["test"]);
    command.current_dir(&directory);
    output(command).await.success();
}
