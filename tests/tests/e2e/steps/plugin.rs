//! `plugin`, with the example in examples/plugin, and with a server that misbehaves.

use std::process::Command;

use bson::doc;
use opgate_proto::v1::{
    PluginEvent, PluginResult, ProcessRequest, ProcessResponse, plugin_result::Document, plugin_server,
};
use opgate_tests::{Authority, Opgate, Process, Search, eventually_eq, free_port, programs, repository, until};
use serde_json::json;
use tonic::{
    Request, Response, Status,
    transport::{Identity, Server, ServerTlsConfig, server::TcpIncoming},
};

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

/// Answers as each document's id says.
struct Moody;

#[tonic::async_trait]
impl plugin_server::Plugin for Moody {
    async fn process(&self, request: Request<ProcessRequest>) -> Result<Response<ProcessResponse>, Status> {
        let result = |event: PluginEvent| {
            let mut bytes = event.document_bson;
            let document = match bson::Document::from_reader(&bytes[..]).unwrap().get_str("_id").unwrap() {
                "refuse" => return Err(Status::invalid_argument("not this one")),
                "crash" => return Err(Status::unknown("it crashed")),
                "payload" => {
                    return Ok(PluginResult { payload_json: Some(r#"{"z": 1}"#.into()), ..Default::default() });
                }
                "json" => Document::DocumentJson("{".into()),
                "bson" => Document::DocumentBson(bytes.split_off(1)),
                _ => Document::DocumentBson(doc! {"n": 7_i64}.to_vec().unwrap()),
            };
            Ok(PluginResult { document: Some(document), ..PluginResult::default() })
        };
        let results = request.into_inner().events.into_iter().map(result).collect::<Result<_, _>>()?;
        Ok(Response::new(ProcessResponse { results }))
    }
}

#[tokio::test]
async fn a_refused_batch_or_an_unusable_result_costs_only_its_own_event() {
    let (shop, incoming) = (Shop::open().await, TcpIncoming::bind(([127, 0, 0, 1], free_port()).into()).unwrap());
    let step = format!("{{plugin: {{url: 'http://{}'}}}}", incoming.local_addr().unwrap());
    tokio::spawn(Server::builder().serve_with_incoming(plugin_server::PluginServer::new(Moody), incoming));
    let sink = "{rest: {url: '$HOOK/{key._id}', format: extended}}";
    let routes = format!(" [{{name: orders, match: {{namespace: $DB.orders}}, steps: [{step}], sinks: [{sink}]}}]");
    let opgate = Opgate::run(&shop.config("", &routes)).await;
    let ids = ["payload", "refuse", "json", "bson", "typed"];
    shop.collection("orders").insert_many(ids.map(|id| doc! {"_id": id})).await.unwrap();

    assert_eq!(shop.bodies("/payload", 1).await[0], json!({"z": {"$numberInt": "1"}}));
    assert_eq!(shop.bodies("/typed", 1).await[0]["document"], json!({"n": {"$numberLong": "7"}}));
    let letters = dead_letters(&opgate, 3).await;
    for (id, cause) in [("refuse", "not this one"), ("json", "not valid JSON"), ("bson", "not a BSON document")] {
        let letter = letters.iter().find(|letter| letter["key"].to_string().contains(id)).expect(id);
        assert!(letter["cause"].as_str().unwrap().contains(cause), "{letter}");
    }
}

#[tokio::test]
async fn one_that_is_added_during_a_pause_gives_up_on_an_event_that_keeps_failing() {
    let (shop, incoming) = (Shop::open().await, TcpIncoming::bind(([127, 0, 0, 1], free_port()).into()).unwrap());
    let step = format!("{{plugin: {{url: 'http://{}'}}}}", incoming.local_addr().unwrap());
    tokio::spawn(Server::builder().serve_with_incoming(plugin_server::PluginServer::new(Moody), incoming));
    let config = |step: &str| {
        let route = |name: &str, step: &str| {
            format!(
                "{{name: {name}, match: {{namespace: $DB.orders}}, steps: [{step}], sinks: [{{rest: {{url: '$HOOK/{name}'}}}}]}}"
            )
        };
        shop.config("", &format!(" [{}, {}]", route("orders", step), route("live", "")))
    };
    let opgate = Opgate::run(&config("")).await;
    opgate.cli(&["pause", "orders"]).await.success();
    shop.collection("orders").insert_many(["crash", "payload"].map(|id| doc! {"_id": id})).await.unwrap();
    shop.bodies("/live", 2).await;
    opgate.write("next.yaml", &config(&step));
    opgate.cli(&["apply", "-c", "next.yaml"]).await.success();
    opgate.cli(&["resume", "orders"]).await.success();

    assert_eq!(shop.bodies("/orders", 1).await[0], json!({"z": 1}));
    assert_eq!(dead_letters(&opgate, 1).await[0]["key"]["_id"], "crash");
}

#[tokio::test]
async fn a_self_signed_plugin_is_trusted_by_ca_file() {
    let (shop, incoming) = (Shop::open().await, TcpIncoming::bind(([127, 0, 0, 1], free_port()).into()).unwrap());
    let (own, address) = (Authority::self_signed(), incoming.local_addr().unwrap());
    let [certificate, key] = ["server.crt", "server.key"].map(|name| std::fs::read(own.file(name)).unwrap());
    let tls = ServerTlsConfig::new().identity(Identity::from_pem(certificate, key));
    let server = Server::builder().tls_config(tls).unwrap();
    tokio::spawn(server.serve_with_incoming(plugin_server::PluginServer::new(Moody), incoming));
    let route = |name: &str, tls: &str| {
        format!(
            "{{name: {name}, match: {{namespace: $DB.orders}}, steps: [{{plugin: {{url: 'https://{address}', tls: {{{tls}}}}}}}],
              sinks: [{{rest: {{url: '$HOOK/{name}'}}}}]}}"
        )
    };
    let other = Authority::self_signed();
    let [trusted, other] = [&own, &other].map(|authority| std::fs::read_to_string(authority.ca_file()).unwrap());
    let routes = [
        route("trusting", "ca_file: own.crt"),
        route("doubting", "ca_file: other.crt"),
        route("careless", "verify: false"),
    ];
    let opgate = Opgate::new(&shop.config("", &format!(" [{}]", routes.join(", "))));
    let opgate = opgate.file("own.crt", &trusted).file("other.crt", &other).start().await;
    shop.collection("orders").insert_one(doc! {"_id": "payload"}).await.unwrap();

    for path in ["/trusting", "/careless"] {
        assert_eq!(shop.bodies(path, 1).await[0], json!({"z": 1}));
    }
    opgate.wait_for_log("invalid peer certificate").await;
}
