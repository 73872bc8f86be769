//! A config's variables: settings are resolved once, and secrets by the service that connects.

use std::path::Path;

use bson::{Document, doc};
use opgate_tests::{Nats, Opgate, Release, eventually, eventually_eq};

use super::{IDENTITY, Shop, apply, shows, status};

impl Shop {
    /// Its routes watch the collection `${NAME}`.
    fn variable_config(&self, routes: &[(&str, &str)]) -> String {
        self.config(routes)
            .replace(&format!("{}.orders", self.database.name()), &format!("'{}.${{NAME}}'", self.database.name()))
    }

    /// Writes a document with this id to `refunds`, and then one to `orders`.
    async fn insert_both(&self, id: i32) {
        for name in ["refunds", "orders"] {
            self.database.collection::<Document>(name).insert_one(doc! {"_id": id}).await.unwrap();
        }
    }

    /// Waits until the webhook has had exactly these events, sorted and each written as `path collection id`.
    async fn receives(&self, expected: &[&str]) {
        let received = async || {
            let lines = self.hook.accepted().into_iter().map(|request| {
                let event = request.json();
                format!("{} {} {}", request.path, event["collection"].as_str().unwrap(), event["key"]["_id"])
            });
            let mut lines = Vec::from_iter(lines);
            lines.sort();
            lines.dedup();
            lines.join(", ")
        };
        eventually_eq("the events", expected.join(", "), received).await;
    }
}

fn run_in(data: &Path, config: &str) -> Opgate {
    Opgate::new(config).arg("--data-dir").arg(data.to_str().unwrap())
}

#[tokio::test]
async fn every_stage_goes_by_the_values_of_control_and_so_does_a_backlog() {
    let (shop, nats) = (Shop::open().await, Nats::start().await);
    let config = shop.variable_config(&[("r", "")]);
    let _tailer = Opgate::stage("tailer", &nats).env("NAME", "other").spawn();
    let _publisher = Opgate::stage("publisher-rest", &nats).spawn();
    let control = Opgate::control(&config, &nats).env("NAME", "orders").start().await;
    shop.insert_both(1).await;
    shows(&control, "/sources/0/router/queue_batches", 1).await;

    // A rolling deploy of a new value, during which the old replica restarts.
    let newer = Opgate::control(&config, &nats).env("NAME", "refunds").start().await;
    control.stop().await;
    control.restart().await;
    let shown = status(&newer).await;
    assert!(shown["revision"] == 2 && shown["warnings"].to_string().contains("disagree"), "{shown}");
    shop.insert_both(2).await;
    let _router = Opgate::stage("router", &nats).env("NAME", "other").spawn();
    shop.receives(&["/r orders 1", "/r refunds 2"]).await;
}

