//! `_ab_cdc_cursor`, and the catalogs and states that were saved before it existed.

use bson::{Document, doc};
use opgate_tests::Mongo;
use serde_json::{Value, json};

use super::connector::{Connector, Run, configured};

const CURSOR: &str = "_ab_cdc_cursor";

fn cursors(run: &Run) -> Vec<i64> {
    run.data().iter().map(|data| data[CURSOR].as_i64().unwrap_or_else(|| panic!("no cursor in {data}"))).collect()
}

#[tokio::test]
async fn the_cursor_rises_with_every_change() {
    let mongo = Mongo::shared().await;
    let db = mongo.database();
    let (items, connector) = (db.collection::<Document>("items"), Connector::of(&mongo, &db));
    items.insert_one(doc! {"_id": -1, "n": 0}).await.unwrap();
    let stream = connector.discover().await.remove(0);
    assert_eq!(stream["default_cursor_field"], json!([CURSOR]));
    let catalog = [configured(&stream, "incremental", &[CURSOR])];
    let snapshot = connector.read(&catalog, &Value::Null).await.success();

    // More changes share a cluster time than fit between two states.
    let mut session = mongo.client().start_session().await.unwrap();
    session.start_transaction().await.unwrap();
    items.insert_many((0..1100).map(|id| doc! {"_id": id})).session(&mut session).await.unwrap();
    for n in 1..=3 {
        items.update_one(doc! {"_id": -1}, doc! {"$set": {"n": n}}).session(&mut session).await.unwrap();
    }
    items.delete_one(doc! {"_id": 0}).session(&mut session).await.unwrap();
    session.commit_transaction().await.unwrap();
    let second = connector.read(&catalog, snapshot.state()).await.success();
    items.insert_many((2000..2100).map(|id| doc! {"_id": id})).await.unwrap();
    let third = connector.read(&catalog, second.state()).await.success();

    let all = [&snapshot, &second, &third].map(cursors).concat();
    assert!(all.len() == 1205 && all.is_sorted_by(|a, b| a < b), "{all:?}");
    let (inside_transaction, records) = second.checkpoints()[0];
    assert_eq!(cursors(&connector.read(&catalog, inside_transaction).await.success()), all[1 + records..]);
    let refreshed = connector.read(&catalog, &Value::Null).await.success();
    assert!(cursors(&refreshed).iter().min() > all.last());
    connector.validate().await;
}

#[tokio::test]
async fn a_catalog_and_a_state_without_the_cursor_keep_working() {
    let mongo = Mongo::shared().await;
    let db = mongo.database();
    let (items, connector) = (db.collection::<Document>("items"), Connector::of(&mongo, &db));
    items.insert_one(doc! {"_id": 1, CURSOR: 5}).await.unwrap();
    let mut stream = connector.discover().await.remove(0);
    stream["default_cursor_field"] = json!(["_ab_cdc_updated_at"]);
    stream["json_schema"]["properties"].as_object_mut().unwrap().remove(CURSOR);
    let catalog = [configured(&stream, "incremental", &["_ab_cdc_updated_at"])];
    let first = connector.read(&catalog, &Value::Null).await.success();
    let mut state = first.state().clone();
    state["stream"]["stream_state"].as_object_mut().unwrap().remove("change_cursor");

    items.insert_one(doc! {"_id": 2, CURSOR: 6}).await.unwrap();
    items.delete_one(doc! {"_id": 1}).await.unwrap();
    let second = connector.read(&catalog, &state).await.success();
    assert_eq!(second.ids(), [2, 1]);
    assert!([cursors(&first), cursors(&second)].concat().is_sorted_by(|a, b| a < b));

    // This stream was being read by the collection's own field of that name.
    state["stream"]["stream_state"] = json!({"format": 1, "cursor_field": CURSOR, "cursor": 6});
    let own = connector.read(&[configured(&stream, "incremental", &[CURSOR])], &state).await.success();
    assert_eq!(own.data(), [&json!({"_id": 2, CURSOR: 6})]);
}
