//! `order_by` on a webhook, where requests run side by side.

use std::sync::{
    Arc,
    atomic::{AtomicBool, Ordering},
};

use bson::doc;
use opgate_tests::{Mongo, Opgate, Reply, Webhook};

use super::config;

#[tokio::test]
async fn a_failing_event_holds_back_its_value_and_its_document_and_nothing_else() {
    let (mongo, hook, is_refusing) = (Mongo::shared().await, Webhook::start().await, Arc::new(AtomicBool::new(true)));
    let (db, refuses) = (mongo.database(), is_refusing.clone());
    hook.reply_with(move |request| {
        match request.json()["document"]["step"] == "first" && refuses.load(Ordering::SeqCst) {
            true => Reply::status(500),
            false => Reply::ok(),
        }
    });
    let sink = format!("rest: {{url: '{}', order_by: '{{document.customer}}', retry: {{for: 1h}}}}", hook.url());
    let _opgate = Opgate::run(&config(&mongo, &db, &[("orders", sink)])).await;
    let orders = db.collection("orders");
    let put = async |id: i32, customer: &str, step: &str| {
        orders.replace_one(doc! {"_id": id}, doc! {"customer": customer, "step": step}).upsert(true).await.unwrap();
    };
    let steps = || {
        Vec::from_iter(hook.events().iter().map(|it| it["document"]["step"].as_str().unwrap_or("delete").to_owned()))
    };

    put(1, "ann", "first").await;
    put(2, "ann", "same customer").await;
    put(2, "bob", "moved").await;
    orders.delete_one(doc! {"_id": 2}).await.unwrap();
    put(3, "bob", "behind the move").await;
    put(4, "eve", "other").await;

    hook.wait_events(1).await;
    assert_eq!(steps(), ["other"]);
    is_refusing.store(false, Ordering::SeqCst);
    hook.wait_events(6).await;
    assert_eq!(steps(), ["other", "first", "same customer", "moved", "delete", "behind the move"]);
}
