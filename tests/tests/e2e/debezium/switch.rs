//! The switch that docs/debezium.md shows, with an imported config and a Kafka consumer.

use std::collections::BTreeMap;

use bson::{Document, doc};
use mongodb::Collection;
use opgate_tests::{Debezium, Kafka, Mongo, Opgate, eventually, eventually_eq};

use super::{
    comparable,
    import::{connector, import},
};

/// Each key's values in order, with None for a tombstone.
type Topic = BTreeMap<String, Vec<Option<String>>>;

fn by_key(records: impl Iterator<Item = (String, Option<String>)>, phases: &[&str]) -> Topic {
    let mut topic = Topic::new();
    for (key, value) in records.filter(|(key, _)| phases.iter().any(|phase| key.contains(phase))) {
        let (values, value) = (topic.entry(key).or_default(), value.as_deref().map(comparable));
        // Either may repeat a record.
        if !values.contains(&value) {
            values.push(value);
        }
    }
    topic
}

async fn write(people: &Collection<Document>, phase: &str) {
    for n in 0..5 {
        let id = format!("{phase} {n}");
        people.insert_one(doc! {"_id": &id, "password": "hidden"}).await.unwrap();
        people.update_one(doc! {"_id": &id}, doc! {"$set": {"n": n, "password": "hidden too"}}).await.unwrap();
        people.delete_one(doc! {"_id": &id}).await.unwrap();
    }
    people.insert_one(doc! {"_id": format!("{phase} done")}).await.unwrap();
}

#[tokio::test]
async fn opgate_writes_all_that_debezium_would_have_written_after_its_offset() {
    let (mongo, kafka) = (Mongo::shared().await, Kafka::start(1).await);
    let db = mongo.database();
    let people = db.collection::<Document>("people");
    people.insert_one(doc! {"_id": "existing"}).await.unwrap();
    // As in orders.json, the lists spell the collection in another case.
    let included = format!("collection.include.list={}.People", db.name());
    let excluded = format!("field.exclude.list={}.PEOPLE.password", db.name());
    let debezium = Debezium::spawn(
        mongo.uri(),
        db.name(),
        &["topic.prefix=prod", "capture.mode=change_streams", &included, &excluded],
    );
    debezium.wait_for("existing").await;
    write(&people, "early").await;
    debezium.wait_for("early done").await;
    let seconds = eventually("an offset", async || debezium.offset_seconds()).await;
    debezium.stop().await;
    let seconds = debezium.offset_seconds().unwrap_or(seconds);
    write(&people, "between").await;

    let imported = import(&connector("orders.json").replace("shop", db.name())).await.success().stdout;
    let start = jiff::Timestamp::from_second(seconds - 1).unwrap();
    let config = imported.replace("backfill: true\n", "backfill: false\n");
    let config = config.replace("documents: none", &format!("documents: none\n    start: \"{start}\""));
    let name = format!("prod.{}.people", db.name());
    kafka.create_topic(&name, 4);
    let consumer = kafka.consumer(&name, 4);
    let _opgate =
        Opgate::new(&config).env("MONGO_URI", mongo.uri()).env("KAFKA_BROKERS", kafka.brokers()).start().await;
    write(&people, "late").await;

    // Debezium goes on from its offset, to show what it would have written.
    debezium.restart();
    debezium.wait_for("late done").await;
    let theirs = debezium.records("bare").into_iter().map(|record| (record.key, record.value));
    let theirs = by_key(theirs, &["between", "late"]);
    assert_eq!(theirs.values().map(Vec::len).sum::<usize>(), 42);
    eventually_eq("the topic", theirs, async || {
        let text = |record: &serde_json::Value, part: &str| record[part].as_str().map(str::to_owned);
        let records = consumer.records();
        assert!(records.iter().all(|record| record["partition"] == record["java_partition"]));
        by_key(records.iter().map(|record| (text(record, "key").unwrap(), text(record, "value"))), &["between", "late"])
    })
    .await;
}
