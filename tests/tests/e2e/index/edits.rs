//! An index follows each edit of its config, and `apply` says what will follow.

use bson::doc;
use opgate_tests::{Opgate, until};
use serde_json::{Value, json};

use super::{
    Shop, apply,
    held::{cluster_time, healthy, held},
    numbered,
    proxy::Proxy,
    status,
};

#[tokio::test]
async fn a_new_id_routing_pipeline_url_or_index_is_followed() {
    let shop = Shop::new().await;
    let config = |source: &str, options: &str| {
        let sink = format!("{{elastic: {{create: {{settings: {{number_of_shards: 3}}}}, {options}}}}}");
        shop.config(source, &[&format!("{{name: r, backfill: true, match: {{namespace: DB.items}}, sinks: [{sink}]}}")])
    };
    let copies = |prefix: &str, count| (0..count).map(|n| (format!("{prefix}{n}"), json!({"n": n}))).collect();
    shop.insert("items", numbered(0..30)).await;
    let opgate = Opgate::run(&config("", "url: URL")).await;
    shop.holds("items", copies("", 30)).await;

    apply(&opgate, &config("", "url: URL, id: 'a{key._id}'")).await;
    shop.holds("items", copies("a", 30)).await;
    let routed = "url: URL, id: 'a{key._id}', routing: '{document.n}'";
    apply(&opgate, &config("", routed)).await;
    until("one routed copy of each", async || {
        let hits = shop.search.hits(&shop.named("DB.items")).await;
        hits.len() == 30 && hits.iter().all(|hit| hit["_routing"].is_string())
    })
    .await;
    let pipeline = "pipeline: {read: [{$match: {n: {$lt: 25}}}]}";
    apply(&opgate, &config(pipeline, routed)).await;
    shop.holds("items", copies("a", 25)).await;

    let proxy = Proxy::before(&shop.search).await;
    opgate.write("opgate.yaml", &config(pipeline, &routed.replace("URL", &format!("'{}'", proxy.url()))));
    let said = opgate.cli(&["apply"]).await.success().stdout;
    assert!(said.contains("if that is another cluster") && !said.contains("delete it"), "{said}");
    until("a scan's writes at the new address", async || proxy.rules().bulks > 0).await;

    apply(&opgate, &config(pipeline, &format!("{routed}, index: DB.second"))).await;
    shop.holds("second", copies("a", 25)).await;
    shop.holds("items", copies("a", 25)).await;
    healthy(&opgate).await;
}

#[tokio::test]
async fn a_new_value_of_a_variable_is_followed() {
    let (shop, data) = (Shop::new().await, tempfile::tempdir().unwrap());
    let sink = "{elastic: {url: URL, index: 'DB.${NAME}', id: '${PREFIX}{key._id}'}}";
    let config =
        shop.config("", &[&format!("{{name: r, backfill: true, match: {{namespace: DB.items}}, sinks: [{sink}]}}")]);
    shop.insert("items", numbered(0..1)).await;
    for (name, prefix) in [("first", "a"), ("first", "b"), ("second", "b")] {
        let opgate = Opgate::new(&config).env("NAME", name).env("PREFIX", prefix);
        let opgate = opgate.arg("--data-dir").arg(data.path().to_str().unwrap()).start().await;
        shop.holds(name, json!({format!("{prefix}0"): {"n": 0}})).await;
        if name == "second" {
            opgate.wait_for_log(&shop.named("the old index `DB.first` is left")).await;
        }
        opgate.stop().await;
    }
}

#[tokio::test]
async fn an_index_of_the_same_name_at_a_new_url_is_not_the_sinks_own() {
    let (shop, data) = (Shop::new().await, tempfile::tempdir().unwrap());
    let proxy = Proxy::before(&shop.search).await;
    let sink = "{elastic: {url: '${SEARCH}', create: {mappings: {properties: {n: {type: short}}}}}}";
    let config =
        shop.config("", &[&format!("{{name: r, backfill: true, match: {{namespace: DB.items}}, sinks: [{sink}]}}")]);
    let run = |url: &str| Opgate::new(&config).env("SEARCH", url).arg("--data-dir").arg(data.path().to_str().unwrap());
    shop.insert("items", numbered(0..1)).await;
    let opgate = run(&proxy.url()).start().await;
    shop.mirrors("items", "items", doc! {}).await;
    opgate.stop().await;

    // What another cluster may have under that name.
    shop.request("DELETE", "DB.items", Value::Null).await;
    let path = format!("DB.items/_doc/theirs?version_type=external&version={}", cluster_time(60));
    shop.request("PUT", &path, json!({"n": 9})).await;
    let opgate = run(shop.search.url()).start().await;
    held(&opgate, 0, 1).await;
    shop.holds("items", json!({"0": {"n": 0}, "theirs": {"n": 9}})).await;
}

