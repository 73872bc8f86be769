//! `unwind`: an index and a webhook follow the items of an array.

use std::{collections::BTreeMap, process::Command, time::Duration};

use bson::{Document, doc};
use fastrand::Rng;
use futures::TryStreamExt;
use opgate_tests::{Opgate, Reply, Webhook, eventually, eventually_eq, http, programs};
use serde_json::{Value, json};

use super::{Shop, apply, dead_letter, dead_letters, held::held, sorted};

fn route(query: &str, sinks: &str) -> String {
    format!(
        "{{name: products, backfill: true, match: {{namespace: DB.products, query: {query}}}, sinks: [{sinks}], \
         steps: [unwind: {{path: variants, as: variant, id: '{{document.variant.sku}}', parent_id: product}}]}}"
    )
}

fn product(id: i32, skus: &[&str]) -> Document {
    doc! {"_id": id, "listed": true, "variants": Vec::from_iter(skus.iter().map(|sku| doc! {"sku": *sku}))}
}

impl Shop {
    async fn edit(&self, id: i32, operator: &str, sku: &str) {
        let update = doc! {operator: {"variants": {"sku": sku}}};
        self.collection("products").update_one(doc! {"_id": id}, update).await.unwrap();
    }

    /// Each listed variant by its id, according to MongoDB.
    async fn variants(&self) -> Vec<(String, Value)> {
        let stages = [
            doc! {"$match": {"listed": true}},
            doc! {"$unwind": "$variants"},
            doc! {"$set": {"variant": "$variants", "product": "$_id"}},
            doc! {"$unset": ["_id", "variants"]},
        ];
        let rows: Vec<_> = self.collection("products").aggregate(stages).await.unwrap().try_collect().await.unwrap();
        sorted(rows.iter().map(|row| json!(row)).map(|row| (row["variant"]["sku"].as_str().unwrap().to_owned(), row)))
    }

    async fn holds_variants(&self) {
        let expected = self.variants().await;
        eventually_eq("the index to equal the aggregation", expected, async || self.copies("products").await).await;
    }
}

/// What a receiver holds that stores each event's document under its key.
fn received(hook: &Webhook) -> Vec<(String, Value)> {
    let mut held = BTreeMap::new();
    for mut event in hook.events().into_iter().filter(|event| !event["key"].is_null()) {
        let id = event["key"]["_id"].as_str().unwrap().to_owned();
        match event["document"].as_object_mut() {
            Some(document) => {
                assert_eq!(document.remove("_id"), Some(json!(id)));
                held.insert(id, json!(document))
            }
            None => held.remove(&id),
        };
    }
    sorted(held)
}

fn deletes(hook: &Webhook) -> Vec<String> {
    let deletes = hook.events().into_iter().filter(|event| event["op"] == "delete");
    let mut ids: Vec<_> = deletes.map(|event| event["key"]["_id"].as_str().unwrap().to_owned()).collect();
    ids.sort();
    ids
}

