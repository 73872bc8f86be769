//! `plugin`, with the server and the config in examples/plugin.

use std::process::Command;

use bson::doc;
use opgate_tests::{Opgate, Process, Search, eventually_eq, free_port, programs, repository, until};
use serde_json::json;

use super::{Shop, dead_letters};

#[tokio::test]
async fn the_example_maps_filters_places_and_acts_and_its_absence_is_an_outage() {
    let (shop, search, example) = (Shop::open().await, Search::shared(), repository().join("examples/plugin"));
    let (name, address) = (shop.database.name(), format!("127.0.0.1:{}", free_port()));
    let config = std::fs::read_to_string(example.join("opgate.yaml")).unwrap().replace("shop", name);
    let opgate = Opgate::new(&format!("{config}state: {{database: {name}_state}}"))
        .env("MONGO_URI", shop.mongo.uri())
        .env("SEARCH_URL", search.url())
        .env("PLUGIN_URL", &format!("http://{address}"));
    let opgate = opgate.start().await;
    let customers = shop.collection("customers");
    let first = [
        doc! {"_id": 1, "email": "ada@example.org", "points": 9_007_199_254_740_993_i64},
        doc! {"_id": 2, "email": "qa@example.org", "internal": true},
        doc! {"_id": 3},
    ];
    customers.insert_many(first).await.unwrap();
    until("status to name the plugin", async || opgate.cli(&["status"]).await.stdout.contains("the plugin at")).await;

    let mut server = Command::new(programs::python("examples/plugin/requirements.txt"));
    server.arg(example.join("server.py")).arg(&address);
    let server = Process::spawn("the plugin", server);
    let indexed = async || {
        let hits = search.hits(&format!("{name}-customers")).await;
        hits.iter().map(|hit| json!([hit["_id"], hit["_routing"], hit["_source"]])).collect::<Vec<_>>()
    };
    let ada = json!(["1", "example.org", {"email": "a***@example.org", "points": 9_007_199_254_740_993_i64}]);
    eventually_eq("the first customer", vec![ada], indexed).await;

    server.kill();
    customers.delete_one(doc! {"_id": 1}).await.unwrap();
    customers.insert_one(doc! {"_id": 4, "email": "bo@example.com"}).await.unwrap();
    server.restart();
    eventually_eq("the next", vec![json!(["4", "example.com", {"email": "b***@example.com"}])], indexed).await;
    assert!(server.stdout().contains("customer 1 has left"));
    let letters = dead_letters(&opgate, 1).await;
    assert!(letters.len() == 1 && letters[0]["cause"].as_str().unwrap().contains("no email address"), "{letters:?}");
}