#[tokio::test]
async fn a_restart_takes_up_a_new_value_and_keeps_what_was_applied() {
    let (shop, data) = (Shop::open().await, tempfile::tempdir().unwrap());
    let run = || run_in(data.path(), &shop.config(&[("file", "")]));
    let applied = shop.variable_config(&[("applied", "")]).replace("{url:", "{headers: {A: '${TOKEN}'}, url:");
    let first = run().env("NAME", "orders").env("TOKEN", "open-sesame").start().await;
    apply(&first, &applied, &[]).await.success();
    first.stop().await;

    let second = run().env("NAME", "refunds").env("TOKEN", "open-sesame").start().await;
    assert_eq!(status(&second).await["revision"], 3);
    shop.insert_both(1).await;
    shop.receives(&["/applied refunds 1"]).await;
    second.stop().await;

    let third = run().env("TOKEN", "open-sesame").start().await;
    shop.insert_both(2).await;
    shop.receives(&["/applied refunds 1", "/applied refunds 2"]).await;
    assert_eq!(status(&third).await["revision"], 3);
    third.stop().await;
    assert!(is_stored(data.path(), r#""NAME":"refunds""#) && !is_stored(data.path(), "open-sesame"));
}

fn is_stored(path: &Path, text: &str) -> bool {
    match std::fs::read_dir(path) {
        Ok(mut entries) => entries.any(|entry| is_stored(&entry.unwrap().path(), text)),
        Err(_) => String::from_utf8_lossy(&std::fs::read(path).unwrap_or_default()).contains(text),
    }
}

#[tokio::test]
async fn a_released_config_gains_its_values() {
    let (shop, data) = (Shop::open().await, tempfile::tempdir().unwrap());
    let run = || run_in(data.path(), &shop.config(&[("file", "")]));
    let old = run().env("NAME", "refunds").release(&Release::all()[0]).start().await;
    apply(&old, &shop.variable_config(&[("applied", "")]), &[]).await.success();
    old.stop().await;
    run().env("NAME", "refunds").start().await.stop().await;
    shop.insert_both(1).await;
    let _without = run().start().await;
    shop.receives(&["/applied refunds 1"]).await;
}

/// Leaves a config of the first release that needs `${NAME}`, with one event in its queue and one after its checkpoint.
async fn leave_unusable_config(shop: &Shop, data: &Path, file: &str) {
    let old = run_in(data, file).env("NAME", "orders").release(&Release::all()[0]).start().await;
    apply(&old, &shop.variable_config(&[("r", IDENTITY)]), &[]).await.success();
    old.cli(&["pause", "r"]).await.success();
    shop.insert([1]).await;
    shows(&old, "/routes/0/sinks/0/publisher/queue_batches", 1).await;
    old.stop().await;
    shop.insert([2]).await;
}

#[tokio::test]
async fn a_stored_config_that_does_not_check_is_explained_and_replaced_by_apply() {
    let (shop, data) = (Shop::open().await, tempfile::tempdir().unwrap());
    let file = shop.config(&[("r", "")]);
    leave_unusable_config(&shop, data.path(), &file).await;
    let opgate = run_in(data.path(), &file).spawn();
    let explains = async || Some(opgate.cli(&["status"]).await.stdout).filter(|shown| shown.contains("not set: NAME"));
    assert!(eventually("the cause in status", explains).await.contains("not ready, unhealthy"));

    let renamed = apply(&opgate, &shop.config(&[("renamed", "")]), &[]).await;
    assert!(renamed.code == 1 && renamed.stderr.contains("lacks sink.r.rest"), "{renamed:?}");
    apply(&opgate, &file, &[]).await.success();
    opgate.cli(&["resume", "r"]).await.success();
    assert_eq!(shop.ids(2).await, [1, 2]);
}

#[tokio::test]
async fn a_stored_config_that_does_not_check_is_replaced_by_a_new_file() {
    let (shop, data) = (Shop::open().await, tempfile::tempdir().unwrap());
    leave_unusable_config(&shop, data.path(), &shop.variable_config(&[("r", IDENTITY)])).await;
    let opgate = run_in(data.path(), &shop.config(&[("r", IDENTITY)])).start().await;
    opgate.cli(&["resume", "r"]).await.success();
    assert_eq!(shop.ids(2).await, [1, 2]);
}

#[tokio::test]
async fn apply_refuses_a_variable_that_the_service_which_needs_it_lacks() {
    let (shop, nats) = (Shop::open().await, Nats::start().await);
    // The route `broken` has lacked its variable from the start.
    let config = |token: &str| {
        let header = |token: &str| format!("', headers: {{A: '{token}'}}");
        let config = shop.config(&[("r", ""), ("broken", "")]);
        config
            .replace("/r'", &format!("/r{}", header(token)))
            .replace("/broken'", &format!("/broken{}", header("${LOST}")))
    };
    let _others = ["tailer", "router"].map(|stage| Opgate::stage(stage, &nats).spawn());
    let publisher = Opgate::stage("publisher-rest", &nats).env("TOKEN", "a").env("NEXT", "b").spawn();
    let control = Opgate::control(&config("literal"), &nats).env("NEW_TOKEN", "c").start().await;
    shop.insert([1]).await;
    shop.ids(1).await;

    for (variable, flags) in [("NEW_TOKEN", &[][..]), ("NEW_TOKEN", &["--dry-run"]), ("LOST", &[])] {
        let refused = apply(&control, &config(&format!("${{{variable}}}")), flags).await;
        let names = |text: &str| refused.stderr.contains(text);
        assert!(
            refused.code == 1 && names(&format!("lacks {variable}")) && names("opgate-publisher-rest"),
            "{refused:?}"
        );
    }
    assert_eq!(status(&control).await["revision"], 1);
    apply(&control, &config("${TOKEN}${OPTIONAL:-!}"), &[]).await.success();
    shop.insert([2]).await;
    assert_eq!(shop.hook.wait_accepted(2).await[1].header("A"), Some("a!"));

    publisher.freeze();
    apply(&control, &config("${NEXT}"), &["--dry-run"]).await.success();
    publisher.thaw();
}
