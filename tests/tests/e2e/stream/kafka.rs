//! The `kafka` sink on librdkafka's mock cluster, read by librdkafka's consumer.

use std::collections::{BTreeMap, BTreeSet};

use bson::{Document, doc, oid::ObjectId};
use opgate_tests::{Authority, Kafka, Mongo, Opgate, eventually_eq, repository};
use serde_json::{Value, json};

use super::{beside, config, expect_dead_letters, shows_in_status};

pub const PRODUCE: i32 = 0;
pub const UNKNOWN_TOPIC: i32 = 3;
const MESSAGE_TOO_LARGE: i32 = 10;
const NOT_ENOUGH_REPLICAS: i32 = 19;
pub const OUT_OF_ORDER_SEQUENCE: i32 = 45;

#[tokio::test]
async fn records_have_their_keys_partitions_and_formats_and_bad_ones_are_dead_letters() {
    let (mongo, kafka) = (Mongo::shared().await, Kafka::start(3).await);
    let (db, codecs) = (mongo.database(), ["none", "gzip", "snappy", "lz4", "zstd"]);
    let sink = |options: &str| format!("{{kafka: {{brokers: '{}', {options}}}}}", kafka.brokers());
    let packed =
        |codec| sink(&format!("name: {codec}, topic: packed, compression: {codec}, headers: {{codec: {codec}}}"));
    let routes = [
        ("packed", codecs.map(packed).join(", ")),
        ("orders", sink("topic: 'prod.{collection}', format: debezium")),
        ("notes", sink("topic: '{document.to}', key: '{document.by}', format: extended, headers: {x: '{document.x}'}")),
    ];
    let [packed, orders, notes] = ["packed", "prod.orders", "notes"].map(|topic| {
        kafka.create_topic(topic, 7);
        kafka.consumer(topic, 7)
    });
    let opgate = Opgate::run(&config(&mongo, &db, &routes)).await;

    db.collection("packed").insert_many((0..40).map(|id| doc! {"_id": "k".repeat(id + 1)})).await.unwrap();
    let id = ObjectId::parse_str("66f1c0ffee0000000000002a").unwrap();
    db.collection("orders").insert_one(doc! {"_id": id}).await.unwrap();
    db.collection::<Document>("orders").delete_one(doc! {}).await.unwrap();
    let written = [
        doc! {"to": "no spaces", "by": "ann"},
        doc! {"to": "notes"},
        doc! {"to": "notes", "by": "ann", "text": "x".repeat(1 << 20)},
        doc! {"to": "notes", "by": "ann", "n": 1_i64},
    ];
    db.collection("notes").insert_many(written).await.unwrap();

    let mut counts = BTreeMap::<_, usize>::new();
    for record in packed.wait_records(200).await {
        let event: Value = record["value"].as_str().unwrap().parse().unwrap();
        assert_eq!((&record["key"], &record["partition"]), (&event["key"]["_id"], &record["java_partition"]));
        *counts.entry(record["headers"]["codec"].as_str().unwrap().to_owned()).or_default() += 1;
    }
    assert_eq!(counts, codecs.map(|codec| (codec.to_owned(), 40)).into());

    let records = orders.wait_records(3).await;
    let key = r#"{"id":"{\"$oid\": \"66f1c0ffee0000000000002a\"}"}"#;
    assert!(records.iter().all(|record| record["key"] == key && record["partition"] == record["java_partition"]));
    let envelopes = Vec::from_iter(orders.values().iter().map(|value| json!([value["op"], value["source"]["name"]])));
    assert_eq!((json!(envelopes), &records[2]["value"]), (json!([["c", "prod"], ["d", "prod"]]), &Value::Null));

    let note = notes.wait_records(1).await.remove(0);
    assert_eq!((&note["key"], &note["headers"]), (&json!("ann"), &json!({})));
    assert_eq!(notes.values()[0]["document"]["n"], json!({"$numberLong": "1"}));
    expect_dead_letters(&opgate, &["illegal name", "no value for `{document.by}`", "max_record_size"]).await;
}

