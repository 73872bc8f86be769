//! The `nats` sink on a server that is not Opgate's.

use async_nats::{
    Message,
    jetstream::stream::{Config, DiscardPolicy},
};
use bson::doc;
use futures::StreamExt;
use opgate_tests::{Authority, JetStream, Mongo, Nats, Opgate, eventually, until};
use rustix::process::Signal;
use serde_json::Value;
use tempfile::NamedTempFile;

use super::{beside, config, expect_dead_letters, shows_in_status};

fn id_of(message: &Message) -> String {
    message.headers.as_ref().unwrap().get("Nats-Msg-Id").unwrap().to_string()
}

#[tokio::test]
async fn messages_wait_for_a_stream_and_no_value_changes_the_shape_of_a_subject() {
    let (mongo, server) = (Mongo::shared().await, Nats::start().await);
    let (db, url) = (mongo.database(), server.url());
    let sink = |options: &str| format!("{{nats: {{url: '{url}', {options}}}}}");
    let routes = [
        ("orders", sink("subject: '{document.to}.{document.v}.{op}', headers: {X: '{document.x}'}, order_by: '{db}'")),
        ("twice", [sink("name: a, subject: both.a"), sink("name: b, subject: both.b, format: debezium")].join(", ")),
        ("plain", sink("subject: 'news.{key._id}', jetstream: false, value: '{document.text}'")),
    ];
    let client = JetStream::connect(&url).await;
    let mut news = client.subscribe("news.*").await.unwrap();
    let opgate = Opgate::run(&config(&mongo, &db, &routes)).await;

    let orders = [
        doc! {"to": "shop", "v": "a.b *>", "x": "first"},
        doc! {"to": "opgate", "v": "a"},
        doc! {"to": "shop", "v": ""},
        doc! {"to": "shop", "v": "a", "x": "a\r\nNats-Rollup: all"},
        doc! {"to": "shop", "v": "a", "text": "x".repeat(20_000)},
        doc! {"to": "shop", "v": "a", "text": "x".repeat(2 << 20)},
        doc! {"to": "shop", "v": "last"},
    ];
    db.collection("orders").insert_many(orders).await.unwrap();
    shows_in_status(&opgate, "no JetStream stream has the subject").await;
    let checked = beside(&opgate, &["validate", "--connect"]).await;
    assert!(checked.code != 0 && format!("{checked:?}").contains("no JetStream stream"), "{checked:?}");
    let both = JetStream::create(&url, JetStream::config("both")).await;
    let shop = JetStream::create(&url, Config { max_message_size: 10_000, ..JetStream::config("shop") }).await;
    beside(&opgate, &["validate", "--connect"]).await.success();

    let messages = shop.wait_messages(2).await;
    let subjects = Vec::from_iter(messages.iter().map(|message| message.subject.as_str()));
    assert_eq!(subjects, ["shop.a%2Eb%20%2A%3E.insert", "shop.last.insert"]);
    assert_eq!(messages[0].headers.as_ref().unwrap().get("X").unwrap().as_str(), "first");
    assert_eq!(shop.values()[0]["id"], id_of(&messages[0]));
    let causes = ["Opgate's own", "empty token", "line break", "max_msg_size", "max_payload"];
    expect_dead_letters(&opgate, &causes).await;

    // With one id, the stream would drop the second as a duplicate.
    db.collection("twice").insert_one(doc! {}).await.unwrap();
    both.wait_messages(2).await;
    assert_eq!(both.values().iter().filter(|value: &&Value| value["op"] == "c").count(), 1);

    db.collection("plain").insert_one(doc! {"_id": 7, "text": "hello"}).await.unwrap();
    let next = async || futures::FutureExt::now_or_never(news.next()).flatten();
    let heard = eventually("a plain message", next).await;
    assert_eq!((heard.subject.as_str(), &heard.payload[..]), ("news.7", &b"hello"[..]));
}

