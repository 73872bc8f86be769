//! `opgate config show`, `config history` and `rollback`.

use opgate_tests::{Opgate, Search, http, until};
use serde_json::{Value, json};

use super::{Shop, apply, status};

const SECRET: &str = "Lit3ral";

async fn history(opgate: &Opgate) -> Vec<Value> {
    opgate.cli(&["config", "history", "--json"]).await.success().json_lines()
}

async fn expect_delivery(shop: &Shop, id: i32, script: &str) {
    shop.insert([id]).await;
    let wanted = json!({"id": id, "script": script});
    until(&wanted.to_string(), async || shop.hook.events().contains(&wanted)).await;
}

#[tokio::test]
async fn a_rollback_brings_back_a_config_with_its_scripts_and_secrets_that_no_reply_shows() {
    let shop = Shop::open().await;
    let script = |name: &str| format!("e => ({{id: e.key._id, script: '{name}'}})\n");
    let config = |version: u32| {
        let sink = format!("/orders?key={SECRET}{version}', headers: {{A: {SECRET}, B: '${{VARIABLE}}'}}");
        let routes = shop.config(&[("orders", "{transform: {file: order.js}}")]).replace("/orders'", &sink);
        format!("# password: {SECRET}\n{routes}")
    };
    let opgate = Opgate::new(&config(1)).file("order.js", &script("good")).env("VARIABLE", SECRET).start().await;
    assert!(opgate.cli(&["rollback"]).await.stderr.contains("no earlier config"));

    opgate.write("order.js", &script("bad"));
    apply(&opgate, &config(2), &[]).await.success();
    expect_delivery(&shop, 1, "bad").await;
    let listed = opgate.cli(&["config", "history"]).await.success().stdout;
    for part in ["apply of next.yaml  (in force)", "start with opgate.yaml", "+e => ({id: e.key._id, script: 'bad'"] {
        assert!(listed.contains(part), "{listed}");
    }
    assert_eq!(listed.matches("?key=«hidden»").count(), 2, "a changed secret is a changed line: {listed}");
    let first = opgate.cli(&["config", "show", "1"]).await.success().stdout;
    assert!(first.contains("B: '${VARIABLE}'") && first.contains("script: 'good'"), "{first}");
    let route = opgate.cli(&["config", "show", "--route", "orders", "--json"]).await.success().json();
    assert!(route["config"].as_str().unwrap().starts_with("  - {name: orders"), "{route}");
    assert_eq!((&route["revision"], &route["files"]["order.js"]), (&json!(2), &json!(script("bad"))));
    assert!(!format!("{listed}{first}{route}").contains(SECRET));
    assert!(apply(&opgate, &first, &[]).await.stderr.contains("hid a secret"));
    assert!(opgate.cli(&["rollback", "9"]).await.stderr.contains("no revision 9; the newest is 2"));

    let dry_run = opgate.cli(&["rollback", "--dry-run"]).await.success().stdout;
    assert!(dry_run.contains("the config of revision 1") && dry_run.contains("change route orders"), "{dry_run}");
    assert_eq!(history(&opgate).await.len(), 2);
    opgate.cli(&["rollback"]).await.success();
    expect_delivery(&shop, 2, "good").await;
    let request = shop.hook.accepted().into_iter().find(|request| request.json()["id"] == 2).unwrap();
    assert_eq!((request.path.as_str(), request.header("a")), (&*format!("/orders?key={SECRET}1"), Some(SECRET)));

    opgate.write("order.js", &script("good"));
    opgate.restart().await;
    let origins = Vec::from_iter(history(&opgate).await.into_iter().map(|entry| entry["origin"].clone()));
    assert_eq!(origins, ["rollback to revision 1", "apply of next.yaml", "start with opgate.yaml"]);
    assert_eq!(status(&opgate).await["revision"], 3);
}

#[tokio::test]
async fn a_restart_does_not_bring_back_a_file_that_was_rolled_back() {
    let shop = Shop::open().await;
    let config = |name: &str| {
        shop.config(&[(
            "orders",
            &format!("{{transform: {{script: 'e => ({{id: e.key._id, script: \"{name}\"}})'}}}}"),
        )])
    };
    let opgate = Opgate::run(&config("good")).await;
    opgate.write("opgate.yaml", &config("bad"));
    opgate.cli(&["apply"]).await.success();
    opgate.cli(&["rollback"]).await.success();
    opgate.restart().await;
    opgate.wait_for_log("opgate.yaml was rolled back").await;
    expect_delivery(&shop, 1, "good").await;

    // Once the file has been corrected, that text is a change like any other.
    for (id, name) in [(2, "fixed"), (3, "bad")] {
        opgate.write("opgate.yaml", &config(name));
        opgate.restart().await;
        expect_delivery(&shop, id, name).await;
    }
}

#[tokio::test]
async fn the_last_fifty_configs_are_kept() {
    let shop = Shop::open().await;
    let config = |number: u32| format!("sources: {{shop: {{uri: '{}'}}}}\nroutes: []\n# {number}\n", shop.mongo.uri());
    let opgate = Opgate::run(&config(1)).await;
    let applies = (2..=53).map(|number| {
        let reply = http().post(opgate.url("/api/Apply")).json(&json!({"config": config(number)}));
        reply.timeout(std::time::Duration::from_secs(300)).send()
    });
    for reply in futures::future::join_all(applies).await {
        assert_eq!(reply.unwrap().status(), 200);
    }
    let revisions = Vec::from_iter(history(&opgate).await.iter().map(|entry| entry["revision"].as_u64().unwrap()));
    assert_eq!(revisions, Vec::from_iter((4..=53).rev()));
    assert!(opgate.cli(&["config", "show", "3"]).await.stderr.contains("not kept"));
}

#[tokio::test]
async fn a_rollback_drops_no_backlog_and_reindexes_as_an_apply_does() {
    let shop = Shop::open().await;
    let (database, search) = (shop.database.name(), Search::shared().url().to_owned());
    let config = |routes: &[(&str, &str)], kind: &str| {
        let create = format!("{{mappings: {{properties: {{n: {{type: {kind}}}}}}}}}");
        let sinks = format!("[{{elastic: {{url: '{search}', create: {create}}}}}]");
        let route = format!("  - {{name: search, match: {{namespace: {database}.orders}}, sinks: {sinks}}}\n");
        format!("state: {{database: {database}_state}}\n{}{route}", shop.config(routes))
    };
    let opgate = Opgate::run(&config(&[], "keyword")).await;
    apply(&opgate, &config(&[("added", "")], "integer"), &[]).await.success();
    opgate.cli(&["pause", "added"]).await.success();
    shop.insert([1]).await;
    let queued = async || status(&opgate).await["routes"][0]["sinks"][0]["publisher"]["queue_batches"].as_u64();
    until("a backlog", async || queued().await > Some(0)).await;

    let refused = opgate.cli(&["rollback"]).await;
    assert!(refused.code == 1 && refused.stderr.contains("still holds events"), "{refused:?}");
    assert_eq!(history(&opgate).await.len(), 2);
    let dry_run = opgate.cli(&["rollback", "--reindex", "--dry-run"]).await.success().stdout;
    assert!(dry_run.contains("search/elastic is reindexed"), "{dry_run}");
    opgate.cli(&["resume", "added"]).await.success();
    assert_eq!(shop.ids(1).await[0], 1);
}
