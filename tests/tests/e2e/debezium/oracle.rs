//! Debezium and Opgate read the same changes, and their records are compared byte for byte.

use std::{collections::BTreeSet, sync::Arc};

use bson::{RawDocumentBuf, doc};
use opgate_debezium::{Encoder, topic_name};
use opgate_event::{Event, EventId, Namespace, Op};
use opgate_tests::{Debezium, Mongo, Opgate, Webhook, eventually_eq, until};
use serde_json::value::RawValue;

use super::{comparable, workload};

/// The oracle's name for each form, and its `schemas` and `flatten`.
const FORMS: [(&str, bool, bool); 4] =
    [("bare", false, false), ("schemas", true, false), ("flat-bare", false, true), ("flat-schemas", true, true)];

const SOURCES: [(&str, &str); 3] = [
    ("images", "documents: exact, before: true"),
    ("stream", "documents: none"),
    ("oplog", "documents: none, read: oplog"),
];

/// A route for each source, with a sink for each form and one in Opgate's own format.
fn config(db: &str, hook: &str) -> String {
    let (mut sources, mut routes) = (String::new(), String::new());
    for (source, options) in SOURCES {
        sources += &format!("  {source}: {{uri: '${{MONGO_URI}}', {options}}}\n");
        routes += &format!("  - name: {source}\n    source: {source}\n    match: {{namespace: {db}, ops: all}}\n");
        let (people, excluded) = (format!("{db}.people"), workload::EXCLUDED.join(", "));
        routes += &format!("    steps: [fields: {{namespace: {people}, exclude: [{excluded}]}}]\n");
        routes += "    backfill: true\n    sinks:\n";
        routes += &format!("      - rest: {{url: '{hook}/plain', batch: {{max_events: 100}}}}\n");
        for (form, schemas, flatten) in FORMS {
            routes += &format!(
                "      - rest: {{name: {form}, url: '{hook}/{source}/{form}', batch: {{max_events: 100}}, format: debezium, \
                 topic_prefix: prod, schemas: {schemas}, flatten: {flatten}}}\n"
            );
        }
    }
    format!("sources:\n{sources}routes:\n{routes}")
}

fn received(hook: &Webhook, path: &str) -> BTreeSet<String> {
    let batches = hook.accepted().into_iter().filter(|request| request.path == path);
    let values = batches.flat_map(|batch| serde_json::from_str::<Vec<Box<RawValue>>>(batch.text()).unwrap());
    values.map(|value| comparable(value.get())).collect()
}

fn has_text(hook: &Webhook, path: &str, text: &str) -> bool {
    hook.accepted().iter().rev().any(|request| request.path == path && request.text().contains(text))
}

/// Some values that only `one` has, each from a little before where it leaves the closest of `other`.
fn only_in(one: &BTreeSet<String>, other: &BTreeSet<String>) -> Vec<String> {
    let excerpt = |value: &String| {
        let shared = |other: &String| value.chars().zip(other.chars()).take_while(|(a, b)| a == b).count();
        let start = other.iter().map(shared).max().unwrap_or(0).saturating_sub(100);
        value.chars().skip(start).take(200).collect()
    };
    one.difference(other).take(4).map(excerpt).collect()
}