#[tokio::test]
async fn a_login_works_over_tls_and_a_refused_one_is_named_without_its_password() {
    let (mongo, authority) = (Mongo::shared().await, Authority::generate());
    let [certificate, key] = ["server.crt", "server.key"].map(|name| authority.file(name));
    let server =
        Nats::with_arguments(&["--tls", "--tlscert", &certificate, "--tlskey", &key, "--user=ann", "--pass=hush/7c1e"])
            .await;
    let db = mongo.database();
    db.create_collection("orders").await.unwrap();
    let check = async |password: &str| {
        let url = server.url().replace("://", &format!("://ann:{password}@"));
        let sink = format!(
            "nats: {{url: '{url}', subject: a, jetstream: false, tls: {{ca_file: '{}'}}}}",
            authority.ca_file()
        );
        beside(&Opgate::new(&config(&mongo, &db, &[("orders", sink)])), &["validate", "--connect"]).await
    };

    check("hush%2F7c1e").await.success();
    let refused = format!("{:?}", check("hush0000").await);
    assert!(refused.contains("check the login") && !refused.contains("hush"), "{refused}");
}

#[tokio::test]
async fn a_plain_message_waits_for_its_permission_whoever_subscribes() {
    let (mongo, settings) = (Mongo::shared().await, NamedTempFile::new().unwrap());
    let deny = |subject: &str| {
        let user = format!("{{user: ann, password: hush, permissions: {{publish: {{deny: [{subject}]}}}}}}");
        // A reload fails unless the file has the server's name too.
        let text = format!("server_name: nats0\nno_auth_user: ann\nauthorization {{users: [{user}]}}\n");
        std::fs::write(&settings, text).unwrap();
    };
    deny("news.secret");
    let server = Nats::with_arguments(&["-c", settings.path().to_str().unwrap()]).await;
    let (db, client) = (mongo.database(), JetStream::connect(&server.url()).await);
    // It also gets the sink's own requests, which therefore have a responder.
    let mut all = client.subscribe(">").await.unwrap();
    let sink = format!("nats: {{url: '{}', subject: 'news.{{key._id}}', jetstream: false}}", server.url());
    let opgate = Opgate::run(&config(&mongo, &db, &[("news", sink)])).await;

    db.collection("news").insert_many(["first", "secret", "last"].map(|id| doc! {"_id": id})).await.unwrap();
    shows_in_status(&opgate, "allow the user to publish").await;
    deny("nothing");
    server.node(0).signal(Signal::HUP);
    db.collection("news").insert_one(doc! {"_id": "end"}).await.unwrap();

    let mut heard = Vec::<String>::new();
    until("the last message", async || {
        while let Some(Some(message)) = futures::FutureExt::now_or_never(all.next()) {
            heard.extend(message.subject.as_str().strip_prefix("news.").map(str::to_owned));
        }
        heard.iter().any(|id| id == "end")
    })
    .await;
    assert!(heard.ends_with(&["secret", "last", "end"].map(str::to_owned)), "{heard:?}");
    assert_eq!(heard.iter().filter(|id| *id == "first").count(), 1, "{heard:?}");
}

#[tokio::test]
async fn a_message_that_a_full_replicated_stream_refused_is_stored_once_it_has_room() {
    let (mongo, cluster) = (Mongo::shared().await, Nats::cluster().await);
    let (db, url) = (mongo.database(), cluster.url());
    let context = async_nats::jetstream::new(JetStream::connect(url.split(',').next().unwrap()).await);
    let holding = |max_messages: i64| Config {
        max_messages,
        discard: DiscardPolicy::New,
        num_replicas: 3,
        ..JetStream::config("shop")
    };
    let stream = eventually("the stream", async || context.create_stream(holding(1)).await.ok()).await;
    let sink = format!("nats: {{url: '{url}', subject: 'shop.{{key._id}}', order_by: '{{db}}'}}");
    let opgate = Opgate::run(&config(&mongo, &db, &[("orders", sink)])).await;

    db.collection("orders").insert_many((1..=3).map(|id| doc! {"_id": id})).await.unwrap();
    shows_in_status(&opgate, "maximum messages exceeded").await;
    eventually("room", async || context.update_stream(holding(10)).await.ok()).await;

    for id in 1..=3 {
        let stored = eventually("a stored message", async || stream.get_raw_message(id).await.ok()).await;
        assert_eq!(stored.subject.as_str(), format!("shop.{id}"));
    }
}
