//! The configs in examples/atlas that call an API. Each fake accepts what that API's documentation asks for.

use bson::doc;
use opgate_tests::{Authority, Opgate, Reply, Webhook, eventually, opgate, output, repository};
use serde_json::json;

use super::{Shop, assert_causes, causes, form, pairs};

/// Also runs its own `tests`. It is not started yet.
async fn example(shop: &Shop, name: &str, edit: impl Fn(String) -> String) -> Opgate {
    let path = repository().join("examples/atlas").join(name);
    output(opgate(&["test", "-c", path.to_str().unwrap()])).await.success();
    let config = std::fs::read_to_string(path).unwrap().replace("shop", shop.db.name());
    Opgate::new(&edit(config)).env("MONGO_URI", shop.mongo.uri())
}

#[tokio::test]
async fn a_chat_message_is_posted_to_slack() {
    let shop = Shop::open().await;
    shop.api.reply_with(|request| {
        let error = match request.json()["blocks"][0]["text"]["text"].as_str() {
            _ if request.path != "/api/chat.postMessage" => Some("unknown_method"),
            _ if request.header("authorization") != Some("Bearer xoxb-1") => Some("invalid_auth"),
            Some(text) if text.len() <= 3000 => None,
            _ => Some("invalid_blocks"),
        };
        Reply::ok().body(json!({"ok": error.is_none(), "error": error}).to_string())
    });
    let opgate = example(&shop, "chat-message.yaml", |config| config).await;
    let opgate = opgate.env("SLACK_URL", &shop.api.url()).env("SLACK_TOKEN", "xoxb-1").start().await;

    shop.insert("orders", [doc! {"customer": "Bo", "total": 5}, doc! {"customer": "\"Ada\"", "total": 1200}]).await;
    let message = shop.accepted("/api", 1).await[0].json();
    shop.insert("orders", [doc! {"customer": "x".repeat(3001), "total": 1200}]).await;

    assert_eq!([&message["channel"], &message["blocks"][0]["text"]["text"]], ["#sales", "\"Ada\" ordered for 1200"]);
    assert_causes(&causes(&opgate, 1).await, &["`success` returned false"]);
}

#[tokio::test]
async fn an_sms_is_posted_to_twilio_as_a_form() {
    let authority = Authority::generate();
    let shop = Shop { api: Webhook::with_tls(&authority, false).await, ..Shop::open().await };
    shop.api.reply_with(|request| match request.header("authorization") {
        _ if request.path != "/2010-04-01/Accounts/AC1/Messages.json" => Reply::status(404),
        // `AC1:token`
        Some("Basic QUMxOnRva2Vu") if request.text().starts_with("To=%2B") => {
            Reply::status(201).body(r#"{"status": "queued"}"#)
        }
        Some("Basic QUMxOnRva2Vu") => {
            Reply::status(400).body(r#"{"code": 21211, "message": "Invalid 'To' Phone Number"}"#)
        }
        _ => Reply::status(401),
    });
    let trusting = format!("format: form\n          tls: {{ca_file: '{}'}}", authority.ca_file());
    let opgate = example(&shop, "sms.yaml", |config| config.replace("format: form", &trusting)).await;
    let opgate =
        opgate.env("TWILIO_HOST", shop.api.url().trim_start_matches("https://")).env("TWILIO_FROM", "+15005550006");
    let opgate = opgate.env("TWILIO_SID", "AC1").env("TWILIO_TOKEN", "token").start().await;

    shop.insert(
        "shipments",
        ["none", "+4712345678"].map(|phone| doc! {"order": 7, "name": "Åse & Bo", "phone": phone}),
    )
    .await;

    let expected =
        [("To", "+4712345678"), ("From", "+15005550006"), ("Body", "Hello Åse & Bo, order 7 is on its way.")];
    assert_eq!(form(&shop.accepted("/", 1).await[0]), pairs(&expected));
    assert_causes(&causes(&opgate, 1).await, &["answered 400"]);
}

#[tokio::test]
async fn an_order_is_sent_to_sqs_with_a_signature() {
    let (shop, mut is_throttled) = (Shop::open().await, true);
    shop.api.reply_with(move |request| {
        let signed = "/eu-north-1/sqs/aws4_request, SignedHeaders=content-type;host;x-amz-date;x-amz-security-token;x-amz-target,";
        match (request.header("x-amz-target"), request.header("content-type")) {
            _ if !request.header("authorization").is_some_and(|value| value.contains(signed)) => Reply::status(403),
            _ if std::mem::take(&mut is_throttled) => Reply::status(400).body(r#"{"__type": "com.amazonaws.sqs#RequestThrottled"}"#),
            (Some("AmazonSQS.SendMessage"), Some("application/x-amz-json-1.0")) => Reply::ok().body(r#"{"MessageId": "1"}"#),
            _ => Reply::status(400),
        }
    });
    // Throttling needs no `retry`.
    let opgate = example(&shop, "aws.yaml", |config| config.replace("retry: {statuses: [400]}", ""))
        .await
        .env("SQS_URL", &shop.api.url())
        .env("QUEUE_URL", "orders.fifo");
    let opgate = opgate.env("AWS_ACCESS_KEY_ID", "ASIA").env("AWS_SECRET_ACCESS_KEY", "secret");
    let _running = opgate.env("AWS_SESSION_TOKEN", "session").start().await;

    shop.insert("orders", [doc! {"_id": 7, "total": 12}]).await;

    let (sent, throttled) = (shop.accepted("/", 1).await[0].json(), shop.requests("/")[0].json());
    assert_eq!(
        [&sent["QueueUrl"], &sent["MessageBody"], &sent["MessageGroupId"]],
        ["orders.fifo", r#"{"_id":7,"total":12}"#, "7"]
    );
    assert_eq!(sent["MessageDeduplicationId"], throttled["MessageDeduplicationId"]);
}

#[tokio::test]
async fn an_address_is_geocoded_and_written_back() {
    let (shop, mut is_over_limit) = (Shop::open().await, true);
    shop.api.reply_with(move |request| {
        let answer = match request
            .path
            .strip_prefix("/maps/api/geocode/json?address=")
            .and_then(|rest| rest.strip_suffix("&key=k"))
        {
            None => json!({"status": "REQUEST_DENIED", "results": []}),
            Some(_) if std::mem::take(&mut is_over_limit) => json!({"status": "OVER_QUERY_LIMIT", "results": []}),
            Some("Storgata%201%2C%20Oslo") => {
                json!({"status": "OK", "results": [{"geometry": {"location": {"lat": 59.91, "lng": 10.75}}}]})
            }
            Some(_) => json!({"status": "ZERO_RESULTS", "results": []}),
        };
        Reply::ok().body(answer.to_string())
    });
    let state = format!("state: {{database: {}_state}}\n", shop.db.name());
    let opgate = example(&shop, "enrichment.yaml", |config| config + &state).await;
    let _running = opgate.env("GEOCODER_URL", &shop.api.url()).env("GOOGLE_KEY", "k").start().await;

    shop.insert("customers", [doc! {"_id": 1, "address": "Nowhere"}, doc! {"_id": 2, "address": "Storgata 1, Oslo"}])
        .await;

    let located = async || shop.collection("customers").find_one(doc! {"location": {"$exists": true}}).await.unwrap();
    let location = doc! {"type": "Point", "coordinates": [10.75, 59.91]};
    assert_eq!(
        eventually("the position", located).await,
        doc! {"_id": 2, "address": "Storgata 1, Oslo", "location": location}
    );
}
