//! The processes that run scripts: the time limit holds inside built-ins, and a worker's death loses nothing.

use std::time::Duration;

use bson::doc;
use opgate_tests::{Opgate, Usage, eventually, output, until};
use rustix::process::{Pid, Signal, kill_process};
use serde_json::json;

use super::{Shop, dead_letters};

const SPARSE_SORT: &str = "const a = []; a[4e9] = 1; a.sort()";

/// Code that does not end soon, and a part of the cause that its dead letter must give.
const STUCK: [(&str, &str); 14] = [
    (SPARSE_SORT, "`timeout`"),
    ("new Array(4e9).join('')", "`timeout`"),
    ("new Array(4e9).indexOf(1)", "`timeout`"),
    ("new Array(4e9).reverse()", "`timeout`"),
    ("new Array(4e9).copyWithin(0, 1)", "`timeout`"),
    ("Array.prototype.reverse.call({__proto__: null, length: 2 ** 53 - 1})", "`timeout`"),
    ("new Array(4e9).fill(0)", "the script"),
    ("'a'.repeat(4e6).indexOf('a'.repeat(2e6) + 'b')", "`timeout`"),
    ("/(a+)+b/.test('a'.repeat(60))", "`timeout`"),
    ("for (;;) String(7n ** 300000n)", "`timeout`"),
    ("'ab'.repeat(5e8)", "`max_memory`"),
    ("JSON.stringify(new Array(4e9))", "the script"),
    ("JSON.parse('['.repeat(1e6))", "stack"),
    ("Atomics.wait(new Int32Array(new SharedArrayBuffer(4)), 0, 0)", "the script threw"),
];

fn workers(opgate: &Opgate) -> Vec<Usage> {
    let is_worker = |child: &Usage| {
        std::fs::read_to_string(format!("/proc/{}/cmdline", child.0)).is_ok_and(|line| line.contains("--script-worker"))
    };
    opgate.usage().descendants().into_iter().filter(is_worker).collect()
}

#[tokio::test]
async fn the_time_limit_holds_in_built_ins_and_leaves_nothing_running() {
    let shop = Shop::open().await;
    let routes = "
  - name: stuck
    match: {namespace: $DB.orders}
    steps: [{transform: {script: 'e => (eval(e.document.code), e.key._id)', timeout: 100ms}}]
    sinks: [{rest: {url: '$HOOK/stuck'}}]
  - name: healthy
    match: {namespace: $DB.orders}
    steps: [{transform: {script: 'e => e.key._id'}}]
    sinks: [{rest: {url: '$HOOK/healthy'}}]";
    let opgate = Opgate::new(&shop.config("", routes)).env("OPGATE_THREADS", "2").start().await;
    let codes = STUCK.iter().map(|(code, _)| *code).chain(["1"]);
    shop.collection("orders")
        .insert_many((0..).zip(codes).map(|(id, code)| doc! {"_id": id, "code": code}))
        .await
        .unwrap();

    shop.bodies("/healthy", STUCK.len() + 1).await;
    assert_eq!(shop.bodies("/stuck", 1).await, [json!(STUCK.len())]);
    let letters = dead_letters(&opgate, STUCK.len()).await;
    assert_eq!(letters.len(), STUCK.len());
    for (id, (code, cause)) in STUCK.iter().enumerate() {
        let letter = letters.iter().find(|letter| letter["key"]["_id"] == id).expect(code);
        assert!(letter["cause"].as_str().unwrap().contains(cause), "{code}: {letter}");
    }
    let cpu = || workers(&opgate).into_iter().map(Usage::cpu).sum::<Duration>();
    until("the workers to use no CPU", async || {
        let before = cpu();
        tokio::time::sleep(Duration::from_millis(500)).await;
        cpu() == before
    })
    .await;
    // There may be none, since a worker ends after a slow call.
    until("the spent workers to end", async || workers(&opgate).len() <= 6).await;
}

#[tokio::test]
async fn a_top_level_that_is_stuck_in_a_built_in_is_refused() {
    let shop = Shop::open().await;
    let config = |script: &str| {
        let matcher = format!("{{namespace: $DB.orders, script: '{script}', timeout: 100ms}}");
        shop.config("", &format!(" [{{name: orders, match: {matcher}, sinks: [{{log: {{}}}}]}}]"))
    };
    let opgate = Opgate::run(&config("e => true")).await;
    opgate.write("stuck.yaml", &config(&format!("{SPARSE_SORT}; for (;;) a.sort(); export default e => true")));
    let mut validate = opgate_tests::opgate(&["validate", "-c", "stuck.yaml"]);
    validate.current_dir(opgate.directory());
    for refusal in [output(validate).await, opgate.cli(&["apply", "-c", "stuck.yaml"]).await] {
        assert!(refusal.stderr.contains("longer than its `timeout`"), "{}", refusal.stderr);
    }
}

#[tokio::test]
async fn a_call_whose_worker_is_killed_is_repeated_once() {
    let shop = Shop::open().await;
    let routes = "
  - name: orders
    match: {namespace: $DB.orders}
    steps: [{transform: {file: wait.js, timeout: 10m}}]
    sinks: [{rest: {url: '$HOOK/orders'}}]";
    let script = "e => {
        console.log('waiting for', e.key._id);
        while (!findId(e.key._id, {collection: 'released'}));
        return e.key._id;
    }";
    let opgate = Opgate::new(&shop.config("", routes)).file("wait.js", script).start().await;
    let kill_in_attempt = async |id: i32, attempt: usize| {
        let attempts = || opgate.logs().matches(&format!("waiting for {id}")).count();
        until("the call", async || attempts() == attempt).await;
        // An idle worker is spared. It could take the repeated call before it died, and so use up the one repeat.
        let busy = eventually("the busy worker", async || {
            let before = Vec::from_iter(workers(&opgate).into_iter().map(|worker| (worker, worker.cpu())));
            tokio::time::sleep(Duration::from_millis(200)).await;
            before.into_iter().find(|(worker, cpu)| worker.cpu() > *cpu).map(|(worker, _)| worker.0)
        })
        .await;
        kill_process(Pid::from_raw(busy as i32).unwrap(), Signal::KILL).unwrap();
    };

    shop.collection("orders").insert_one(doc! {"_id": 1}).await.unwrap();
    kill_in_attempt(1, 1).await;
    shop.collection("released").insert_one(doc! {"_id": 1}).await.unwrap();
    assert_eq!(shop.bodies("/orders", 1).await, [json!(1)]);

    shop.collection("orders").insert_one(doc! {"_id": 2}).await.unwrap();
    kill_in_attempt(2, 1).await;
    kill_in_attempt(2, 2).await;
    let letters = dead_letters(&opgate, 1).await;
    assert!(letters[0]["cause"].as_str().unwrap().contains("ended unexpectedly"), "{letters:?}");
    assert_eq!(letters[0]["key"]["_id"], 2);
}
