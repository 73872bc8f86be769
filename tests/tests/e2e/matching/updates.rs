//! Judging an update whose document has been deleted or changed again since.

use bson::{Document, doc};
use futures::future::join_all;
use opgate_tests::{Mongo, eventually_eq, opgate, output};
use serde_json::json;

use super::backlog::{Backlog, READERS, ids};

const PAID: (&str, &str) = ("paid", "query: {status: paid}, changed: [status]");
const PAID_IN_EU: (&str, &str) = ("paid-in-eu", "query: {status: paid, region: eu}, changed: [status]");

fn orders(count: i32) -> impl Iterator<Item = Document> {
    (0..count).map(|id| doc! {"_id": id, "status": "new", "region": "eu"})
}

fn set(fields: Document) -> Document {
    doc! {"$set": fields}
}

#[tokio::test]
async fn payments_arrive_though_their_orders_are_gone() {
    let check = async |source| {
        let shop = Backlog::open(source, &[PAID], orders(51)).await;
        shop.behind(async |orders| {
            orders.update_one(doc! {"_id": 50}, set(doc! {"status": "cancelled"})).await.unwrap();
            orders.update_many(doc! {"status": "new"}, set(doc! {"status": "paid"})).await.unwrap();
            orders.delete_many(doc! {}).await.unwrap();
        })
        .await;
        let events = shop.events_until("paid", 49).await;
        assert_eq!(ids(&events), Vec::from_iter(0..50), "{source}");
        assert!(events.iter().all(|event| event["document"].is_null()), "{source}");
    };
    join_all([READERS[0], READERS[1], "documents: none"].map(check)).await;
}

#[tokio::test]
async fn post_images_are_used_from_the_moment_that_they_are_turned_on() {
    let shop = Backlog::open("", &[PAID_IN_EU], orders(3)).await;
    let pay_move_and_delete = async |id: i32| {
        shop.orders.update_one(doc! {"_id": id}, set(doc! {"status": "paid"})).await.unwrap();
        shop.orders.update_one(doc! {"_id": id}, set(doc! {"region": "us"})).await.unwrap();
        shop.orders.delete_one(doc! {"_id": id}).await.unwrap();
    };
    // Frozen, so that the stream that was opened without images reads on, and a look-up would find nothing.
    shop.opgate.freeze();
    shop.keep_images().await;
    pay_move_and_delete(0).await;
    shop.opgate.thaw();
    shop.events_until("paid-in-eu", 0).await;
    shop.behind(async |_| pay_move_and_delete(1).await).await;

    let events = shop.events_until("paid-in-eu", 1).await;
    let documents: Vec<_> = events.iter().map(|event| event["document"].clone()).collect();
    assert_eq!(documents, [0, 1].map(|id| json!({"_id": id, "status": "paid", "region": "eu"})));
    assert_eq!(undecided(&shop).await, [0]);
}

#[tokio::test]
async fn a_field_that_the_pipeline_computes_is_judged_as_computed() {
    let stages = "[{$set: {'fullDocument.status': {$toUpper: '$fullDocument.status'}}}]";
    let check = async |pipeline: String| {
        let routes = [("paid", "query: {status: PAID}"), ("open", "query: {status: {$nin: [PAID, DRAFT]}}")];
        let with_log = orders(4).map(|order| doc! {"_id": order.get("_id"), "status": "new", "log": vec![0; 20]});
        let shop = Backlog::open(&pipeline, &routes, with_log).await;
        shop.behind(async |orders| {
            let pay_and_log = doc! {"$set": {"status": "paid"}, "$push": {"log": 1}};
            orders.update_one(doc! {"_id": 0}, pay_and_log).await.unwrap();
            for (id, status) in [(1, "draft"), (1, "Draft"), (2, "paid"), (3, "sent")] {
                orders.update_one(doc! {"_id": id}, set(doc! {"status": status})).await.unwrap();
            }
        })
        .await;
        assert_eq!(ids(&shop.events_until("paid", 2).await), [0, 2], "{pipeline}");
        assert_eq!(ids(&shop.events_until("open", 3).await), [3], "{pipeline}");
        // The first draft was looked up after the second, and its changes do not show what the pipeline made of it.
        eventually_eq("the counts", vec![1, 1], async || undecided(&shop).await).await;
    };
    join_all(
        [format!("pipeline: {{stream: {stages}}}"), format!("pipeline: {{script: \"() => {stages}\"}}")].map(check),
    )
    .await;
}

async fn undecided(shop: &Backlog) -> Vec<u64> {
    let status = shop.opgate.cli(&["status", "--json"]).await.json();
    status["routes"].as_array().unwrap().iter().map(|route| route["undecided_updates"].as_u64().unwrap()).collect()
}

