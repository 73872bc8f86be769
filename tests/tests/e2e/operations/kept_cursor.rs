//! What `opgate apply` does to a source's cursor in MongoDB.

use bson::{Document, doc};
use futures::TryStreamExt;
use opgate_tests::ledger::{Ledger, Writer};
use opgate_tests::{Opgate, Reply, eventually, until};

use super::{Shop, apply};

/// The ids of the change streams on the shop's database. It can miss one whose `getMore` is just starting or ending.
async fn cursors(shop: &Shop) -> Vec<i64> {
    let pipeline = [
        doc! {"$currentOp": {"allUsers": true, "idleCursors": true}},
        doc! {"$match": {"ns": {"$regex": format!("^{}\\.", shop.database.name())}, "cursor.tailable": true}},
        doc! {"$group": {"_id": "$cursor.cursorId"}},
    ];
    let admin = shop.mongo.client().database("admin");
    let found: Vec<Document> = admin.aggregate(pipeline).await.unwrap().try_collect().await.unwrap();
    found.iter().map(|cursor| cursor.get_i64("_id").unwrap()).collect()
}

/// Waits until there is exactly one.
async fn cursor(shop: &Shop) -> i64 {
    eventually("one cursor", async || Some(cursors(shop).await).filter(|ids| ids.len() == 1).map(|ids| ids[0])).await
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn a_new_url_keeps_the_cursor_with_no_loss_or_reordering() {
    let (shop, ledger) = (Shop::open().await, Ledger::default());
    ledger.open("orders");
    let judge = ledger.clone();
    shop.hook.reply_with(move |request| {
        request.events().iter().for_each(|event| judge.receive("orders", event));
        Reply::ok()
    });
    let config = |path: &str| shop.config(&[("orders", "")]).replace("/orders'", &format!("{path}'"));
    let opgate = Opgate::run(&config("/0")).await;
    let writer = Writer::start(&ledger, shop.database.clone(), 7, 150);

    // A busy machine can take too long between two runs, and a new cursor is then correct.
    let mut kept = 0;
    for round in 1..=10 {
        ledger.flowing("a config change").await;
        let (before, path) = (cursor(&shop).await, format!("/{round}"));
        apply(&opgate, &config(&path), &[]).await.success();
        until("a request to the new URL", async || shop.hook.take().iter().any(|request| request.path == path)).await;
        kept += usize::from(cursor(&shop).await == before);
        if kept == 2 {
            break;
        }
    }
    assert_eq!(kept, 2, "the applies opened new cursors");

    writer.finish().await;
    ledger.settled().await;
}

#[tokio::test]
async fn a_new_route_on_another_collection_gets_its_changes() {
    let shop = Shop::open().await;
    let opgate = Opgate::run(&shop.config(&[("orders", "")])).await;
    shop.insert([1]).await;
    shop.hook.wait_events(1).await;
    let before = cursor(&shop).await;

    let (database, url) = (shop.database.name(), shop.hook.url());
    let added = format!(
        "  - {{name: refunds, match: {{namespace: {database}.refunds}}, sinks: [{{rest: {{url: '{url}/refunds'}}}}]}}\n"
    );
    apply(&opgate, &format!("{}{added}", shop.config(&[("orders", "")])), &[]).await.success();
    shop.database.collection::<Document>("refunds").insert_one(doc! {"_id": 2}).await.unwrap();
    shop.insert([3]).await;

    for (path, id) in [("/refunds", 2), ("/orders", 3)] {
        until(path, async || {
            shop.hook.accepted().iter().any(|request| request.path == path && request.json()["key"]["_id"] == id)
        })
        .await;
    }
    until("the first cursor to close", async || cursor(&shop).await != before).await;
}

#[tokio::test]
async fn a_removed_source_has_its_cursor_closed() {
    let (kept, removed) = (Shop::open().await, Shop::open().await);
    let config = |shops: &[(&str, &Shop)]| {
        let (mut sources, mut routes) = (String::new(), String::new());
        for (name, shop) in shops {
            let (database, url) = (shop.database.name(), shop.hook.url());
            sources += &format!("  {name}: {{uri: '{}'}}\n", shop.mongo.uri());
            routes += &format!(
                "  - {{name: {name}, source: {name}, match: {{namespace: {database}.orders}},
     sinks: [{{rest: {{url: '{url}/'}}}}]}}\n"
            );
        }
        format!("sources:\n{sources}routes:\n{routes}")
    };
    let opgate = Opgate::run(&config(&[("kept", &kept), ("removed", &removed)])).await;
    cursor(&removed).await;

    apply(&opgate, &config(&[("kept", &kept)]), &["--force"]).await.success();
    // Twice, since one look can miss an open cursor.
    until("the cursor to close", async || cursors(&removed).await.is_empty() && cursors(&removed).await.is_empty())
        .await;
    kept.insert([1]).await;
    assert_eq!(kept.ids(1).await, [1]);
}
