//! `opgate discover`.

use bson::{Bson, DateTime, Document, doc, oid::ObjectId};
use opgate_tests::{Mongo, opgate, output};
use serde_json::json;

#[tokio::test]
async fn a_field_in_only_the_last_documents_is_found() {
    let mongo = Mongo::shared().await;
    let db = mongo.database();
    let documents = (0..20_000).map(|id| {
        if id < 19_900 {
            doc! {"_id": id}
        } else {
            doc! {"_id": id, "rare": true}
        }
    });
    db.collection::<Document>("big").insert_many(documents).await.unwrap();
    let discover = |more: &[&str]| output(opgate(&[&["discover", "--uri", mongo.uri(), db.name()], more].concat()));

    let table = discover(&[]).await.success().stdout;
    let last: Vec<_> = table.lines().last().unwrap().split_whitespace().collect();
    assert_eq!(last, ["big", "rare", "boolean", "100", "of", "20000", "bool"]);
    assert!(discover(&["--sample", "50"]).await.success().stdout.contains("50 of 50"));
}

#[tokio::test]
async fn types_come_from_the_values_that_are_not_empty() {
    let mongo = Mongo::shared().await;
    let db = mongo.database();
    let documents = [
        doc! {"count": 1, "price": 1, "mixed": 1, "at": DateTime::now(), "tags": [], "never": Bson::Null, "$a.b": {}},
        doc! {"count": "", "price": 1.5, "mixed": "one", "at": Bson::Null, "owner": ObjectId::new()},
    ];
    db.collection::<Document>("items").insert_many(documents).await.unwrap();
    db.create_collection("empty").await.unwrap();

    let schemas = output(opgate(&["discover", "--uri", mongo.uri(), db.name(), "--json"])).await.success().json();
    let of = |kind: &str| json!({"type": [kind, "null"]});
    let expected = json!({
        "_id": of("string"), "count": of("integer"), "price": of("number"), "mixed": of("string"), "tags": of("array"),
        "at": {"type": ["string", "null"], "format": "date-time"}, "never": of("string"), "$a.b": of("object"),
        "owner": of("string"),
    });
    assert_eq!((&schemas["items"]["properties"], &schemas["empty"]["properties"]), (&expected, &json!({})));

    let missing = output(opgate(&["discover", "--uri", mongo.uri(), mongo.database().name()])).await;
    assert!(missing.code == 1 && missing.stderr.contains("check its name"), "{missing:?}");
}
