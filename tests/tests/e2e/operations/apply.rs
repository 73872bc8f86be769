//! `opgate apply`, and the `-c` of a start.

use opgate_tests::{
    Opgate,
    ledger::{Ledger, Writer},
};

use super::{IDENTITY, Shop, apply, shows, status};

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn routes_and_steps_come_and_go_under_load_with_no_loss_or_reordering() {
    let (shop, ledger) = (Shop::open().await, Ledger::default());
    ledger.watch(&shop.hook);
    ledger.open("kept");
    let opgate = Opgate::run(&shop.config(&[("kept", "")])).await;
    let writer = Writer::start(&ledger, shop.database.clone(), 5, 150);
    let rounds: [&[_]; 4] = [
        &[("kept", IDENTITY), ("extra", "")],
        &[("extra", IDENTITY), ("kept", "")],
        &[("kept", IDENTITY)],
        &[("kept", ""), ("extra", "")],
    ];
    for (routes, revision) in rounds.into_iter().zip(2..) {
        ledger.flowing("a config change").await;
        let reply = apply(&opgate, &shop.config(routes), &["--json"]).await.success().json();
        assert_eq!(reply["revision"], revision);
        assert_eq!(status(&opgate).await["sources"][0]["tailer"]["revision"], revision);
    }
    writer.finish().await;
    ledger.settled().await;
    shows(&opgate, "/routes/0/steps", ()).await;
}

#[tokio::test]
async fn nothing_changes_on_a_dry_run_a_bad_config_or_a_removal_that_would_lose_events() {
    let shop = Shop::open().await;
    let opgate = Opgate::run(&shop.config(&[("old", "")])).await;
    let next = shop.config(&[("new", "")]);

    let dry = apply(&opgate, &next, &["--dry-run"]).await.success();
    assert!(dry.stdout.contains("add route new\nremove route old\n"), "{}", dry.stdout);
    let bad = apply(&opgate, &next.replace("sinks", "snks"), &[]).await;
    assert!(bad.code == 2 && bad.stderr.contains("did you mean `sinks`"), "{}", bad.stderr);

    opgate.cli(&["pause", "old"]).await.success();
    shop.insert([1]).await;
    shows(&opgate, "/routes/0/sinks/0/publisher/queue_batches", 1).await;
    let refused = apply(&opgate, &next, &[]).await;
    assert!(refused.code == 1 && refused.stderr.contains("sink.old.rest still holds events"), "{}", refused.stderr);
    assert_eq!(status(&opgate).await["revision"], 1);

    apply(&opgate, &next, &["--force"]).await.success();
    shop.insert([2]).await;
    assert_eq!(shop.ids(1).await, [2]);
    assert_eq!(shop.hook.accepted()[0].path, "/new");
}

#[tokio::test]
async fn a_start_applies_its_file_only_if_the_file_has_changed() {
    let shop = Shop::open().await;
    let opgate = Opgate::run(&shop.config(&[("first", "")])).await;
    apply(&opgate, &shop.config(&[("applied", "")]), &[]).await.success();
    opgate.restart().await;
    assert_eq!(status(&opgate).await["routes"][0]["name"], "applied");
    opgate.write("opgate.yaml", &shop.config(&[("edited", "")]));
    opgate.restart().await;
    assert_eq!(status(&opgate).await["routes"][0]["name"], "edited");
}
