//! Reaching a server, and saying why not.

use bson::{Document, doc};
use opgate_tests::{Authority, Mongo};
use serde_json::{Value, json};

use super::connector::{Connector, configured};

#[tokio::test]
async fn a_reader_gets_in_with_its_password_and_the_authority() {
    let authority = Authority::generate();
    let mongo = Mongo::private().auth().tls(&authority).start().await;
    let shop = mongo.client().database("shop");
    let password = "p@ss: /?#%+é";
    shop.run_command(doc! {"createUser": "reader", "pwd": password, "roles": ["read"]}).await.unwrap();
    for db in [&shop, &mongo.client().database("private")] {
        db.collection::<Document>("orders").insert_one(doc! {"_id": 1}).await.unwrap();
    }
    let (host, port) = mongo.host(0).split_once(':').unwrap();
    let set = mongo.admin(doc! {"hello": 1}).await.get_str("setName").unwrap().to_owned();
    let config = json!({
        "host": host, "port": port.parse::<f64>().unwrap(), "database": "shop", "user": "reader", "password": password,
        "auth_source": "shop", "replica_set": set, "ssl": true, "ca_file": authority.ca_file(),
    });
    let connector = Connector::new(&config);
    assert_eq!(connector.check().await["status"], "SUCCEEDED");
    let streams = [configured(&connector.discover().await[0], "incremental", &[])];
    assert_eq!(connector.read(&streams, &Value::Null).await.success().ids(), [1]);

    for (key, value, cause) in [
        ("password", "wrong-secret", "credentials"),
        ("auth_source", "admin", "credentials"),
        ("database", "private", "`read`"),
        ("ca_file", "", "certificate"),
        ("port", "many", "`port`"),
    ] {
        let mut wrong = config.clone();
        wrong[key] = value.into();
        connector.configure(&wrong);
        let status = connector.check().await;
        let message = status["message"].as_str().unwrap_or_default();
        assert!(status["status"] == "FAILED" && message.contains(cause), "{key}: {status}");
        assert!(!message.contains("wrong-secret") && !message.contains("p@ss"), "{message}");
    }
    connector.validate().await;
}

#[tokio::test]
async fn a_standalone_server_is_read_by_cursor_and_refused_by_change_stream() {
    let mongo = Mongo::private().standalone().start().await;
    let db = mongo.database();
    for name in ["a", "b"] {
        db.collection::<Document>(name).insert_one(doc! {"_id": name, "n": 1}).await.unwrap();
    }
    let connector = Connector::of(&mongo, &db);
    connector.run(&["spec"]).await.success().last("SPEC");
    let streams = connector.discover().await;
    let catalog = [configured(&streams[0], "incremental", &[]), configured(&streams[1], "incremental", &["n"])];

    let run = connector.read(&catalog, &Value::Null).await;
    assert_eq!((run.code, run.ids()), (1, vec![json!("b")]));
    assert_eq!(
        (&run.error()["stream_descriptor"]["name"], &run.error()["failure_type"]),
        (&json!("a"), &json!("config_error"))
    );
    assert!(run.error()["message"].as_str().unwrap().contains("standalone"), "{}", run.error());

    let mut newer = run.state().clone();
    newer["stream"]["stream_state"]["format"] = 2.into();
    let refused = connector.read(&catalog[1..], &newer).await;
    assert!(refused.code == 2 && refused.error()["message"].as_str().unwrap().contains("upgrade"), "{refused:?}");
    let refused = connector.read(&catalog[1..], &json!({"stream": {"stream_descriptor": {}}})).await;
    assert!(refused.code == 2 && refused.error()["message"].as_str().unwrap().contains("`name`"), "{refused:?}");
    connector.validate().await;
}