#[tokio::test]
async fn each_key_stays_in_order_and_a_retry_keeps_its_sequence_numbers_through_the_brokers_faults() {
    let (mongo, kafka) = (Mongo::shared().await, Kafka::start(2).await);
    let db = mongo.database();
    kafka.create_topic("orders", 2);
    let lead = |broker: i32| {
        (0..2).for_each(|partition| kafka.call(json!(["partition_set_leader", "orders", partition, broker])))
    };
    let fail = |error: i32, delay_ms: i32| {
        kafka.call(json!(["broker_push_request_error_rtts", 1, PRODUCE, 1, error, delay_ms]))
    };
    lead(1);
    kafka.call(json!(["topic_set_error", "orders", UNKNOWN_TOPIC]));
    let sink = format!("kafka: {{brokers: '{}', topic: orders, key: '{{document.by}}', timeout: 2s}}", kafka.brokers());
    let opgate = Opgate::run(&config(&mongo, &db, &[("orders", sink)])).await;
    let mut written = 0;
    let mut write = async |count: i32| {
        let orders = (written..written + count).map(|n| doc! {"_id": n, "by": n % 5});
        db.collection("orders").insert_many(orders).await.unwrap();
        written += count;
        written as usize
    };

    let count = write(20).await;
    shows_in_status(&opgate, "the Kafka topic `orders` does not exist").await;
    let checked = beside(&opgate, &["validate", "--connect"]).await;
    assert!(checked.code != 0 && format!("{checked:?}").contains("does not exist"), "{checked:?}");
    kafka.call(json!(["topic_set_error", "orders", 0]));
    let consumer = kafka.consumer("orders", 2);
    let arrived = async |count: usize| {
        let ids = || BTreeSet::from_iter(consumer.values().iter().map(|event| event["key"]["_id"].as_u64()));
        eventually_eq("the records", count, async || ids().len()).await;
    };
    arrived(count).await;

    // The first stores the batch, and answers too late.
    for (error, delay_ms) in [(0, 3000), (NOT_ENOUGH_REPLICAS, 0), (OUT_OF_ORDER_SEQUENCE, 0)] {
        fail(error, delay_ms);
        arrived(write(20).await).await;
        arrived(write(20).await).await;
    }
    lead(2);
    write(20).await;
    kafka.call(json!(["broker_set_down", 2]));
    write(20).await;
    lead(1);
    let count = write(20).await;
    arrived(count).await;

    fail(MESSAGE_TOO_LARGE, 0);
    write(1).await;
    expect_dead_letters(&opgate, &["MessageTooLarge"]).await;
    arrived(write(20).await - 1).await;

    // A batch is stored with no answer, and then refused. The next one must not pass for its repeat.
    fail(0, 3000);
    fail(MESSAGE_TOO_LARGE, 0);
    let doubtful = write(1).await - 1;
    arrived(doubtful).await;
    // Of the same key, so that it goes to the same partition.
    db.collection("orders").insert_one(doc! {"_id": "next", "by": doubtful as i32 % 5}).await.unwrap();
    let expected = |by: usize| {
        let numbers = (0..=doubtful).filter(|n| n % 5 == by && *n != count).map(Value::from);
        Vec::from_iter(numbers.chain((doubtful % 5 == by).then(|| "next".into())))
    };
    eventually_eq("each key's records", [0, 1, 2, 3, 4].map(expected), async || {
        let (mut records, duplicates) =
            (consumer.records(), [0, 1].map(|partition| kafka.duplicates("orders", partition)));
        records
            .retain(|record| !duplicates[record["partition"].as_u64().unwrap() as usize].contains(&record["offset"]));
        let events: Vec<Value> =
            records.iter().map(|record| record["value"].as_str().unwrap().parse().unwrap()).collect();
        let ids = |by: i32| {
            let mut ids = Vec::from_iter(
                events.iter().filter(|it| it["document"]["by"] == by).map(|it| it["key"]["_id"].clone()),
            );
            ids.dedup_by(|one, other| one == other && *one == doubtful);
            ids
        };
        [0, 1, 2, 3, 4].map(ids)
    })
    .await;
}