#[tokio::test]
async fn an_update_that_nothing_decides_is_counted() {
    let check = async |reader| {
        let shop = Backlog::open(reader, &[PAID, PAID_IN_EU], orders(1106)).await;
        shop.behind(async |orders| {
            orders.update_many(doc! {"_id": {"$lt": 5}}, set(doc! {"status": "paid"})).await.unwrap();
            // Enough that the changes below come in a later batch.
            orders.update_many(doc! {}, set(doc! {"note": "x"})).await.unwrap();
            orders.delete_one(doc! {"_id": 0}).await.unwrap();
            for region in ["us", "uk"] {
                orders.update_one(doc! {"_id": 1}, set(doc! {"region": region})).await.unwrap();
            }
            orders.replace_one(doc! {"_id": 2}, doc! {"region": "us"}).await.unwrap();
            // These are decided: 3 changes again only in what its payment set, and 5 is never paid.
            orders.update_one(doc! {"_id": 3}, set(doc! {"status": "sent"})).await.unwrap();
            orders.update_one(doc! {"_id": 5}, set(doc! {"status": "cancelled"})).await.unwrap();
            orders.delete_one(doc! {"_id": 5}).await.unwrap();
            orders.update_one(doc! {"_id": 6}, set(doc! {"status": "paid"})).await.unwrap();
        })
        .await;
        assert_eq!(ids(&shop.events_until("paid", 6).await), [0, 1, 2, 3, 4, 6]);
        assert_eq!(ids(&shop.events_until("paid-in-eu", 6).await), [3, 4, 6]);
        eventually_eq("the counts", vec![0, 3], async || undecided(&shop).await).await;
        assert_eq!(shop.opgate.metric("opgate_undecided_updates_total", &["paid-in-eu"]).await, 3.0);
        assert_eq!(shop.opgate.logs().matches("an update may have been missed").count(), 1);

        // The count outlives a restart, and a change that comes after the look-up adds nothing to it.
        shop.behind(async |_| {}).await;
        for id in [7, 8] {
            shop.orders.update_one(doc! {"_id": id}, set(doc! {"status": "paid"})).await.unwrap();
            shop.events_until("paid-in-eu", id).await;
            shop.orders.update_one(doc! {"_id": id}, set(doc! {"region": "us"})).await.unwrap();
        }
        shop.behind(async |_| {}).await;
        let text = shop.opgate.cli(&["status"]).await.stdout;
        assert!(text.contains("route paid-in-eu: 3 updates") && !text.contains("route paid:"), "{text}");
    };
    join_all(READERS.map(check)).await;
}

#[tokio::test]
async fn validate_warns_of_each_route_that_can_miss_an_update() {
    let mongo = Mongo::shared().await;
    let db = mongo.database();
    db.run_command(doc! {"create": "kept", "changeStreamPreAndPostImages": {"enabled": true}}).await.unwrap();
    for collection in ["orders", "kept"] {
        db.collection(collection).insert_many(orders(1)).await.unwrap();
    }
    let both = "query: {status: paid, region: eu}";
    let routes = [
        ("exposed", "stream", "orders", both),
        ("wildcard", "stream", "*", both),
        ("with-images", "stream", "kept", both),
        ("own-changes", "stream", "orders", PAID.1),
        ("no-query", "stream", "orders", "changed: [status]"),
        ("from-oplog", "oplog", "kept", both),
    ];
    let uri = mongo.uri();
    let mut config = format!("sources: {{stream: {{uri: '{uri}'}}, oplog: {{uri: '{uri}', read: oplog}}}}\nroutes:\n");
    for (name, source, collection, conditions) in routes {
        let matcher = format!("{{namespace: '{}.{collection}', ops: [update], {conditions}}}", db.name());
        config += &format!("  - {{name: {name}, source: {source}, match: {matcher}, sinks: [{{log: {{}}}}]}}\n");
    }
    let directory = tempfile::tempdir().unwrap();
    std::fs::write(directory.path().join("opgate.yaml"), config).unwrap();
    let mut validate = opgate(&["validate", "--connect"]);
    validate.current_dir(&directory);
    let stderr = output(validate).await.success().stderr;

    let warnings: Vec<_> =
        stderr.lines().filter(|line| line.starts_with("warning:") && line.contains("can miss")).collect();
    let warned: Vec<_> = warnings.iter().map(|line| line.split('`').nth(1).unwrap()).collect();
    assert_eq!(warned, ["exposed", "wildcard", "from-oplog"], "{stderr}");
    assert!(warnings[2].contains("`read: oplog` has no post-images"), "{stderr}");
    let cure =
        format!(r#"db.getSiblingDB("{}").runCommand({{collMod: "orders", changeStreamPreAndPostImages"#, db.name());
    assert_eq!((stderr.matches(&cure).count(), stderr.matches("collMod").count()), (2, 2), "{stderr}");
}
