//! `opgate reindex`.

use std::cell::Cell;

use bson::doc;
use opgate_tests::{Opgate, Process, until};
use serde_json::{Value, json};

use super::{Shop, apply, churn::Churn, dead_letter, dead_letters, held::healthy, numbered, problem, proxy::Proxy};

fn config(shop: &Shop, url: &str, kind: &str) -> String {
    let options = format!("url: '{url}', create: {{mappings: {{properties: {{n: {{type: {kind}}}}}}}}}");
    shop.config(
        "",
        &[&format!("{{name: r, backfill: true, match: {{namespace: DB.items}}, sinks: [{{elastic: {{{options}}}}}]}}")],
    )
}

/// Starts a reindex, and returns when the proxy holds the first write to its new index.
async fn half_way(opgate: &Opgate, proxy: &Proxy) -> Process {
    proxy.rules().stop_at = Some("--r");
    let command = Process::spawn("reindex", opgate.cli_command(&["reindex", "r"]));
    until("a write to the new index", async || proxy.rules().stop_at.is_none()).await;
    command
}

#[tokio::test]
async fn a_new_mapping_takes_over_under_writes_and_a_crash_and_every_search_is_whole() {
    const UNTOUCHED: i32 = 3000;
    let shop = Shop::new().await;
    let (churn, proxy) = (Churn::new(&shop, 400).await, Proxy::before(&shop.search).await);
    shop.insert("items", (0..UNTOUCHED).map(|id| doc! {"_id": 1000 + id, "n": id, "untouched": true})).await;
    let opgate = Opgate::run(&config(&shop, &proxy.url(), "keyword")).await;
    shop.mirrors("items", "items", doc! {}).await;
    shop.request("PUT", "DB.items/_alias/DB.found", Value::Null).await;
    apply(&opgate, &config(&shop, &proxy.url(), "integer")).await;

    // The index's own name can be searched throughout only once it is an alias.
    let (names, searches) = (Cell::new(&["found"][..]), Cell::new(0));
    let search = async |index: &str| {
        let found = shop.request("GET", &format!("DB.{index}/_count?q=untouched:true"), Value::Null).await;
        assert_eq!((&found["count"], &found["_shards"]["failed"]), (&json!(UNTOUCHED), &json!(0)), "{index}");
    };
    let reader = async {
        while !names.get().is_empty() {
            search(names.get()[searches.replace(searches.get() + 1) % names.get().len()]).await;
        }
    };
    let operator = async {
        let command = half_way(&opgate, &proxy).await;
        assert_eq!(shop.type_of("items", "n").await, "keyword");
        opgate.kill();
        assert_eq!(command.exited().await.code(), Some(1));
        proxy.allow(usize::MAX);
        opgate.restart().await;
        // It goes on with nobody asking.
        opgate.wait_for_log("switched to the rebuilt index").await;
        assert_eq!(shop.type_of("items", "n").await, "integer");

        names.set(&["found", "items", "ite*"]);
        let first = shop.indexes("DB.items*").await;
        let report = opgate.cli(&["reindex", "r", "--json"]).await.success().json()["reports"][0].take();
        assert!(report["result"] == "switched" && report["aliases"][shop.named("DB.items")] != first[0], "{report}");
        names.set(&[]);
    };
    churn.during(async { tokio::join!(reader, operator) }).await;
    shop.mirrors("items", "items", doc! {}).await;
    assert_eq!(shop.indexes("DB.items*").await, shop.indexes("DB.found").await);
    assert!(searches.get() > 20);
    opgate.cli(&["verify", "r"]).await.success();
}

#[tokio::test]
async fn a_cancelled_or_unfit_reindex_leaves_the_old_index_in_use() {
    let shop = Shop::new().await;
    let proxy = Proxy::before(&shop.search).await;
    shop.insert("items", numbered(0..300)).await;
    let opgate = Opgate::run(&config(&shop, &proxy.url(), "integer")).await;
    shop.mirrors("items", "items", doc! {}).await;
    let only_the_old_is_left = async |id| {
        shop.insert("items", numbered(id..id + 1)).await;
        shop.mirrors("items", "items", doc! {}).await;
        until("one index", async || shop.indexes("DB.items*").await == [shop.named("DB.items")]).await;
    };
    let nothing = opgate.cli(&["reindex", "r", "--cancel"]).await;
    assert!(nothing.code == 1 && nothing.stderr.contains("not being reindexed"), "{nothing:?}");

    let following = half_way(&opgate, &proxy).await;
    assert!(opgate.cli(&["reindex", "r", "--cancel"]).await.success().stdout.contains("cancelled"));
    assert_eq!(following.exited().await.code(), Some(1));
    proxy.allow(usize::MAX);
    only_the_old_is_left(300).await;

    for (id, kind, cause) in [(301, "byte", "the new index rejects a document"), (302, "nonsense", "nonsense")] {
        apply(&opgate, &config(&shop, &proxy.url(), kind)).await;
        let failed = opgate.cli(&["reindex", "r"]).await;
        assert!(failed.code == 1 && failed.stdout.contains(cause), "{failed:?}");
        only_the_old_is_left(id).await;
    }
}