#[tokio::test]
async fn items_come_go_and_move_and_duplicates_are_dead_letters() {
    let (shop, hook, alone) = (Shop::new().await, Webhook::start().await, Webhook::start().await);
    let rest = |hook: &Webhook| format!("rest: {{url: '{}'}}", hook.url());
    let mirrored = route("{listed: true}", &format!("elastic: {{url: URL, on_drop: delete}}, {}", rest(&hook)));
    let unmirrored = route("{listed: true}", &rest(&alone)).replace("name: products", "name: alone");
    shop.insert("products", [product(1, &["a", "b", "c"]), product(2, &["d"]), product(3, &[])]).await;
    let opgate = shop.run(&[&mirrored, &unmirrored]).await;
    let converges = async || {
        shop.holds_variants().await;
        let expected = shop.variants().await;
        eventually_eq("the webhooks", [expected.clone(), expected], async || [received(&hook), received(&alone)]).await;
    };
    converges().await;

    // The new parent first, and then the old one writes the item once more.
    shop.edit(2, "$push", "a").await;
    hook.wait_events(6).await;
    shop.set("products", 1, doc! {"price": 2}).await;
    hook.wait_events(9).await;
    shop.edit(1, "$pull", "a").await;
    converges().await;
    assert!(deletes(&hook).is_empty());
    shop.edit(1, "$pull", "b").await;
    converges().await;
    shop.edit(3, "$push", "b").await;
    shop.set("products", 2, doc! {"listed": false}).await;
    shop.delete("products", 1).await;
    converges().await;
    assert_eq!([deletes(&hook), deletes(&alone)], [["a", "b", "c", "d"]; 2]);

    let is_explained = async || {
        let lines = opgate.cli(&["explain", &shop.named("DB.products"), "3", "--json"]).await.success().json_lines();
        let at_index = &lines.iter().find(|line| line["op"] == "update").unwrap()["routes"][0]["sinks"][0];
        json!([at_index["would_send"][0]["id"], at_index["state"]])
    };
    eventually_eq("the explanation", json!(["b", "delivered"]), is_explained).await;

    // Within one parent. Its earlier item stays, in a verify and a sweep too.
    shop.set("products", 3, doc! {"variants": [{"sku": "e"}, {"sku": "e"}]}).await;
    let count = async || dead_letters(&opgate).await.len();
    eventually_eq("a letter in each route", 2, count).await;
    assert!(dead_letters(&opgate).await[0].to_string().contains("have the same id"));
    let report = opgate.cli(&["verify", "products", "--repair"]).await;
    assert!(report.code == 1 && report.stdout.contains("0 extra"), "{report:?}");
    opgate.cli(&["backfill", "products"]).await.success();
    opgate.wait_for_log("swept the index").await;
    assert_eq!(shop.copies("products").await[0].0, "b");
    opgate.cli(&["dead-letters", "discard", "--cause", "same id"]).await.success();
    shop.set("products", 3, doc! {"variants": [{"sku": "e"}]}).await;
    converges().await;

    // In two parents.
    shop.insert("products", [product(4, &["e"])]).await;
    eventually_eq("a letter in each route", 2, count).await;
    assert!(dead_letters(&opgate).await[0].to_string().contains("another document's item"));
    shop.delete("products", 4).await;
    converges().await;

    shop.insert("next", [product(3, &["f"])]).await;
    let rename = doc! {"renameCollection": shop.named("DB.next"), "to": shop.named("DB.products"), "dropTarget": true};
    shop.db.client().database("admin").run_command(rename).await.unwrap();
    shop.holds_variants().await;
    shop.collection("products").drop().await.unwrap();
    eventually_eq("the index to be deleted", 0, async || shop.indexes("DB.products").await.len()).await;
    // The dropped parent of this item is still on record.
    shop.insert("products", [product(5, &["f", "g"])]).await;
    shop.holds_variants().await;
    shop.edit(5, "$pull", "f").await;
    shop.holds_variants().await;
}

#[tokio::test]
async fn items_are_verified_repaired_replayed_reindexed_and_swept() {
    let (shop, hook) = (Shop::new().await, Webhook::start().await);
    let sinks = format!("elastic: {{url: URL}}, rest: {{url: '{}'}}", hook.url());
    shop.insert("products", (0..10).map(|id| product(id, &[&format!("{id}"), &format!("{id}b")]))).await;
    shop.set("products", 0, doc! {"price": 1}).await;
    let opgate = shop.run(&[&route("{listed: true}", &sinks)]).await;
    shop.holds_variants().await;

    shop.request("DELETE", "DB.products/_doc/1b", Value::Null).await;
    for id in ["2b", "stray"] {
        shop.request("PUT", &format!("DB.products/_doc/{id}"), json!({"listed": true})).await;
    }
    let report = opgate.cli(&["verify", "products"]).await;
    assert!(report.stdout.contains("20 documents checked; 1 missing, 1 stale, 1 extra"), "{report:?}");
    opgate.cli(&["verify", "products", "--repair"]).await.success();
    // This item's id is also the text of its parent's `_id`.
    shop.edit(3, "$pull", "3").await;
    shop.holds_variants().await;

    // The index refuses both items. A replay reads their parent again.
    shop.set("products", 4, doc! {"price": "free"}).await;
    eventually_eq("a letter for each item", 2, async || dead_letters(&opgate).await.len()).await;
    let copies = async || shop.copies("products").await;
    shop.set("products", 4, doc! {"price": 4}).await;
    shop.holds_variants().await;
    let (expected, version) =
        (copies().await, async || shop.request("GET", "DB.products/_doc/4b", Value::Null).await["_seq_no"].take());
    let before = version().await;
    opgate.cli(&["dead-letters", "replay", "--route", "products"]).await.success();
    eventually("the item to be written again", async || (version().await != before).then_some(())).await;
    assert_eq!(copies().await, expected);

    // The webhook has a queue of its own, and must have had the earlier delete before it refuses any.
    eventually_eq("the webhook", shop.variants().await, async || received(&hook)).await;
    hook.reply_with(|request| Reply::status(if request.json()["op"] == "delete" { 400 } else { 200 }));
    shop.edit(5, "$pull", "5b").await;
    assert!(dead_letter(&opgate).await.to_string().contains("5b"));
    hook.reply_with(|_| Reply::ok());
    opgate.cli(&["dead-letters", "replay", "--route", "products", "--rerun"]).await.success();
    eventually_eq("the webhook", shop.variants().await, async || received(&hook)).await;

    opgate.cli(&["reindex", "products"]).await.success();
    shop.holds_variants().await;

    // A wrong query must not empty the index.
    apply(&opgate, &shop.config("", &[&route("{lsited: true}", &sinks)])).await;
    held(&opgate, 0, 18).await;
    assert_eq!(copies().await.len(), 18);
    apply(&opgate, &shop.config("", &[&route("{listed: true, _id: {$lt: 8}}", &sinks)])).await;
    eventually_eq("the sweep", 14, async || copies().await.len()).await;
}

