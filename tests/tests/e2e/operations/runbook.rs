//! Brings about each situation of docs/runbook.md, and runs the commands that the page gives for it.

use std::{collections::VecDeque, process::Command};

use bson::{Document, doc};
use mongodb::Collection;
use opgate_tests::{
    Mongo, Opgate, Reply, Search, Webhook, eventually, eventually_eq, output, programs, repository, until,
};
use serde_json::{Value, json};

use super::{Shop, apply, shows};

const CONFIG: &str = "
sources: {shop: {uri: '${MONGO_URI}'}}
state: {database: $DB_state}
routes:
  - name: orders
    match: {namespace: $DB.orders}
    steps: [{transform: {file: order.js}}]
    sinks: [{rest: {url: '$HOOK', keep_response: true, retry: {for: 1h}}}]
  - {name: search, match: {namespace: $DB.orders}, sinks: [{elastic: {url: '$SEARCH'}}]}
";
const GOOD: &str = "e => ({id: e.key._id, op: e.op})";
const WRONG: &str = "e => e.key._id == 2 ? e.no.such : {id: e.key._id, op: 'wrong'}";

/// Each section's title, with its blocks of commands.
fn sections() -> Vec<(String, VecDeque<String>)> {
    let page = std::fs::read_to_string(repository().join("docs/runbook.md")).unwrap();
    let section = |text: &str| {
        let blocks = text.split("```sh\n").skip(1).map(|rest| rest.split("```").next().unwrap().to_owned());
        (text.lines().next().unwrap().to_owned(), blocks.collect())
    };
    page.split("\n## ").skip(1).map(section).collect()
}

struct Operator {
    shop: Shop,
    opgate: Opgate,
    config: String,
    /// What is left of the section that is being followed.
    blocks: VecDeque<String>,
    /// When that section began.
    since: String,
}

impl Operator {
    async fn start(mongo: Mongo) -> Self {
        let shop = Shop { database: mongo.database(), mongo, hook: Webhook::start().await };
        let config = CONFIG.replace("$DB", shop.database.name()).replace("$HOOK", &shop.hook.url());
        let config = config.replace("$SEARCH", Search::shared().url());
        let opgate = Opgate::new(&config).file("order.js", GOOD).env("MONGO_URI", shop.mongo.uri()).start().await;
        Self { shop, opgate, config, blocks: VecDeque::new(), since: String::new() }
    }

    async fn turn_to(&mut self, title: &str) {
        self.finish();
        self.blocks = sections().into_iter().find(|(own, _)| own == title).expect(title).1;
        self.since = self.shop.between_writes().await;
    }

    fn finish(&self) {
        assert!(self.blocks.is_empty(), "these commands were not run: {:?}", self.blocks);
    }

    /// Runs the section's next block in a shell. Every command must succeed.
    async fn run(&mut self, variables: &[(&str, &str)]) -> String {
        let block = self.blocks.pop_front().expect("another block");
        let block = block.replace("shop.orders", &self.orders().namespace().to_string());
        let path =
            format!("{}:{}", programs::binary("opgate").parent().unwrap().display(), std::env::var("PATH").unwrap());
        let mut shell = Command::new("sh");
        shell.args(["-eux", "-c", &block]).current_dir(self.opgate.directory()).envs(variables.iter().copied());
        shell.env("PATH", path).env("OPGATE_SERVER", self.opgate.address()).env("SINCE", &self.since);
        output(shell).await.success().stdout
    }

    fn orders(&self) -> Collection<Document> {
        self.shop.database.collection("orders")
    }

    async fn receives(&self, id: i32, op: &str) {
        let wanted = json!({"id": id, "op": op});
        until(&wanted.to_string(), async || self.shop.hook.events().contains(&wanted)).await;
    }

    /// Waits for the insert to come as a replay, which a mere repeat does not.
    async fn receives_again(&self, id: i32) {
        let is_replay = |request: &opgate_tests::Request| {
            request.header("opgate-replay").is_some() && request.json() == json!({"id": id, "op": "insert"})
        };
        until(&format!("a replay of {id}"), async || self.shop.hook.accepted().iter().any(is_replay)).await;
    }

    async fn insert(&self, id: i32) {
        self.shop.insert([id]).await;
        self.receives(id, "insert").await;
    }

    async fn index_holds(&self, ids: &[&str]) {
        let index = self.orders().namespace().to_string();
        let held = async || Vec::from_iter(Search::shared().documents(&index).await.into_keys());
        eventually_eq("the index", Vec::from_iter(ids.iter().map(|id| id.to_string())), held).await;
    }
}

#[test]
fn the_tests_cover_every_section() {
    let titles = Vec::from_iter(sections().into_iter().map(|(title, _)| title));
    assert!(titles.len() >= 8);
    for title in titles {
        assert!(include_str!("runbook.rs").contains(&format!("turn_to(\"{title}\")")), "no test follows: {title}");
    }
}

