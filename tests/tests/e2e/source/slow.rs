//! A slow query delays only what needs its result.

use bson::{Document, doc};
use opgate_tests::{Mongo, Opgate, eventually};

use super::Shop;

/// Makes the next aggregation on a collection misbehave. Returns how often the fail point was entered before.
async fn fail_once(mongo: &Mongo, shop: &Shop, collection: &str, mut how: Document) -> i64 {
    how.extend(doc! {"failCommands": ["aggregate"], "namespace": format!("{}.{collection}", shop.db.name())});
    let reply = mongo.admin(doc! {"configureFailPoint": "failCommand", "mode": {"times": 1}, "data": how}).await;
    reply.get("count").unwrap().to_string().parse().unwrap()
}

/// Returns once `cause` has made Opgate start an aggregation on the collection, which takes ten seconds.
async fn slow_query(mongo: &Mongo, shop: &Shop, collection: &str, cause: impl Future<Output = ()>) {
    let before = fail_once(mongo, shop, collection, doc! {"blockConnection": true, "blockTimeMS": 10_000}).await;
    cause.await;
    mongo.admin(doc! {"waitForFailPoint": "failCommand", "timesEntered": before + 1, "maxTimeMS": 60_000}).await;
}

#[tokio::test]
async fn changes_flow_while_a_view_is_read_and_the_view_ends_on_its_newest_state() {
    let mongo = Mongo::private().start().await;
    let shop = Shop::on(&mongo).await;
    shop.insert("orders", doc! {"_id": 0, "net": 0}).await;
    shop.db.run_command(doc! {"create": "totals", "viewOn": "orders", "pipeline": []}).await.unwrap();
    let relate = "relate: [{from: DB.orders, from_field: _id, to: DB.totals, to_field: _id}]";
    let routes = "{name: view, backfill: true, match: {namespace: DB.totals}, sinks: [{HOOK}]}, \
                  {name: live, match: {namespace: DB.orders}, sinks: [{HOOK}]}";
    let opgate = Opgate::run(&shop.config(relate, routes)).await;
    shop.until("read 0").await;
    shop.hook.take();

    slow_query(&mongo, &shop, "totals", async { drop(opgate.cli(&["backfill", "view"]).await.success()) }).await;
    shop.collection("orders").update_one(doc! {"_id": 0}, doc! {"$set": {"net": 5}}).await.unwrap();
    shop.insert("orders", doc! {"_id": 1}).await;
    assert_eq!(shop.until("insert 1").await, ["update 0", "insert 1"]);
    shop.until("read 1").await;
    let reads = shop.events().into_iter().filter(|event| event["op"] == "read" && event["key"]["_id"] == 0);
    assert_eq!(reads.map(|event| event["document"]["net"].as_i64()).next_back(), Some(Some(5)));
}

#[tokio::test]
async fn changes_flow_during_a_slow_search_for_related_documents_and_share_the_next_one() {
    let mongo = Mongo::private().start().await;
    let shop = Shop::on(&mongo).await;
    shop.collection("orders").insert_many((0..=20).map(|id| doc! {"_id": id, "customer": id})).await.unwrap();
    let relate = "relate: [{from: DB.customers, from_field: _id, to: DB.orders, to_field: customer}]";
    let routes = "{name: all, match: {namespace: [DB.orders, DB.customers]}, sinks: [{HOOK}]}";
    let _opgate = Opgate::run(&shop.config(relate, routes)).await;
    shop.db.run_command(doc! {"profile": 2}).await.unwrap();

    slow_query(&mongo, &shop, "orders", shop.insert("customers", doc! {"_id": 0})).await;
    for id in 1..=20 {
        shop.insert("customers", doc! {"_id": id}).await;
        shop.until(&format!("insert {id}")).await;
    }
    for id in 0..=20 {
        shop.until(&format!("read {id}")).await;
    }
    let searches = doc! {"command.pipeline.0.$match.customer": {"$exists": true}};
    let searches = shop.collection("system.profile").count_documents(searches).await.unwrap();
    assert!((1..10).contains(&searches), "{searches} searches for 21 changes");
}

#[tokio::test]
async fn a_query_that_reaches_its_time_limit_is_repeated_with_twice_the_time() {
    let mongo = Mongo::private().start().await;
    let shop = Shop::on(&mongo).await;
    shop.insert("customers", doc! {"_id": 7}).await;
    shop.insert("coupons", doc! {"_id": 7}).await;
    let steps = "[{lookup: {from: customers, local_field: customer, as: buyer}}, \
                 {filter: {script: 'd => findId(7, {collection: \"coupons\"})'}}]";
    let routes = format!("{{name: r, match: {{namespace: DB.orders}}, steps: {steps}, sinks: [{{HOOK}}]}}");
    let opgate = Opgate::run(&shop.config("", &routes)).await;
    shop.db.run_command(doc! {"profile": 2}).await.unwrap();

    fail_once(&mongo, &shop, "customers", doc! {"errorCode": 50}).await;
    shop.insert("orders", doc! {"_id": 1, "customer": 7}).await;
    shop.until("insert 1").await;
    assert_eq!(shop.events()[0]["document"]["buyer"]["_id"], 7);
    opgate.wait_for_log("longer than its `maxTimeMS`").await;
    for (collection, millis) in [("customers", 120_000), ("coupons", 60_000)] {
        let ran = doc! {"command.aggregate": collection, "errCode": {"$exists": false}};
        let query =
            eventually(collection, async || shop.collection("system.profile").find_one(ran.clone()).await.unwrap())
                .await;
        assert_eq!(query.get_document("command").unwrap().get_i32("maxTimeMS").ok(), Some(millis), "{collection}");
    }
}