#[tokio::test]
async fn a_route_that_takes_no_reads_gets_the_delete_of_an_item_whose_former_parent_was_dropped() {
    let (shop, hook) = (Shop::new().await, Webhook::start().await);
    let route = route("{listed: true}, ops: [insert, update, delete]", &format!("rest: {{url: '{}'}}", hook.url()));
    let _running = shop.run(&[&route.replace("backfill: true, ", "")]).await;
    shop.insert("products", [product(1, &["a"])]).await;
    hook.wait_events(1).await;
    shop.collection("products").drop().await.unwrap();
    shop.insert("products", [product(2, &["a"])]).await;
    shop.delete("products", 2).await;
    let ops = async || json!(Vec::from_iter(hook.events().iter().map(|event| &event["op"])));
    eventually_eq("the events", json!(["insert", "insert", "delete"]), ops).await;
}

#[tokio::test]
async fn the_items_of_a_joined_array_follow_the_other_collection() {
    let shop = Shop::new().await;
    shop.insert("products", [doc! {"_id": 1}, doc! {"_id": 2}]).await;
    shop.insert("offers", [("a", 1), ("b", 1)].map(|(id, of)| doc! {"_id": id, "of": of})).await;
    let route = "{name: offers, backfill: true, match: {namespace: DB.products}, sinks: [elastic: {url: URL}], steps: [
        join: {from: offers, foreign_field: of, as: offer, many: true, fields: [_id]},
        unwind: {path: offer, id: '{document.offer._id}', parent_id: product}]}";
    let _running = shop.run(&[route]).await;
    let row = |id: &str, product: i32| json!({"offer": {"_id": id}, "product": product});
    shop.holds("products", json!({"a": row("a", 1), "b": row("b", 1)})).await;
    shop.set("offers", "a", doc! {"of": 2}).await;
    shop.delete("offers", "b").await;
    shop.holds("products", json!({"a": row("a", 2)})).await;
}

const PRODUCTS: i32 = 12;

#[tokio::test]
async fn random_moves_and_crashes_end_equal_to_an_aggregation() {
    tokio::join!(random_run("read: change_stream", 1), random_run("read: oplog", 2));
}

async fn random_run(source: &str, seed: u64) {
    let (shop, hook, mut random) = (Shop::new().await, Webhook::start().await, Rng::with_seed(seed));
    shop.insert("products", (0..PRODUCTS).map(|id| product(id, &[&format!("{id}a"), &format!("{id}b")]))).await;
    let others = "mongo: {uri: 'URI', collection: DB.copy, mode: mirror}, \
                  stats: {count: documents, dimensions: {sku: variant.sku}, sizes: 1d}";
    let sinks = format!("elastic: {{url: URL}}, rest: {{url: '{}'}}, {others}", hook.url());
    let opgate = Opgate::run(&shop.config(source, &[&route("{listed: true}", &sinks)])).await;
    for round in 0..4 {
        // A later write could repair a mistake, so each round is short and is checked.
        let crash_at = (round % 2 == 0).then(|| random.usize(20..35));
        for count in 0..40 {
            random_write(&shop, &mut random).await;
            if crash_at == Some(count) {
                opgate.kill();
            }
            tokio::time::sleep(Duration::from_millis(random.u64(..10))).await;
        }
        if crash_at.is_some() {
            opgate.restart().await;
        }
        shop.holds_variants().await;
        let expected = shop.variants().await;
        eventually_eq("the webhook", expected.clone(), async || received(&hook)).await;
        eventually_eq("the copy", expected.clone(), async || copied(&shop).await).await;
        let skus = Vec::from_iter(expected.into_iter().map(|(sku, _)| sku));
        eventually_eq("the counts", skus, async || counted(&opgate).await).await;
    }
    opgate.cli(&["verify", "products"]).await.success();
}

