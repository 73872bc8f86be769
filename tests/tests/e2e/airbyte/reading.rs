//! The three ways to read a stream.

use bson::{Bson, DateTime, Decimal128, Document, Timestamp, doc, oid::ObjectId};
use mongodb::Collection;
use opgate_tests::Mongo;
use serde_json::{Value, json};

use super::connector::{Connector, configured};

const NOON: i64 = 1_772_366_400_000;

/// A collection with these documents, a connector, and a catalog that reads it in this way.
async fn set_up(
    documents: impl IntoIterator<Item = Document>,
    mode: &str,
    cursor: &[&str],
) -> (Collection<Document>, Connector, [Value; 1]) {
    let mongo = Mongo::shared().await;
    let db = mongo.database();
    let (items, connector) = (db.collection("items"), Connector::of(&mongo, &db));
    items.insert_many(documents).await.unwrap();
    let catalog = [configured(&connector.discover().await[0], mode, cursor)];
    (items, connector, catalog)
}

fn row(id: i32, millis: i64) -> Document {
    doc! {"_id": id, "at": DateTime::from_millis(NOON + millis)}
}

#[tokio::test]
async fn a_full_refresh_resumes_across_id_types() {
    let ids = (0..1000).map(Bson::from).chain((0..1000).map(|n| format!("k{n}").into()));
    let ids = ids.chain([doc! {"z": 1, "a": 2}.into(), ObjectId::new().into()]);
    let (_, connector, catalog) = set_up(ids.map(|id| doc! {"_id": id}), "full_refresh", &[]).await;

    let whole = connector.read(&catalog, &Value::Null).await.success();
    let (all, checkpoints) = (whole.ids(), whole.checkpoints());
    assert_eq!(checkpoints.iter().map(|(_, records)| *records).collect::<Vec<_>>(), [1000, 2000, 2002]);
    for (state, records) in &checkpoints[..2] {
        assert_eq!(connector.read(&catalog, state).await.success().ids(), all[*records..]);
    }
    assert_eq!(connector.read(&catalog, whole.state()).await.success().ids(), all);
    connector.validate().await;
}

