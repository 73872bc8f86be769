//! What a source needs of its server, and what it says when that is missing.

use bson::doc;
use opgate_config::{ConfigSource, Plan};
use opgate_tests::{Authority, Mongo, Opgate};

use super::{Shop, problem};

/// What `validate --connect` finds, a line each.
pub(super) async fn findings(config: &str) -> String {
    let plan = Plan::check(&ConfigSource::from_text("opgate.yaml", config)).unwrap();
    let found = opgate_mongo::check_source(&plan, &plan.sources[0]).await;
    let kind = |is_error| if is_error { "error" } else { "warning" };
    found.iter().map(|found| format!("{}: {}; {}\n", kind(found.is_error), found.cause, found.fix)).collect()
}

pub(super) async fn check(config: &str, expected: &[&str]) {
    let found = findings(config).await;
    assert!(expected.iter().all(|text| found.contains(text)), "{expected:?} is not in {found:?}");
    assert!(!found.contains("secret"), "{found}");
}

#[tokio::test]
async fn read_on_the_database_and_the_private_authority_are_enough() {
    let authority = Authority::generate();
    let mongo = Mongo::private().auth().tls(&authority).start().await;
    let mut shop = Shop::on(&mongo).await;
    shop.insert("orders", doc! {"_id": 1}).await;
    shop.uri = mongo.uri_without_ca().to_owned();
    let untrusted = shop.orders("");
    shop.uri = mongo.user("reader", &[("read", shop.db.name())]).await;
    let route =
        |namespace: &str| format!("{{name: r, backfill: true, match: {{namespace: {namespace}}}, sinks: [{{HOOK}}]}}");

    let works = async {
        assert_eq!(findings(&shop.orders("")).await, "");
        let _opgate = Opgate::run(&shop.config("", &route("'DB.*'"))).await;
        shop.until("read 1").await;
        shop.collection("orders").update_one(doc! {"_id": 1}, doc! {"$set": {"n": 1}}).await.unwrap();
        shop.until("update 1").await;
        assert_eq!(shop.events()[1]["document"]["n"], 1);

        check(&shop.orders("read: oplog"), &["error: MongoDB denied", "`read` on `local`"]).await;
        check(&shop.orders("start: earliest"), &["`read` on `local`"]).await;
        check(&shop.config("", &route("other.orders")), &["denied", "`read` on `other`"]).await;
        check(&shop.config("", &route("'*.orders'")), &["readAnyDatabase"]).await;
        check(&shop.orders("").replace(":secret@", ":secret2@"), &["refused the credentials"]).await;
    };
    let port = mongo.host(0).rsplit(':').next().unwrap();
    let unverified = ["cannot reach MongoDB", port, "certificate", "tlsCAFile"];
    tokio::join!(works, check(&untrusted, &unverified));
}

#[tokio::test]
async fn a_standalone_server_is_named_with_the_fix() {
    let mongo = Mongo::private().standalone().start().await;
    let config = Shop::on(&mongo).await.orders("");
    check(&config, &["error: MongoDB is a standalone server", "--replSet"]).await;
    let opgate = Opgate::new(&config).spawn();
    assert!(problem(&opgate, "standalone").await.contains("--replSet"));
    assert!(!opgate.is_ready().await);
}

#[tokio::test]
async fn collections_that_cannot_serve_are_named_with_the_fix() {
    let shop = Shop::on(&Mongo::shared().await).await;
    shop.insert("orders", doc! {"_id": 1}).await;
    shop.db.run_command(doc! {"create": "paid", "viewOn": "orders", "pipeline": []}).await.unwrap();
    shop.db.run_command(doc! {"create": "ticks", "timeseries": {"timeField": "at"}}).await.unwrap();
    let on = |name: &str| shop.config("", &format!("{{name: r, match: {{namespace: DB.{name}}}, sinks: [{{HOOK}}]}}"));
    check(&on("paid"), &["error:", "paid is a view", "backfill: true"]).await;
    check(&on("ticks"), &["error:", "ticks is a time-series collection"]).await;
    check(&shop.orders("before: true"), &["warning:", "keeps no images", "collMod"]).await;
    let relate = "relate: [{from: DB.customers, from_field: _id, to: DB.orders, to_field: customer}]";
    check(&shop.orders(relate), &["warning:", "no index on `customer`"]).await;
    check(&shop.orders("pipeline: {stream: [{$match: {$nonsense: 1}}]}"), &["error:", "$nonsense"]).await;
    problem(&Opgate::new(&on("paid")).spawn(), "is a view").await;
}
