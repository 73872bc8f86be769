//! What an index holds with nothing but a namespace and a URL.

use bson::{Binary, Bson, DateTime, Decimal128, doc, oid::ObjectId, spec::BinarySubtype};
use opgate_tests::{Opgate, repository};
use serde_json::{Value, json};

use super::{Shop, dead_letter, numbered};

const ITEMS: &str = "{name: items, backfill: true, match: {namespace: DB.items}, sinks: [{elastic: {url: URL}}]}";

#[tokio::test]
async fn any_id_is_the_same_for_a_backfill_an_update_and_a_delete() {
    let shop = Shop::new().await;
    let uuid = Binary { subtype: BinarySubtype::Uuid, bytes: (0..16).collect() };
    let ids: [(Bson, &str); 7] = [
        (45_000_000.0.into(), "45000000"),
        (doc! {"a": 1, "b": 2}.into(), r#"{"a":{"$numberInt":"1"},"b":{"$numberInt":"2"}}"#),
        (doc! {"b": 2, "a": 1}.into(), r#"{"b":{"$numberInt":"2"},"a":{"$numberInt":"1"}}"#),
        ("".into(), "sha256:e3b0c44298fc1c149afbf4c8996fb92427ae41e4649b934ca495991b7852b855"),
        ("x".repeat(600).into(), "sha256:5130b33e6b87fbf5316ed9049e98924eb110800bcbaaad8050f642fba6df37c9"),
        (ObjectId::from_bytes([7; 12]).into(), "070707070707070707070707"),
        (uuid.into(), "00010203-0405-0607-0809-0a0b0c0d0e0f"),
    ];
    let all = |content: Value| ids.iter().map(|(_, text)| (text.to_string(), content.clone())).collect();
    let (at, price) = (DateTime::from_millis(1_772_360_100_123), "19.5".parse::<Decimal128>().unwrap());
    shop.insert("items", ids.iter().map(|(id, _)| doc! {"_id": id, "at": at, "price": price})).await;
    let _opgate = shop.run(&[ITEMS]).await;
    shop.holds("items", all(json!({"at": "2026-03-01T10:15:00.123Z", "price": 19.5}))).await;
    let mapping = shop.request("GET", "DB.items/_mapping", Value::Null).await;
    assert_eq!(mapping[shop.named("DB.items")]["mappings"]["properties"]["at"]["type"], "date");

    let update = doc! {"$set": {"price": 20}, "$unset": {"at": 1}};
    shop.collection("items").update_many(doc! {}, update).await.unwrap();
    shop.holds("items", all(json!({"price": 20}))).await;
    shop.collection("items").delete_many(doc! {}).await.unwrap();
    shop.holds("items", json!({})).await;
}

#[tokio::test]
async fn a_document_is_in_the_index_while_its_route_selects_it() {
    let shop = Shop::new().await;
    let _opgate = shop
        .run(&[
            "{name: a, match: {namespace: DB.items, query: {listed: true}}, sinks: [{elastic: {url: URL}}]}",
            "{name: b, match: {namespace: DB.items}, steps: [{filter: {script: 'doc => doc.listed'}}], \
             sinks: [{elastic: {url: URL, index: DB.filtered}}]}",
        ])
        .await;
    let both_hold = async |documents: Value| {
        shop.holds("items", documents.clone()).await;
        shop.holds("filtered", documents).await;
    };
    shop.insert("items", [doc! {"_id": 1, "listed": true}, doc! {"_id": 2, "listed": false}]).await;
    both_hold(json!({"1": {"listed": true}})).await;
    shop.set("items", 1, doc! {"listed": false}).await;
    both_hold(json!({})).await;
    shop.set("items", 1, doc! {"listed": true}).await;
    both_hold(json!({"1": {"listed": true}})).await;
    shop.delete("items", 1).await;
    both_hold(json!({})).await;
}

#[tokio::test]
async fn any_collection_gets_a_valid_index_and_two_never_share_one_by_accident() {
    let shop = Shop::new().await;
    let opgate = shop.run(&["{name: all, match: {namespace: 'DB.*'}, sinks: [{elastic: {url: URL}}]}"]).await;
    shop.insert("Items", [doc! {"_id": 1, "from": "Items"}]).await;
    shop.insert("a b", numbered(0..1)).await;
    shop.holds("items", json!({"1": {"from": "Items"}})).await;
    shop.holds("a_b", json!({"0": {"n": 0}})).await;

    shop.insert("items", [doc! {"_id": 1, "from": "items"}]).await;
    let cause = dead_letter(&opgate).await["cause"].to_string();
    assert!(cause.contains(&shop.named("`DB.items` and `DB.Items` both get the index name")), "{cause}");
    shop.delete("items", 1).await;
    shop.insert("Items", numbered(2..3)).await;
    shop.holds("items", json!({"1": {"from": "Items"}, "2": {"n": 2}})).await;
}

/// monstache adds up to 2 to the cluster time, and takes some versions from its own clock.
#[tokio::test]
async fn a_version_that_another_tool_left_hides_no_change() {
    let shop = Shop::new().await;
    shop.insert("items", numbered(1..3)).await;
    let ahead = (DateTime::now().timestamp_millis() / 1000 + 3600) << 32;
    for id in [1, 2] {
        shop.request("PUT", &format!("DB.items/_doc/{id}?version={ahead}&version_type=external"), json!({"n": 0}))
            .await;
    }
    let _opgate = shop.run(&[ITEMS]).await;
    shop.mirrors("items", "items", doc! {}).await;
    shop.set("items", 1, doc! {"n": 7}).await;
    shop.delete("items", 2).await;
    shop.holds("items", json!({"1": {"n": 7}})).await;
}

#[tokio::test]
async fn the_example_in_the_guide_works() {
    let shop = Shop::new().await;
    let guide = std::fs::read_to_string(repository().join("docs/elasticsearch.md")).unwrap();
    let example = guide.split("```yaml\n").nth(1).unwrap().split("```").next().unwrap();
    let example = example.replace("shop.products", "DB.products").replace("db: shop", "db: DB");
    let config = shop.named(&example.replace("index: products", "index: DB.products"));
    shop.insert("products", [doc! {"_id": 1, "name": "Blue teapot", "listed": true, "cost": 4}]).await;
    let opgate = Opgate::new(&config).env("MONGO_URI", &shop.uri).env("SEARCH_URL", shop.search.url()).start().await;
    shop.insert("products", [doc! {"_id": 2, "name": "Red teapots", "listed": true}]).await;
    shop.insert("products", [doc! {"_id": 3, "name": "Old teapot", "listed": false}]).await;
    shop.holds(
        "products",
        json!({"1": {"name": "Blue teapot", "listed": true}, "2": {"name": "Red teapots", "listed": true}}),
    )
    .await;
    let found = shop.request("GET", "DB.products/_search?q=name:teapot", Value::Null).await;
    assert_eq!(found["hits"]["total"]["value"], 2, "the example's analyzer is in use");
    opgate.cli(&["verify", "products"]).await.success();
    let mut test = opgate_tests::opgate(&["test", "-c", "opgate.yaml"]);
    test.current_dir(opgate.directory());
    opgate_tests::output(test).await.success();
}