#[tokio::test]
async fn an_item_that_a_repeated_update_no_longer_finds_is_not_counted() {
    let shop = Shop::new().await;
    shop.insert("products", [product(1, &["a", "b"])]).await;
    let stats = "stats: {count: documents, dimensions: {sku: variant.sku}, sizes: 1d}";
    let opgate = Opgate::run(&shop.config("read: oplog", &[&route("{listed: true}", stats)])).await;
    let counts = async |skus: &[&str]| {
        let skus = Vec::from_iter(skus.iter().map(ToString::to_string));
        eventually_eq("the counts", skus, async || counted(&opgate).await).await;
    };
    counts(&["a", "b"]).await;
    let (data, saved) = (opgate.directory().join("opgate-data"), opgate.directory().join("saved"));
    opgate.stop().await;
    programs::run(Command::new("cp").arg("-a").args([&data, &saved]));
    opgate.restart().await;
    shop.set("products", 1, doc! {"price": 1}).await;
    shop.edit(1, "$push", "c").await;
    counts(&["a", "b", "c"]).await;

    // With the saved positions, both updates come again, as after a crash.
    opgate.stop().await;
    shop.edit(1, "$pull", "b").await;
    std::fs::remove_dir_all(&data).unwrap();
    std::fs::rename(&saved, &data).unwrap();
    opgate.restart().await;
    counts(&["a", "c"]).await;
}

async fn copied(shop: &Shop) -> Vec<(String, Value)> {
    let copies: Vec<_> = shop.collection("copy").find(doc! {}).await.unwrap().try_collect().await.unwrap();
    let entry = |mut copy: Document| (copy.remove("_id").unwrap().as_str().unwrap().to_owned(), json!(copy));
    sorted(copies.into_iter().map(entry))
}

/// Each sku as often as it is counted.
async fn counted(opgate: &Opgate) -> Vec<String> {
    let reply = http().post(opgate.url("/statistics")).body("{}").send().await.unwrap();
    let rows: Vec<Value> = reply.json().await.unwrap_or_default();
    let units =
        |row: &Value| vec![row["group"]["sku"].as_str().unwrap().to_owned(); row["count"].as_u64().unwrap() as usize];
    let mut skus: Vec<_> = rows.iter().flat_map(units).collect();
    skus.sort();
    skus
}

async fn random_write(shop: &Shop, random: &mut Rng) {
    let (products, id, other) = (shop.collection("products"), random.i32(0..PRODUCTS), random.i32(0..PRODUCTS));
    let new_sku = format!("n{}", random.u32(..));
    let Some(stored) = products.find_one(doc! {"_id": id}).await.unwrap() else {
        return shop.insert("products", [product(id, &[&new_sku])]).await;
    };
    let sku = random
        .choice(stored.get_array("variants").unwrap())
        .map(|it| it.as_document().unwrap().get_str("sku").unwrap());
    match (random.u8(..10), sku) {
        (0, _) => shop.delete("products", id).await,
        (1, _) => shop.set("products", id, doc! {"listed": random.u8(..3) > 0}).await,
        (2, _) => shop.set("products", id, doc! {"price": random.i32(1..99)}).await,
        (3, Some(sku)) => shop.edit(id, "$pull", sku).await,
        (4 | 5, Some(sku)) if other != id => {
            shop.edit(id, "$pull", sku).await;
            shop.edit(other, "$push", sku).await;
        }
        (6 | 7, Some(sku)) if other != id => {
            shop.edit(other, "$push", sku).await;
            if random.bool() {
                shop.set("products", id, doc! {"price": random.i32(1..99)}).await;
            }
            shop.edit(id, "$pull", sku).await;
        }
        _ => shop.edit(id, "$push", &new_sku).await,
    }
}
