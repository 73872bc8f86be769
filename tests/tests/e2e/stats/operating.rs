//! The console's pages for an operator, in a real browser. Buttons are pressed by keyboard where a live update could move
//! them away from a click.

use std::collections::BTreeSet;

use bson::{Document, doc};
use opgate_tests::{Mongo, Opgate, Reply, Search, Webhook, eventually_eq, until};
use serde_json::json;

use super::{
    browser::{Browser, ENTER},
    config,
};

const MARKUP: &str = "<img src=x onerror=alert(1)><b>bold</b>";

async fn open(browser: &Browser, opgate: &Opgate) {
    browser.open(&opgate.url("/")).await;
    browser.evaluate("void (window.confirm = () => true)").await;
}

#[tokio::test]
async fn an_operator_finds_a_route_rescues_its_letters_explains_a_document_and_rolls_back() {
    let (mongo, hook) = (Mongo::shared().await, Webhook::start().await);
    let database = mongo.database();
    let with_script = |version: &str| {
        let quiet =
            (0..30).map(|n| format!("  - {{name: quiet-{n}, match: {{namespace: $DB.quiet}}, sinks: [log]}}\n"));
        let routes = format!(
            "\n{}  - name: orders
    match: {{namespace: $DB.orders, query: {{paid: true}}}}
    steps: [{{transform: {{script: 'e => ({{id: e.key._id, op: e.op, script: \"{version}\"}})'}}}}]
    sinks: [{{rest: {{url: '{}', keep_response: true, headers: {{Key: Lit3ral}}}}}}]\n",
            String::from_iter(quiet),
            hook.url()
        );
        config(&mongo, database.name(), &routes)
    };
    hook.reply_with(|request| {
        Reply::status(400 + request.json()["id"].as_u64().unwrap().min(2) as u16 * 11).body(MARKUP)
    });
    let good = with_script("good");
    let (opgate, browser) = tokio::join!(Opgate::run(&good), Browser::start());
    opgate.write("next.yaml", &with_script("bad"));
    opgate.cli(&["apply", "-c", "next.yaml"]).await.success();
    let orders = database.collection::<Document>("orders");
    // Without it, a search would scan the whole oplog of the shared server.
    let since = opgate_event::date_text(bson::DateTime::now().timestamp_millis() - 2000);
    orders.insert_many((0..15).map(|id| doc! {"_id": id, "paid": true})).await.unwrap();
    orders.update_one(doc! {"_id": 0}, doc! {"$set": {"paid": false}}).await.unwrap();
    orders.update_one(doc! {"_id": 0}, doc! {"$set": {"paid": true}}).await.unwrap();

    open(&browser, &opgate).await;
    browser.wait_for("main", "25 of 31 routes shown").await;
    browser.press("[name=find]", &format!("ord{ENTER}")).await;
    browser.wait_for("main", "1 of 1 route shown").await;
    browser.press("[href='#/route?route=orders']", ENTER).await;
    browser.wait_for(".config", "Key: «hidden»").await;
    browser.wait_for(".deliveries", "422").await;
    browser.wait_for(".deliveries .response", MARKUP).await;
    let counts = async || browser.texts(".causes strong").await;
    eventually_eq("counts by cause", ["13", "2", "1"].map(String::from).to_vec(), counts).await;
    browser.wait_for("main", "the first 5 of 16").await;
    browser.press("[name=id]", &format!("0{ENTER}")).await;
    until("one document's deliveries", async || !browser.texts(".deliveries").await.concat().contains("422 Unp")).await;
    assert!(browser.texts("main img, main b").await.is_empty() && !browser.texts("main").await[0].contains("quiet-"));

    browser.press(".deliveries a", ENTER).await;
    browser.press("[name=since]", &format!("{since}{ENTER}")).await;
    browser.wait_for(".change", "dead letter").await;
    browser.wait_for(".change", r#"turned away by query the clause {"paid":true} does not hold"#).await;
    browser.wait_for(".change", "The document as it is now").await;

    browser.click("nav [href='#/config']").await;
    browser.wait_for(".diff .added", r#"script: "bad""#).await;
    browser.click("[name=rollback]").await;
    browser.wait_for(".revision", "rollback to revision 1").await;

    hook.reply_with(|_| Reply::ok());
    browser.open(&opgate.url("/#/route?route=orders")).await;
    let replays = [
        ("rerun", 3, json!({"id": 14, "op": "insert", "script": "good"})),
        ("current", 2, json!({"id": 0, "op": "read", "script": "good"})),
        ("replay", 1, json!({"id": 1, "op": "insert", "script": "bad"})),
    ];
    for (button, causes, sent) in replays {
        eventually_eq("the causes that are left", causes, async || counts().await.len()).await;
        browser.press(&format!(".causes li:first-child [name={button}]:enabled"), ENTER).await;
        until(&sent.to_string(), async || hook.events().contains(&sent)).await;
    }
    browser.wait_for(".empty", "No dead letters").await;

    let phone = json!({"width": 360, "height": 740, "deviceScaleFactor": 1, "mobile": false});
    browser.command("goog/cdp/execute", json!({"cmd": "Emulation.setDeviceMetricsOverride", "params": phone})).await;
    let explain = format!("explain?namespace={}&id=0&since={since}", orders.namespace());
    for (page, content) in [("config", "Revision 3"), ("route?route=orders", "Duration"), (&explain, "as it is now")] {
        browser.open(&opgate.url(&format!("/#/{page}"))).await;
        browser.wait_for("main", content).await;
        assert_eq!(browser.evaluate("document.documentElement.scrollWidth <= 360").await, true, "{page} is too wide");
    }
}

#[tokio::test]
async fn the_buttons_beside_a_count_take_only_the_letters_that_it_counted() {
    let mongo = Mongo::shared().await;
    let database = mongo.database();
    let step = "{transform: {script: 'e => { throw e.document.why }'}}";
    let routes = format!(" [{{name: orders, match: {{namespace: $DB.orders}}, steps: [{step}], sinks: [log]}}]");
    let config = config(&mongo, database.name(), &routes);
    let (opgate, browser) = tokio::join!(Opgate::run(&config), Browser::start());
    let orders = database.collection::<Document>("orders");
    let left = async || {
        let letters = opgate.cli(&["dead-letters", "list", "--json"]).await.success().json_lines();
        BTreeSet::from_iter(letters.iter().map(|letter| letter["key"]["_id"].as_i64().unwrap()))
    };
    let causes = [(1, "no stock"), (2, "no stock"), (3, "no stockist"), (4, "No stock")];
    orders.insert_many(causes.map(|(id, why)| doc! {"_id": id, "why": why})).await.unwrap();

    open(&browser, &opgate).await;
    browser.click("nav [href='#/dead-letters']").await;
    let counts = async || browser.texts(".causes strong").await;
    eventually_eq("counts by cause", ["2", "1", "1"].map(String::from).to_vec(), counts).await;
    // A letter comes while the operator reads the question.
    browser.evaluate("void (window.discard = document.querySelector('.causes [name=discard]').onclick)").await;
    orders.insert_one(doc! {"_id": 5, "why": "no stock"}).await.unwrap();
    eventually_eq("the letters", BTreeSet::from_iter(1..=5), left).await;
    browser.evaluate("void window.discard()").await;
    browser.wait_for("main [role=status]", "Discarded 2 dead letters").await;
    eventually_eq("the letters that were not counted", BTreeSet::from([3, 4, 5]), left).await;
}

#[tokio::test]
async fn a_held_sweep_is_cancelled_and_confirmed_with_its_buttons() {
    let (mongo, search) = (Mongo::shared().await, Search::shared());
    let database = mongo.database();
    let products = database.collection::<Document>("products");
    products.insert_many((0..20).map(|id| doc! {"_id": id})).await.unwrap();
    let selecting = |below: i32| {
        let selection = format!("match: {{namespace: $DB.products, query: {{_id: {{$lt: {below}}}}}}}, backfill: true");
        let sinks = format!("sinks: [{{elastic: {{url: '{}', max_sweep: 25%}}}}]", search.url());
        config(&mongo, database.name(), &format!(" [{{name: products, {selection}, {sinks}}}]"))
    };
    let all = selecting(20);
    let (opgate, browser) = tokio::join!(Opgate::run(&all), Browser::start());
    let indexed = async || search.count(&products.namespace().to_string()).await;
    eventually_eq("the backfill", 20, indexed).await;
    opgate.write("next.yaml", &selecting(5));
    opgate.cli(&["apply", "-c", "next.yaml"]).await.success();

    open(&browser, &opgate).await;
    browser.wait_for(".sweep", "remove 15 of 20 documents").await;
    browser.press(".sweep [name=cancel]", ENTER).await;
    until("the sweep to go", async || browser.texts(".sweep").await.is_empty()).await;
    assert_eq!(indexed().await, 20);
    opgate.cli(&["backfill", "products"]).await.success();
    browser.press("[href='#/route?route=products']", ENTER).await;
    browser.wait_for(".title", "Route products").await;
    browser.press(".sweep [name=confirm]", ENTER).await;
    eventually_eq("the sweep", 5, indexed).await;
}