#[tokio::test]
async fn a_backfill_that_an_edit_keeps_from_its_sweep_is_run_again() {
    let shop = Shop::new().await;
    let proxy = Proxy::before(&shop.search).await;
    let config = |limit: i32, deletes: &str| {
        let matcher = format!("{{namespace: DB.items, query: {{n: {{$lt: {limit}}}}}}}");
        let sink = format!("{{elastic: {{url: '{}', deletes: {deletes}}}}}", proxy.url());
        shop.config("", &[&format!("{{name: r, match: {matcher}, sinks: [{sink}]}}")])
    };
    let opgate = Opgate::run(&config(4, "stateless")).await;
    shop.insert("items", numbered(0..4)).await;
    shop.mirrors("items", "items", doc! {}).await;
    apply(&opgate, &config(2, "stateless")).await;
    let asks = async || status(&opgate).await["warnings"].to_string().contains("opgate backfill r");
    until("the warning that no scan has followed", async || asks().await).await;

    proxy.rules().stop_at = Some(".items");
    opgate.cli(&["backfill", "r"]).await.success();
    until("a write of the backfill", async || proxy.rules().stop_at.is_none()).await;
    let changed = config(2, "stateful");
    tokio::join!(apply(&opgate, &changed), async {
        until("the new revision", async || status(&opgate).await["revision"] == 3).await;
        proxy.allow(usize::MAX);
    });
    shop.mirrors("items", "items", doc! {"n": {"$lt": 2}}).await;
    until("the end of the warning", async || !asks().await).await;
}

#[tokio::test]
async fn apply_says_what_will_follow() {
    let shop = Shop::new().await;
    let config = |limit: i32, index: &str, count: &str| {
        let items = format!(
            "{{name: a, backfill: true, match: {{namespace: DB.items, query: {{n: {{$lt: {limit}}}}}}}, \
             sinks: [{{elastic: {{url: URL, max_sweep: 25%}}}}]}}"
        );
        let sinks = format!("[{{elastic: {{url: URL, index: DB.{index}}}}}, {{stats: {{count: {count}}}}}]");
        shop.config("", &[&items, &format!("{{name: b, match: {{namespace: DB.other}}, sinks: {sinks}}}")])
    };
    shop.insert("items", numbered(0..120)).await;
    let opgate = Opgate::run(&config(100, "first", "events")).await;
    shop.mirrors("items", "items", doc! {"n": {"$lt": 100}}).await;
    opgate.write("opgate.yaml", &config(40, "second", "documents"));
    // The estimate is left out if MongoDB is slow.
    let estimate = "a: the new query turns away about 60 of the 100 documents that it selects now; that is more than";
    until("the estimate", async || opgate.cli(&["apply", "--dry-run"]).await.success().stdout.contains(estimate)).await;
    until("the refusal of a reindex that would fail", async || {
        opgate.cli(&["apply", "--dry-run", "--reindex"]).await.stderr.contains("the reindex would fail")
    })
    .await;
    for command in [&["apply", "--dry-run"][..], &["apply"]] {
        let said = opgate.cli(command).await.success().stdout;
        for effect in [
            "a/elastic is scanned again",
            "the new query turns away",
            "b/elastic is not scanned again",
            "b/elastic leaves its old index `DB.first` behind",
            "b/stats starts its counts again",
        ] {
            assert!(said.contains(&shop.named(effect)), "{effect}: {said}");
        }
    }
    assert!(!opgate.cli(&["apply", "--dry-run"]).await.success().stdout.contains("scanned"));
    opgate
        .write("opgate.yaml", &config(40, "second", "documents").replace("max_sweep", "id: '{document.n}', max_sweep"));
    let said = opgate.cli(&["apply", "--dry-run"]).await.success().stdout;
    assert!(said.contains("under the old `id`") && said.contains("until you confirm"), "{said}");
}
