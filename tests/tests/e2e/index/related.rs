//! Indexes that relations keep current: views, and ids that are stored as another type.

use bson::{doc, oid::ObjectId};
use opgate_tests::Opgate;
use serde_json::json;

use super::{Shop, apply};

#[tokio::test]
async fn a_row_that_leaves_a_view_leaves_the_index() {
    let shop = Shop::new().await;
    let orders = [doc! {"_id": 1, "by": "ann", "skus": ["a", "b"]}, doc! {"_id": 2, "by": "bob", "skus": ["c"]}];
    shop.insert("orders", orders).await;
    let lines = vec![doc! {"$unwind": "$skus"}, doc! {"$project": {"_id": "$skus", "order": "$_id"}}];
    let buyers = vec![doc! {"$group": {"_id": "$by", "n": {"$sum": 1}}}];
    for (view, pipeline) in [("lines", lines), ("buyers", buyers)] {
        shop.db.run_command(doc! {"create": view, "viewOn": "orders", "pipeline": pipeline}).await.unwrap();
    }
    let relate =
        "relate: [{from: DB.orders, to: DB.lines, to_field: order}, {from: DB.orders, from_field: by, to: DB.buyers}]";
    let route = |view| {
        format!("{{name: {view}, backfill: true, match: {{namespace: DB.{view}}}, sinks: [elastic: {{url: URL}}]}}")
    };
    let opgate = Opgate::run(&shop.config(relate, &[&route("lines"), &route("buyers")])).await;
    shop.holds("lines", json!({"a": {"order": 1}, "b": {"order": 1}, "c": {"order": 2}})).await;
    shop.holds("buyers", json!({"ann": {"n": 1}, "bob": {"n": 1}})).await;

    shop.set("orders", 1, doc! {"skus": ["b", "d"]}).await;
    shop.holds("lines", json!({"b": {"order": 1}, "c": {"order": 2}, "d": {"order": 1}})).await;
    opgate.kill();
    shop.delete("orders", 1).await;
    opgate.restart().await;
    shop.holds("lines", json!({"c": {"order": 2}})).await;
    shop.holds("buyers", json!({"bob": {"n": 1}})).await;
}

#[tokio::test]
async fn a_row_that_was_indexed_before_its_relation_leaves_too() {
    let shop = Shop::new().await;
    shop.insert("orders", [doc! {"_id": 1, "skus": ["a", "b"]}]).await;
    let pipeline = vec![doc! {"$unwind": "$skus"}, doc! {"$project": {"_id": "$skus", "order": "$_id"}}];
    shop.db.run_command(doc! {"create": "lines", "viewOn": "orders", "pipeline": pipeline}).await.unwrap();
    let route = "{name: lines, backfill: true, match: {namespace: DB.lines}, sinks: [elastic: {url: URL}]}";
    let opgate = shop.run(&[route]).await;
    shop.holds("lines", json!({"a": {"order": 1}, "b": {"order": 1}})).await;

    apply(&opgate, &shop.config("relate: [{from: DB.orders, to: DB.lines, to_field: order}]", &[route])).await;
    shop.set("orders", 1, doc! {"skus": ["b"]}).await;
    shop.holds("lines", json!({"b": {"order": 1}})).await;
}

#[tokio::test]
async fn a_hex_string_and_an_object_id_find_each_other() {
    let (shop, user, post) = (Shop::new().await, ObjectId::new(), ObjectId::new());
    shop.insert("users", [doc! {"_id": user, "name": "Ann"}]).await;
    shop.insert("shelves", [doc! {"_id": "7", "name": "top"}]).await;
    shop.insert("posts", [doc! {"_id": post, "user": user.to_hex(), "shelf": 7}]).await;
    let relate = "relate: [{from: DB.users, to: DB.posts, to_field: user}, {from: DB.likes, from_field: post, to: DB.posts}, \
                  {from: DB.shelves, to: DB.posts, to_field: shelf, to_type: number}]";
    let route = r#"{name: posts, backfill: true, match: {namespace: DB.posts}, sinks: [elastic: {url: URL}], steps: [
        lookup: {from: users, local_field: user, as: by},
        lookup: {from: likes, local_field: _id, foreign_field: post, as: likes, many: true},
        map: {script: "d => ({by: d.by.name, likes: d.likes.length, shelf: findId('7', {collection: 'shelves'}).name})"}]}"#;
    let _opgate = Opgate::run(&shop.config(relate, &[route])).await;
    let shown = |by: &str, likes: i32, shelf: &str| json!({post.to_hex(): {"by": by, "likes": likes, "shelf": shelf}});
    shop.holds("posts", shown("Ann", 0, "top")).await;
    shop.set("users", user, doc! {"name": "Anna"}).await;
    shop.holds("posts", shown("Anna", 0, "top")).await;
    shop.insert("likes", [doc! {"post": post.to_hex()}]).await;
    shop.holds("posts", shown("Anna", 1, "top")).await;
    shop.set("shelves", "7", doc! {"name": "low"}).await;
    shop.holds("posts", shown("Anna", 1, "low")).await;
}