#[tokio::test]
async fn records_fit_the_schema_or_say_what_they_lost() {
    let price: Decimal128 = "0.10".parse().unwrap();
    let documents = [
        doc! {"_id": 1, "n": 1, "mixed": {"a": 1}, "price": price, "stamp": Timestamp {time: 1, increment: 2}},
        doc! {"_id": 2, "n": "", "mixed": 2.5, "price": 3},
    ];
    let (items, connector, catalog) = set_up(documents, "full_refresh", &[]).await;
    items.insert_many([doc! {"_id": 3, "n": 4.0, "new": [1]}, doc! {"_id": 4, "n": "four"}]).await.unwrap();

    let run = connector.read(&catalog, &Value::Null).await.success();
    let expected = json!([
        {"_id": 1, "n": 1, "mixed": r#"{"a":1}"#, "price": 0.1, "stamp": r#"{"$timestamp":{"t":1,"i":2}}"#},
        {"_id": 2, "n": null, "mixed": "2.5", "price": 3},
        {"_id": 3, "n": 4, "new": [1]},
        {"_id": 4, "n": null},
    ]);
    assert_eq!(json!(run.data()), expected);
    assert_eq!(run.last("RECORD")["record"]["meta"]["changes"][0]["field"], "n");
    assert!(run.logs().contains("1 records have a value that does not fit"), "{}", run.logs());
    connector.validate().await;
}

#[tokio::test]
async fn a_cursor_repeats_no_row_and_misses_none() {
    // More rows share one millisecond than fit between two states.
    let rows = (1..=1500).map(|id| row(id, 1)).chain([row(1600, 2), doc! {"_id": 0}]);
    let (items, connector, catalog) = set_up(rows, "incremental", &["at"]).await;

    let first = connector.read(&catalog, &Value::Null).await.success();
    let all = first.ids();
    assert_eq!(all, (0..=1500).chain([1600]).collect::<Vec<_>>());
    assert!(first.logs().contains("cannot show deletes") && first.logs().contains("1 documents have no usable value"));
    let (middle, records) = first.checkpoints()[0];
    assert_eq!(connector.read(&catalog, middle).await.success().ids(), all[records..]);

    items.insert_many([row(1700, 2), row(1550, 2), row(-1, 3), doc! {"_id": 1800}]).await.unwrap();
    let second = connector.read(&catalog, first.state()).await.success();
    assert_eq!(second.ids(), [1550, 1700, -1]);
    assert!(second.logs().contains("2 documents have no usable value"));
    let idle = connector.read(&catalog, second.state()).await.success();
    assert!(idle.ids().is_empty() && idle.state()["stream"] == second.state()["stream"]);

    let mut by_hand = second.state().clone();
    by_hand["stream"]["stream_state"]["cursor"] = "2026-03-01T12:00:00.002Z".into();
    assert_eq!(connector.read(&catalog, &by_hand).await.success().ids(), [1550, 1600, 1700, -1]);
    connector.validate().await;
}

#[tokio::test]
async fn more_ties_than_a_state_lists_are_told_apart_by_id() {
    let (items, connector, catalog) = set_up((0..2100).map(|id| row(id, 0)), "incremental", &["at"]).await;
    let first = connector.read(&catalog, &Value::Null).await.success();
    let (late, records) = first.checkpoints()[1];
    assert_eq!(connector.read(&catalog, late).await.success().ids(), first.ids()[records..]);
    items.insert_one(row(2100, 0)).await.unwrap();
    assert_eq!(connector.read(&catalog, first.state()).await.success().ids(), [2100]);
}

#[tokio::test]
async fn a_change_stream_follows_its_snapshot_with_updates_and_deletes() {
    let (items, connector, catalog) = set_up((0..1002).map(|id| doc! {"_id": id, "n": 0}), "incremental", &[]).await;
    let first = connector.read(&catalog, &Value::Null).await.success();
    assert_eq!(first.ids(), (0..1002).collect::<Vec<_>>());

    items.update_one(doc! {"_id": 1}, doc! {"$set": {"n": 1}}).await.unwrap();
    items.delete_one(doc! {"_id": 2}).await.unwrap();
    let second = connector.read(&catalog, first.state()).await.success();
    let [updated, deleted] = second.data()[..] else { panic!("{second:?}") };
    assert_eq!((&updated["n"], &updated["_ab_cdc_deleted_at"]), (&json!(1), &Value::Null));
    assert!(updated["_ab_cdc_updated_at"].as_str() >= first.data()[1]["_ab_cdc_updated_at"].as_str());
    assert!(deleted["_id"] == 2 && deleted["_ab_cdc_deleted_at"].is_string(), "{deleted}");
    assert!(connector.read(&catalog, second.state()).await.success().ids().is_empty());
    let interrupted = first.checkpoints()[0].0;
    assert_eq!(connector.read(&catalog, interrupted).await.success().ids(), [1000, 1001, 1, 2]);

    items.drop().await.unwrap();
    items.insert_one(doc! {"_id": 1}).await.unwrap();
    let dropped = connector.read(&catalog, second.state()).await;
    assert!(dropped.code == 1 && dropped.error()["message"].as_str().unwrap().contains("dropped"), "{dropped:?}");
    connector.validate().await;
}

#[tokio::test]
async fn a_state_from_before_a_restore_asks_for_a_refresh() {
    let mongo = Mongo::private().start().await;
    let db = mongo.database();
    let items = db.collection("items");
    items.insert_one(doc! {"_id": 1}).await.unwrap();
    let snapshot = mongo.snapshot().await;
    items.insert_one(doc! {"_id": 2}).await.unwrap();
    let connector = Connector::of(&mongo, &db);
    let catalog = [configured(&connector.discover().await[0], "incremental", &[])];
    let first = connector.read(&catalog, &Value::Null).await.success();
    assert_eq!(first.ids(), [1, 2]);

    mongo.restore(&snapshot).await;
    items.insert_one(doc! {"_id": 3}).await.unwrap();
    let second = connector.read(&catalog, first.state()).await;
    assert!(second.code == 1 && second.error()["message"].as_str().unwrap().contains("restored"), "{second:?}");
}
