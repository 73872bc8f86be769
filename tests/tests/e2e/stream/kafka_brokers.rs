//! The `kafka` sink and what real brokers do beyond the mock: their limits, their rarer answers, and late requests.

use bson::{Document, doc};
use opgate_tests::{Authority, Kafka, Mongo, Opgate, eventually_eq};
use serde_json::{Value, json};

use super::{
    config, expect_dead_letters,
    kafka::{OUT_OF_ORDER_SEQUENCE, PRODUCE, UNKNOWN_TOPIC},
    shows_in_status,
};

const CORRUPT_MESSAGE: i32 = 2;
const DUPLICATE_SEQUENCE: i32 = 46;
const INVALID_PRODUCER_EPOCH: i32 = 47;

fn refuse_once(kafka: &Kafka, error: i32) {
    kafka.call(json!(["broker_push_request_error_rtts", 1, PRODUCE, 1, error, 0]));
}

/// A broker refuses a late request from an earlier epoch. One from an earlier producer id, it stores after newer changes.
#[tokio::test]
async fn numbers_start_again_in_a_new_epoch_unless_the_producer_id_is_refused() {
    let (mongo, kafka) = (Mongo::shared().await, Kafka::start(1).await);
    let db = mongo.database();
    kafka.create_topic("t", 1);
    let sink = format!("kafka: {{brokers: '{}', topic: t}}", kafka.brokers());
    let _opgate = Opgate::run(&config(&mongo, &db, &[("orders", sink)])).await;

    for (at, error) in [0, OUT_OF_ORDER_SEQUENCE, DUPLICATE_SEQUENCE, INVALID_PRODUCER_EPOCH].into_iter().enumerate() {
        refuse_once(&kafka, error);
        db.collection("orders").insert_one(doc! {}).await.unwrap();
        eventually_eq(&format!("a batch after the error {error}"), at + 1, async || kafka.producers("t", 0).len())
            .await;
    }

    let producers = kafka.producers("t", 0);
    let seen = Vec::from_iter(producers.iter().map(|(id, epoch)| (*id == producers[0].0, *epoch)));
    assert_eq!(seen, [(true, 0), (true, 1), (true, 2), (false, 0)]);
}

#[tokio::test]
async fn a_corrupt_batch_is_sent_again_unless_a_compacted_topic_misses_its_key() {
    let (mongo, kafka) = (Mongo::shared().await, Kafka::start(1).await);
    let db = mongo.database();
    kafka.create_topic("t", 1);
    let sink = format!("kafka: {{brokers: '{}', topic: t}}", kafka.brokers());
    let text = config(&mongo, &db, &[("orders", sink)]).replace("match: {", "match: {ops: [insert, drop], ");
    let (opgate, orders) = (Opgate::run(&text).await, db.collection::<Document>("orders"));

    refuse_once(&kafka, CORRUPT_MESSAGE);
    orders.insert_one(doc! {}).await.unwrap();
    eventually_eq("the insert", 1, async || kafka.producers("t", 0).len()).await;
    refuse_once(&kafka, CORRUPT_MESSAGE);
    orders.drop().await.unwrap();

    expect_dead_letters(&opgate, &["which has no key"]).await;
}

#[tokio::test]
async fn order_by_holds_across_topics() {
    let (mongo, kafka) = (Mongo::shared().await, Kafka::start(1).await);
    let db = mongo.database();
    kafka.create_topic("orders", 1);
    kafka.create_topic("payments", 1);
    kafka.call(json!(["topic_set_error", "orders", UNKNOWN_TOPIC]));
    let options = "topic: '{document.to}', order_by: '{document.by}'";
    let sink = format!("kafka: {{brokers: '{}', {options}}}", kafka.brokers());
    let opgate = Opgate::run(&config(&mongo, &db, &[("items", sink)])).await;

    let items = ["orders", "payments"].map(|to| doc! {"to": to, "by": "ann"});
    db.collection("items").insert_many(items).await.unwrap();
    shows_in_status(&opgate, "the Kafka topic `orders` does not exist").await;
    assert!(kafka.producers("payments", 0).is_empty(), "the payment came before its order");
    kafka.call(json!(["topic_set_error", "orders", 0]));

    let batches = async || ["orders", "payments"].map(|topic| kafka.producers(topic, 0).len());
    eventually_eq("each topic's batches", [1, 1], batches).await;
}

/// The gateway closes the connection on a request over 1 MiB.
#[tokio::test]
async fn a_backlog_for_many_partitions_goes_in_requests_that_a_broker_takes() {
    let (mongo, authority) = (Mongo::shared().await, Authority::generate());
    let (db, kafka) = (mongo.database(), Kafka::secured(&authority, "ann", "hush7c1e").await);
    kafka.create_topic("t", 8);
    let consumer = kafka.consumer("t", 8);
    let login = format!("sasl: {{username: ann, password: hush7c1e}}, tls: {{ca_file: '{}'}}", authority.ca_file());
    // Records much larger than their events, so that one call has several megabytes of them.
    let value = "{document.text}".repeat(100);
    let sink = format!("kafka: {{brokers: '{}', topic: t, value: '{value}', {login}}}", kafka.brokers());
    let _opgate = Opgate::run(&config(&mongo, &db, &[("orders", sink)])).await;

    let orders = (0..30).map(|id| doc! {"_id": id, "text": "x".repeat(1000)});
    db.collection("orders").insert_many(orders).await.unwrap();

    let key = |record: &Value| record["key"].as_str().unwrap().parse::<i32>().unwrap();
    let mut keys = Vec::from_iter(consumer.wait_records(30).await.iter().map(key));
    keys.sort_unstable();
    assert_eq!(keys, Vec::from_iter(0..30));
}
