//! `write: update`.

use bson::doc;
use opgate_tests::until;
use serde_json::json;

use super::Shop;

#[tokio::test]
async fn other_writers_fields_survive_and_removed_fields_go() {
    let shop = Shop::new().await;
    // A copy that another tool wrote, with a cluster time as its version.
    let old = format!("DB.items/_doc/1?version_type=external&version={}", 1_700_000_000_u64 << 32);
    shop.request("PUT", &old, json!({"rank": 7, "stats": {"views": 9}})).await;
    shop.insert("items", [doc! {"_id": 1, "a": 1, "b": null, "stats": {"sold": 2}}, doc! {"_id": 2, "a": 2}]).await;
    let sink = "elastic: {url: URL, index: DB.items, write: update}";
    let route = format!("{{name: items, backfill: true, match: {{namespace: [DB.items, DB.stock]}}, sinks: [{sink}]}}");
    let opgate = shop.run(&[&route]).await;
    let merged = json!({"rank": 7, "a": 1, "b": null, "stats": {"views": 9, "sold": 2}});
    shop.holds("items", json!({"1": merged, "2": {"a": 2}})).await;
    opgate.cli(&["verify", "items"]).await.success();
    shop.holds("items", json!({"1": merged, "2": {"a": 2}})).await;

    shop.collection("items").replace_one(doc! {"_id": 1}, doc! {"a": 3}).await.unwrap();
    shop.insert("stock", [doc! {"_id": 2, "left": 5}]).await;
    let first = json!({"rank": 7, "a": 3, "stats": {"views": 9}});
    shop.holds("items", json!({"1": first, "2": {"a": 2, "left": 5}})).await;
    shop.delete("stock", 2).await;
    shop.holds("items", json!({"1": first, "2": {"a": 2}})).await;

    for n in 0..20 {
        shop.set("items", 1, doc! {"a": n}).await;
        shop.request("POST", "DB.items/_update/1?retry_on_conflict=50", json!({"doc": {format!("f{n}"): n}})).await;
    }
    shop.delete("items", 2).await;
    until("both writers' changes", async || match &shop.copies("items").await[..] {
        [(_, copy)] => copy["a"] == 19 && (0..20).all(|n| copy[format!("f{n}")] == n),
        _ => false,
    })
    .await;
}
