//! The console in a real browser.

use bson::doc;
use opgate_tests::{Mongo, Opgate, Reply, Webhook, eventually_eq};
use serde_json::json;

use super::{
    browser::{Browser, ENTER, LEFT},
    config, post,
};

const MARKUP: &str = "<img src=x onerror=alert(1)><b>bold</b>";
const PLANTED: &str = "main img, main b";

#[tokio::test]
async fn a_browser_watches_counts_tails_changes_and_replays_a_dead_letter() {
    let (mongo, hook) = (Mongo::shared().await, Webhook::start().await);
    let database = mongo.database();
    let orders = database.collection("orders");
    let sinks = format!("[{{stats: {{dimensions: {{status: status}}}}}}, {{rest: {{url: '{}'}}}}]", hook.url());
    let routes = format!(" [{{name: orders, match: {{namespace: $DB.orders}}, sinks: {sinks}}}]");
    hook.reply_with(|request| Reply::status(if request.text().contains("<img") { 400 } else { 200 }));
    let opgate = Opgate::new(&config(&mongo, database.name(), &routes)).env("OPGATE_TOKEN", "s3cret");
    let (opgate, browser) = tokio::join!(opgate.start(), Browser::start());

    assert_eq!(post(&opgate, "/statistics", "").await.0, 401);
    browser.open(&opgate.url("/")).await;
    browser.press("[name=token]", &format!("guess{ENTER}")).await;
    browser.wait_for("[role=alert]", "refused the token").await;
    browser.press("[name=token]", &format!("s3cret{ENTER}")).await;
    browser.wait_for("header", "Healthy").await;

    browser.press("[aria-label='Pause orders']", ENTER).await;
    browser.wait_for(".pipeline", "paused").await;
    assert_eq!(browser.texts(":focus").await, ["Resume"], "an update must not take the focus away");
    browser.press(":focus", ENTER).await;
    browser.wait_for(":focus", "Pause").await;

    browser.press("nav [href='#/statistics']", ENTER).await;
    browser.wait_for(".empty", "No events in this range").await;
    orders.insert_many([1, 2].map(|id| doc! {"_id": id, "status": "paid"})).await.unwrap();
    browser.wait_for(".chart", "2 events").await;
    orders.insert_one(doc! {"_id": 3, "status": MARKUP, "big": 9_007_199_254_740_993_i64}).await.unwrap();
    browser.wait_for(".chart", "3 events").await;
    let drawn = "[...document.querySelectorAll('.chart path')].map(layer => layer.getBBox().height > 0)";
    assert_eq!(browser.evaluate(drawn).await, json!([true, true]));
    browser.press(".plot", LEFT).await;
    browser.wait_for(".chart li", "paid").await;
    assert_eq!(browser.texts(".chart li strong").await.len(), 2);
    let groups = async || browser.texts("td:first-child").await;
    assert_eq!(groups().await, ["paid", MARKUP]);
    browser.click("th[aria-sort] button").await;
    eventually_eq("the other order", vec![MARKUP.to_owned(), "paid".to_owned()], groups).await;
    browser.click("td button").await;
    browser.command("refresh", json!({})).await;
    eventually_eq("the filter from the URL", vec![MARKUP.to_owned()], groups).await;
    assert!(browser.texts(PLANTED).await.is_empty());

    browser.click("nav [href='#/dead-letters']").await;
    browser.wait_for(".letter .cause", "400").await;
    browser.press("[name=show]", ENTER).await;
    browser.wait_for(".json", &format!(r#""status": "{MARKUP}", "big": 9007199254740993"#)).await;
    assert!(browser.texts(PLANTED).await.is_empty());
    hook.reply_with(|_| Reply::ok());
    browser.press(".letter [name=replay]", ENTER).await;
    browser.wait_for(".empty", "No dead letters").await;
    assert_eq!(hook.wait_accepted(3).await[2].header("opgate-replay"), Some("true"));

    browser.click("nav [href='#/tail']").await;
    browser.press("[name=namespace]", database.name()).await;
    browser.press("[name=query]", &format!(r#"{{"shown": true{ENTER}"#)).await;
    browser.wait_for("[role=alert]", "query").await;
    browser.press("[name=query]", &format!("}}{ENTER}")).await;
    browser.wait_for(".tally", "Listening").await;
    orders.insert_many([doc! {"_id": 4}, doc! {"_id": 5, "shown": true, "note": MARKUP}]).await.unwrap();
    browser.click("summary").await;
    browser.wait_for(".json", MARKUP).await;
    assert!(browser.texts("summary").await.len() == 1 && browser.texts(PLANTED).await.is_empty());

    let phone = json!({"width": 360, "height": 740, "deviceScaleFactor": 1, "mobile": false});
    browser.command("goog/cdp/execute", json!({"cmd": "Emulation.setDeviceMetricsOverride", "params": phone})).await;
    for (page, content) in [("statistics", "paid"), ("dead-letters", "No dead"), ("tail", "Watch"), ("", "Pause")] {
        browser.click(&format!("nav [href='#/{page}']")).await;
        browser.wait_for("main", content).await;
        assert_eq!(browser.evaluate("document.documentElement.scrollWidth <= 360").await, true, "{page} is too wide");
    }

    opgate.kill();
    browser.wait_for("[role=alert]", "does not answer").await;
}