#[tokio::test]
async fn each_login_works_over_tls_and_a_refused_one_is_an_outage() {
    let (mongo, authority) = (Mongo::shared().await, Authority::generate());
    let (db, kafka) = (mongo.database(), Kafka::secured(&authority, "ann", "hush7c1e").await);
    let tls = format!("tls: {{ca_file: '{}'}}", authority.ca_file());
    let sink = |name: &str, mechanism: &str, password: &str, tls: &str| {
        let sasl = format!("sasl: {{mechanism: {mechanism}, username: ann, password: {password}}}");
        format!("{{kafka: {{name: {name}, brokers: '{}', topic: t, value: {name}, {sasl}, {tls}}}}}", kafka.brokers())
    };
    let mechanisms = ["plain", "scram-sha-256", "scram-sha-512"];
    let good = ("good", mechanisms.map(|name| sink(name, name, "hush7c1e", &tls)).join(", "));
    let bad = [sink("wrong", "scram-sha-256", "hush0000", &tls), sink("stranger", "plain", "hush7c1e", "tls: {}")];
    kafka.create_topic("t", 1);
    let consumer = kafka.consumer("t", 1);
    let opgate = Opgate::run(&config(&mongo, &db, &[good.clone(), ("bad", bad.join(", "))])).await;

    for name in ["good", "bad"] {
        db.collection(name).insert_one(doc! {}).await.unwrap();
    }

    shows_in_status(&opgate, "Kafka refused the login").await;
    shows_in_status(&opgate, "the broker's certificate must").await;
    let records = consumer.wait_records(3).await;
    let mut names = Vec::from_iter(records.iter().map(|record| record["value"].as_str().unwrap()));
    names.sort_unstable();
    assert_eq!(names, mechanisms);
    expect_dead_letters(&opgate, &[]).await;
    assert!(!opgate.logs().contains("hush"));
    opgate.write("good.yaml", &config(&mongo, &db, &[good]));
    beside(&opgate, &["validate", "--connect", "-c", "good.yaml"]).await.success();
}

#[tokio::test]
async fn the_outbox_example_publishes_a_row_that_its_transaction_deletes() {
    let (mongo, kafka) = (Mongo::shared().await, Kafka::start(1).await);
    let (db, topic) = (mongo.database(), "outbox.event.Order");
    let example = std::fs::read_to_string(repository().join("examples/outbox.yaml")).unwrap();
    let outbox = db.collection("outbox");
    db.create_collection("outbox").await.unwrap();
    kafka.create_topic(topic, 1);
    let consumer = kafka.consumer(topic, 1);
    let opgate = Opgate::new(&example.replace("shop", db.name())).env("MONGO_URI", mongo.uri());
    let opgate = opgate.env("KAFKA", kafka.brokers()).start().await;
    beside(&opgate, &["test"]).await.success();

    let (id, order) = (ObjectId::new(), ObjectId::new());
    let mut session = mongo.client().start_session().await.unwrap();
    session.start_transaction().await.unwrap();
    let row = doc! {"_id": id, "aggregatetype": "Order", "aggregateid": order, "payload": "paid \"twice\""};
    outbox.insert_one(row).session(&mut session).await.unwrap();
    outbox.delete_one(doc! {"_id": id}).session(&mut session).await.unwrap();
    session.commit_transaction().await.unwrap();
    outbox.insert_one(doc! {"aggregatetype": "Order", "aggregateid": 7}).await.unwrap();
    outbox
        .insert_one(doc! {"_id": 2, "aggregatetype": "Order", "aggregateid": 7, "payload": {"a": "b"}})
        .await
        .unwrap();

    let records = consumer.wait_records(2).await;
    let seen =
        Vec::from_iter(records.iter().map(|record| json!([record["key"], record["headers"]["id"], record["value"]])));
    assert_eq!(json!(seen), json!([[order.to_hex(), id.to_hex(), "paid \"twice\""], ["7", "2", r#"{"a":"b"}"#]]));
    expect_dead_letters(&opgate, &["no value for `{document.payload}`"]).await;
}