#[tokio::test]
async fn no_document_is_left_behind_in_silence() {
    let shop = Shop::new().await;
    shop.insert("late", [doc! {"_id": 1, "n": 1}, doc! {"_id": 2, "n": "text"}]).await;
    let route = |name: &str, options: &str| {
        format!("{{name: {name}, match: {{namespace: DB.{name}}}, sinks: [{{elastic: {{url: URL, {options}}}}}]}}")
    };
    let late = route("late", "create: {mappings: {properties: {n: {type: integer}}}}");
    let (a, b) = (route("a", "index: DB.both"), route("b", "index: DB.both"));
    let opgate = shop.run(&[&a, &b, &route("archive", "deletes: ignore"), &late]).await;
    shop.insert("b", numbered(1..2)).await;
    for (route, cause) in [("a", "shared with `b/elastic`"), ("archive", "keeps deleted documents")] {
        let refused = opgate.cli(&["reindex", route]).await;
        assert!(refused.code == 1 && refused.stdout.contains(cause), "{refused:?}");
    }
    shop.holds("both*", json!({"1": {"n": 1}})).await;

    // The old index never had the document that the new one rejects, so the switch loses nothing.
    opgate.cli(&["reindex", "late"]).await.success();
    shop.holds("late", json!({"1": {"n": 1}})).await;
    assert_eq!(dead_letter(&opgate).await["route"], "late");
}

#[tokio::test]
async fn new_steps_and_new_mappings_take_over_together() {
    let shop = Shop::new().await;
    let proxy = Proxy::before(&shop.search).await;
    let shaped = |kind: &str, value: &str| {
        let steps = format!("steps: [{{map: {{script: 'doc => ({{n: {value}}})'}}}}], sinks");
        config(&shop, &proxy.url(), kind).replace("sinks", &steps)
    };
    shop.insert("items", numbered(0..3)).await;
    let opgate = Opgate::run(&shaped("integer", "doc.n")).await;
    shop.mirrors("items", "items", doc! {}).await;

    // A reindex that fails leaves the old index in its old shape, until the former config is back.
    opgate.write("opgate.yaml", &shaped("byte", "doc.n + 1000"));
    let failed = opgate.cli(&["apply", "--reindex"]).await;
    assert!(failed.code == 1 && failed.stdout.contains("the new index rejects a document"), "{failed:?}");
    problem(&opgate, 0, "the index gets only deletes").await;
    shop.set("items", 1, doc! {"n": 5}).await;
    shop.delete("items", 2).await;
    shop.holds("items", json!({"0": {"n": 0}, "1": {"n": 1}})).await;
    apply(&opgate, &shaped("integer", "doc.n")).await;
    shop.mirrors("items", "items", doc! {}).await;
    healthy(&opgate).await;

    opgate.write("opgate.yaml", &shaped("keyword", r#""n" + doc.n"#));
    assert!(opgate.cli(&["apply", "--reindex", "--dry-run"]).await.success().stdout.contains("r/elastic is reindexed"));
    proxy.rules().stop_at = Some("--r");
    let command = Process::spawn("apply", opgate.cli_command(&["apply", "--reindex", "--keep-old"]));
    until("a write to the new index", async || proxy.rules().stop_at.is_none()).await;
    shop.insert("items", numbered(3..4)).await;
    proxy.allow(usize::MAX);
    assert!(command.exited().await.success(), "{}", command.logs());
    shop.holds("items", json!({"0": {"n": "n0"}, "1": {"n": "n5"}, "3": {"n": "n3"}})).await;
    assert_eq!(shop.type_of("items", "n").await, "keyword");
    // The old index would have rejected a document of the new shape.
    assert!(dead_letters(&opgate).await.is_empty());
    let kept = shop.indexes("DB.items--old*").await;
    shop.holds(kept[0].split_once('.').unwrap().1, json!({"0": {"n": 0}, "1": {"n": 5}})).await;

    assert!(opgate.cli(&["reindex", "r", "--keep-old"]).await.success().stdout.contains("is kept as"));
    assert_eq!(shop.indexes("DB.items--old*").await.len(), 2);
    assert_eq!(shop.copies("ite*").await.len(), 3, "a wildcard finds no kept index");
    healthy(&opgate).await;
}
