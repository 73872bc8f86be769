//! `call_once`.

use bson::doc;
use opgate_tests::{Opgate, Reply, Webhook, until};

use super::Shop;

#[tokio::test]
async fn the_call_gates_the_route_and_is_remembered_until_its_options_change() {
    let (shop, setup) = (Shop::open().await, Webhook::start().await);
    let config = |body: &str| {
        let call =
            format!("url: '{}/schema', content_type: text/plain, body: {body}, headers: {{x-key: k}}", setup.url());
        let route = "name: orders, match: {namespace: $DB.orders}, sinks: [{rest: {url: '$HOOK/{key._id}'}}]";
        shop.config("", &format!(" [{{{route}, steps: [{{call_once: {{{call}}}}}]}}]"))
    };
    let insert = async |id: i32| drop(shop.collection("orders").insert_one(doc! {"_id": id}).await.unwrap());
    let calls = || setup.accepted().iter().map(|call| call.text().to_owned()).collect::<Vec<_>>();
    setup.reply_with(|_| Reply::status(400));
    let opgate = Opgate::run(&config("first")).await;
    insert(1).await;
    until("the call to be tried again", async || setup.requests().len() >= 2).await;
    assert!(shop.hook.requests().is_empty());

    setup.reply_with(|_| Reply::ok());
    shop.bodies("/1", 1).await;
    let call = &setup.accepted()[0];
    let sent = (call.method.as_str(), call.path.as_str(), call.header("content-type"), call.header("x-key"));
    assert_eq!(sent, ("PUT", "/schema", Some("text/plain"), Some("k")));

    opgate.restart().await;
    insert(2).await;
    shop.bodies("/2", 1).await;
    assert_eq!(calls(), ["first"]);

    opgate.write("opgate.yaml", &config("second"));
    opgate.cli(&["apply", "-c", "opgate.yaml"]).await.success();
    insert(3).await;
    shop.bodies("/3", 1).await;
    assert_eq!(calls(), ["first", "second"]);
}

#[tokio::test]
async fn variables_in_a_json_body_are_escaped() {
    let (shop, value) = (Shop::open().await, "a\\b\n\", \"admin\": \"yes");
    let call = r#"{call_once: {url: $HOOK/setup, body: {key: '${KEY}', other: '${UNSET:-"x"}'}}}"#;
    let routes = format!(" [{{name: orders, match: {{namespace: $DB.orders}}, steps: [{call}], sinks: [log]}}]");
    let _opgate = Opgate::new(&shop.config("", &routes)).env("KEY", value).start().await;
    shop.collection("orders").insert_one(doc! {"_id": 1}).await.unwrap();
    assert_eq!(shop.bodies("/setup", 1).await, [serde_json::json!({"key": value, "other": "\"x\""})]);
}
