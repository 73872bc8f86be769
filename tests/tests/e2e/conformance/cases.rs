//! The cases. A document is `{id, n, at}`, and each change raises its `n` by one.

use std::collections::{BTreeMap, HashMap};

use bson::{Document, doc};
use mongodb::Collection;
use opgate_tests::{Mongo, Opgate, eventually, eventually_eq, until};
use serde_json::Value;

use super::{SECRET, Subject};

const DOCUMENTS: i64 = 8;
/// Epoch milliseconds.
const AT: i64 = 1_772_323_200_000;
/// More than one message of the bus can carry.
const LARGE: usize = 2 << 20;

struct Run<S> {
    subject: S,
    opgate: Opgate,
    items: Collection<Document>,
    /// By `id`, the `n` that the sink must end on.
    newest: BTreeMap<i64, i64>,
}

pub async fn run<S: Subject>() {
    let mongo = Mongo::shared().await;
    let database = mongo.database();
    let subject = S::open(&mongo, &database).await;
    let (db, (sink, target)) = (database.name(), subject.config());
    let state = if S::WRITES_TO_STATE { "uri: '${TARGET}'" } else { "" };
    let config = format!(
        "sources: {{shop: {{uri: '{}'}}}}\nstate: {{database: {db}_state, {state}}}\n\
         routes: [{{name: r, match: {{namespace: {db}.items}}, sinks: [{sink}]}}]",
        mongo.uri()
    );
    let opgate = Opgate::new(&config).env("TARGET", &target).start().await;
    let mut run = Run { subject, opgate, items: database.collection("items"), newest: BTreeMap::new() };
    let started = jiff::Timestamp::now().to_string();

    run.order().await;
    run.crash().await;
    run.outage().await;
    run.replay(&started).await;
    run.bad_event().await;
    run.large_event().await;
    run.secret().await;
    run.subject.clean_up().await;
}

impl<S: Subject> Run<S> {
    async fn order(&mut self) {
        self.change_all(5).await;
        self.settle("the first changes").await;
    }

    async fn crash(&mut self) {
        self.change_all(3).await;
        self.opgate.process().kill();
        self.change_all(1).await;
        self.opgate.restart().await;
        self.settle("the changes around a crash").await;
    }

    /// It is shown in status and waited out, and costs no event.
    async fn outage(&mut self) {
        if !self.subject.set_reachable(false) {
            return;
        }
        self.change_all(2).await;
        let has_problem = async || self.status().await["routes"][0]["sinks"][0]["publisher"]["problem"].is_object();
        until("the outage to show in status", has_problem).await;
        self.secret().await;
        self.subject.set_reachable(true);
        self.settle("the changes during an outage").await;
        assert_eq!(self.dead_letters().await, Vec::<Value>::new());
    }

    /// A mirror ends as it was. Any other sink gets the changes again, with the ids that they had.
    async fn replay(&mut self, started: &str) {
        let firsts = |events: Vec<Value>| events.iter().filter(|event| change(event) == (0, 0)).count();
        let before = firsts(self.subject.events(&self.opgate).await);
        self.opgate.cli(&["seek", "shop", started]).await.success();
        self.change_all(1).await;
        assert!(firsts(self.settle("the changes after a replay").await) > before || S::MIRRORS, "nothing came again");
    }

    /// It is a dead letter by itself, and holds up neither other documents nor its own next change.
    async fn bad_event(&mut self) {
        self.items.insert_one(doc! {"_id": 100, "id": 100, "n": 0, "at": "yesterday"}).await.unwrap();
        self.newest.extend((!S::REFUSES).then_some((100, 0)));
        self.change_all(1).await;
        self.settle("the changes after a bad event").await;
        if S::REFUSES {
            eventually("a dead letter", async || self.dead_letters().await.pop()).await;
        }
        self.change(100, Document::new()).await;
        self.settle("the corrected document").await;
        assert_eq!(self.dead_letters().await.len(), usize::from(S::REFUSES));
    }

    async fn large_event(&mut self) {
        self.change(200, doc! {"text": "x ".repeat(LARGE / 2)}).await;
        let events = self.settle("a large event").await;
        let text = events.iter().find_map(|event| event["document"]["text"].as_str());
        assert_eq!(text.map(str::len), S::HOLDS_TEXT.then_some(LARGE));
    }

    async fn secret(&self) {
        for (place, text) in [
            ("the log", self.opgate.logs()),
            ("status", self.status().await.to_string()),
            ("the metrics", self.opgate.get("/metrics").await.unwrap().1),
            ("a dead letter", Value::from(self.dead_letters().await).to_string()),
        ] {
            assert!(!text.contains(SECRET), "{place} shows the secret");
        }
    }

    async fn change_all(&mut self, times: usize) {
        for id in (0..times).flat_map(|_| 0..DOCUMENTS) {
            self.change(id, Document::new()).await;
        }
    }

    /// A replacement carries its document, where an update's would be looked up later.
    async fn change(&mut self, id: i64, mut fields: Document) {
        let n = *self.newest.entry(id).and_modify(|n| *n += 1).or_insert(0);
        fields.extend(doc! {"id": id, "n": n, "at": AT});
        self.items.replace_one(doc! {"_id": id}, fields).upsert(true).await.unwrap();
    }

    /// Waits until each document ends on its newest change, and judges how it got there.
    async fn settle(&self, what: &str) -> Vec<Value> {
        let mut events = Vec::new();
        eventually_eq(what, self.newest.clone(), async || {
            events = self.subject.events(&self.opgate).await;
            events.iter().map(change).collect()
        })
        .await;
        if S::MIRRORS {
            assert_eq!(events.len(), self.newest.len(), "{what}: a document is held twice");
            return events;
        }
        let mut ids = HashMap::new();
        for event in &events {
            let ((id, n), event_id) = (change(event), event["id"].as_str().unwrap());
            assert!(n == 0 || ids.contains_key(&(id, n - 1)), "{what}: change {n} of {id} overtook the one before");
            assert_eq!(*ids.entry((id, n)).or_insert(event_id), event_id, "{what}: a repeat has another id");
        }
        events
    }

    async fn status(&self) -> Value {
        self.opgate.cli(&["status", "--json"]).await.json()
    }

    async fn dead_letters(&self) -> Vec<Value> {
        self.opgate.cli(&["dead-letters", "list", "--json"]).await.success().json_lines()
    }
}

/// `(id, n)`
fn change(event: &Value) -> (i64, i64) {
    ["id", "n"].map(|field| event["document"][field].as_i64().unwrap()).into()
}