/// `OPGATE_TEST_SEED` picks other changes.
#[tokio::test]
async fn records_equal_those_of_the_real_connector() {
    let seed = std::env::var("OPGATE_TEST_SEED").map_or(21, |seed| seed.parse().unwrap());
    let (mongo, hook) = (Mongo::shared().await, Webhook::start().await);
    let db = mongo.database();
    let existing = [doc! {"_id": 1, "n": 1_i64}, doc! {"_id": 2}, doc! {"_id": 3, "note": "last read"}];
    workload::create(&db, "orders").await.insert_many(existing).await.unwrap();

    let excluded = workload::EXCLUDED.map(|path| format!("{}.people.{path}", db.name())).join(",");
    let spawn = |mode: &[&str]| {
        let shared = ["topic.prefix=prod", &format!("field.exclude.list={excluded}")];
        Debezium::spawn(mongo.uri(), db.name(), &[&shared, mode].concat())
    };
    let with_images =
        spawn(&["capture.mode=change_streams_update_full_with_pre_image", "capture.mode.full.update.type=post_image"]);
    let without = spawn(&["capture.mode=change_streams"]);
    let _opgate = Opgate::new(&config(db.name(), &hook.url())).env("MONGO_URI", mongo.uri()).start().await;
    with_images.wait_for("last read").await;
    without.wait_for("last read").await;
    let has_snapshot = |path: String| received(&hook, &path).len() == 3;
    let has_all = |(source, _): &(&str, &str)| FORMS.iter().all(|(form, ..)| has_snapshot(format!("/{source}/{form}")));
    until("the backfills", async || SOURCES.iter().all(has_all)).await;

    workload::run(&db, seed).await;
    with_images.wait_for("the end").await;
    without.wait_for("the end").await;

    let mut expected = Vec::new();
    for ((source, _), oracle) in SOURCES.into_iter().zip([&with_images, &without, &without]) {
        for (form, _, flatten) in FORMS {
            // A webhook gets no tombstones, and null for a flattened delete.
            let values = oracle.records(form).into_iter().filter_map(|it| it.value.or(flatten.then(|| "null".into())));
            let theirs: BTreeSet<_> = values.map(|value| comparable(&value)).collect();
            assert!(theirs.len() > 100, "{form}: only {} records", theirs.len());
            // Opgate also flattens what stops Debezium.
            expected.push((format!("/{source}/{form}"), theirs, if flatten { oracle.unflattened() } else { 0 }));
        }
    }
    // The comparison is slow, so it begins only when it is likely to hold.
    for (path, ..) in &expected {
        until(path, async || has_text(&hook, path, "the end")).await;
    }
    let difference = |(path, theirs, spare): &(String, BTreeSet<String>, usize)| {
        let ours = received(&hook, path);
        let is_equal = theirs.is_subset(&ours) && ours.len() <= theirs.len() + spare;
        (!is_equal).then(|| format!("{path} lacks {:?} and has {:?}", only_in(theirs, &ours), only_in(&ours, theirs)))
    };
    eventually_eq("the same values", Vec::new(), async || expected.iter().filter_map(difference).collect()).await;
    assert_keys(&without, db.name());

    // The source's other sinks do not see the transactions that were recorded for this format.
    until("the plain events", async || has_text(&hook, "/plain", "\"paid\"")).await;
    assert!(!has_text(&hook, "/plain", "provenance"));
}

/// A webhook gets no keys, so they come from the encoder itself.
fn assert_keys(oracle: &Debezium, db: &str) {
    let namespace = Arc::new(Namespace { source: "s".into(), db: db.into(), collection: workload::ODD_NAME.into() });
    let topic = topic_name(&format!("prod.{namespace}")).into_owned();
    for (form, schemas, flatten) in FORMS {
        let encoder = Encoder::new(&opgate_config::Debezium { schemas, flatten, ..Default::default() }, Some("prod."));
        let mut ours = Vec::new();
        for (id, op) in workload::ids().iter().flat_map(|id| [(id, Op::Insert), (id, Op::Delete)]) {
            let key = Some(RawDocumentBuf::try_from(doc! {"_id": id, "shard": 1}).unwrap().into());
            let (event, mut bytes) = (Event { key, ..Event::new(EventId(0), op, namespace.clone()) }, Vec::new());
            encoder.key(&mut bytes, &event);
            let key = String::from_utf8(bytes).unwrap();
            ours.push(format!("{key} has a value: {}", encoder.value(&mut Vec::new(), &event)));
            ours.extend(encoder.has_tombstone(&event).then(|| format!("{key} has a value: false")));
        }
        let records = oracle.records(form).into_iter().filter(|record| record.topic == topic);
        let theirs: Vec<_> = records.map(|it| format!("{} has a value: {}", it.key, it.value.is_some())).collect();
        assert!(theirs.len() > workload::ids().len() && (flatten || theirs.len() == ours.len()), "{form}: {theirs:?}");
        let (ours, theirs) = (BTreeSet::from_iter(ours), BTreeSet::from_iter(theirs));
        assert_eq!(theirs.difference(&ours).collect::<Vec<_>>(), Vec::<&String>::new(), "{form}");
    }
}