#[tokio::test]
async fn a_wrong_script_and_a_bad_config_are_undone() {
    let mut it = Operator::start(Mongo::shared().await).await;
    it.turn_to("A wrong script went out").await;
    it.opgate.write("order.js", WRONG);
    apply(&it.opgate, &it.config, &[]).await.success();
    it.shop.insert([1, 2]).await;
    it.receives(1, "wrong").await;
    shows(&it.opgate, "/routes/0/dead_letters", 1).await;
    assert!(it.run(&[]).await.contains(&format!("+{WRONG}")));
    it.shop.insert([3]).await;
    it.opgate.write("order.js", GOOD);
    it.run(&[]).await;
    it.receives(2, "insert").await;
    it.receives(3, "insert").await;
    it.run(&[]).await;
    it.receives(1, "insert").await;
    assert!(!it.shop.hook.events().contains(&json!({"id": 3, "op": "wrong"})));

    it.turn_to("A bad config went out").await;
    apply(&it.opgate, &it.config.replacen(".orders}", ".orders, query: {total: 1}}", 1), &[]).await.success();
    it.shop.insert([4]).await;
    it.index_holds(&["1", "2", "3", "4"]).await;
    assert!(it.run(&[]).await.contains("query: {total: 1}"));
    it.insert(5).await;
    it.run(&[]).await;
    it.receives_again(4).await;
    it.finish();
}

#[tokio::test]
async fn lost_refused_and_questioned_orders_are_found_and_sent_again() {
    let mut it = Operator::start(Mongo::shared().await).await;
    it.turn_to("A receiver lost an hour").await;
    it.insert(1).await;
    it.index_holds(&["1"]).await;
    let end = it.shop.between_writes().await;
    it.run(&[("UNTIL", &end)]).await;
    it.receives_again(1).await;

    it.turn_to("An endpoint refuses one document").await;
    it.shop.hook.reply_with(|request| match request.json()["id"] == 1042 {
        true => Reply::status(500).body("no such customer"),
        false => Reply::ok(),
    });
    it.shop.insert([1042]).await;
    let refused = async || {
        let failed = it.opgate.cli(&["deliveries", "orders", "--failed", "--id", "1042", "--json"]).await.json_lines();
        failed.into_iter().find(|attempt| attempt["status"] == 500)
    };
    let attempt: Value = eventually("a refusal", refused).await;
    let (event, listed) = (attempt["event_id"].as_str().unwrap(), it.run(&[]).await);
    assert!(listed.contains(event) && listed.contains("no such customer"), "{listed}");
    it.run(&[("EVENT", event)]).await;
    shows(&it.opgate, "/routes/0/dead_letters", 1).await;
    it.shop.hook.reply_with(|_| Reply::ok());
    it.run(&[]).await;
    it.receives(1042, "read").await;

    let inserted_after = it.since.clone();
    it.turn_to("A customer asks about one order").await;
    it.since = inserted_after;
    let explained = it.run(&[]).await;
    assert!(explained.contains("orders: matched") && explained.contains(event), "{explained}");
    it.run(&[]).await;
    it.receives_again(1042).await;
    it.finish();
}

#[tokio::test]
async fn a_lost_data_directory_loses_no_change() {
    let mut it = Operator::start(Mongo::shared().await).await;
    it.turn_to("Opgate's data directory is lost").await;
    it.insert(1).await;
    it.opgate.cli(&["pause", "orders"]).await.success();
    it.shop.insert([2]).await;
    it.opgate.stop().await;
    std::fs::remove_dir_all(it.opgate.directory().join("opgate-data")).unwrap();
    it.shop.insert([3]).await;
    // The harness runs this command, with a port of its own, because it does not end.
    assert_eq!(it.blocks.pop_front().unwrap(), "opgate run -c opgate.yaml\n");
    it.opgate.restart().await;
    it.run(&[]).await;
    it.receives(2, "insert").await;
    it.receives(3, "insert").await;
    it.index_holds(&["1", "2", "3"]).await;
    it.run(&[]).await;
    shows(&it.opgate, "/healthy", true).await;
    // The page says that `$SINCE` may be a duration.
    it.opgate.cli(&["seek", "shop", "1s"]).await.success();
    it.finish();
}

#[tokio::test]
async fn sinks_catch_up_after_a_restore_and_after_the_oplog_ran_out() {
    let mut it = Operator::start(Mongo::private().tiny_oplog().start().await).await;
    it.turn_to("MongoDB was restored").await;
    it.insert(1).await;
    let snapshot = it.shop.mongo.snapshot().await;
    it.orders().delete_one(doc! {"_id": 1}).await.unwrap();
    it.insert(2).await;
    it.index_holds(&["2"]).await;
    it.shop.mongo.restore(&snapshot).await;
    it.since = it.shop.between_writes().await;
    it.shop.insert([3]).await;
    shows(&it.opgate, "/sources/0/tailer/state", "history_lost").await;
    assert!(it.run(&[]).await.contains("history_lost"));
    it.receives(1, "read").await;
    it.receives(3, "insert").await;
    it.index_holds(&["1", "3"]).await;

    it.turn_to("The oplog ran out").await;
    it.opgate.stop().await;
    it.orders().delete_one(doc! {"_id": 3}).await.unwrap();
    it.shop.insert([4, 5]).await;
    it.shop.mongo.roll_oplog().await;
    // The oldest time to seek to is the first whole second of the oplog.
    let second = || bson::DateTime::now().timestamp_millis() / 1000;
    let rolled = second();
    until("the next second", async || second() > rolled).await;
    // The oplog still holds this delete, so the webhook must get it.
    it.since = it.shop.between_writes().await;
    it.orders().delete_one(doc! {"_id": 5}).await.unwrap();
    it.opgate.process().restart();
    let state = async || it.opgate.cli(&["status"]).await.stdout.contains("history_lost");
    until("lost history", state).await;
    it.run(&[]).await;
    it.receives(4, "read").await;
    it.receives(5, "delete").await;
    it.index_holds(&["1", "4"]).await;
    it.finish();
}
