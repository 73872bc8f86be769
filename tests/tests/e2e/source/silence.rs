//! A connection to MongoDB that goes silent without closing is noticed and replaced. A slow query is left to run.

use std::sync::{Arc, Mutex};

use bson::doc;
use futures::future::join_all;
use opgate_tests::{Mongo, Opgate, until};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::{TcpListener, TcpStream},
    task::JoinSet,
};

use super::{READERS, Shop};

/// Passes connections on to a server, until one carries a chosen text. That one then stays open and passes nothing.
struct Proxy {
    address: String,
    trigger: Arc<Mutex<Option<&'static str>>>,
    _listener: JoinSet<()>,
}

impl Proxy {
    async fn to(server: &str) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let (address, trigger) = (listener.local_addr().unwrap().to_string(), Arc::new(Mutex::new(None)));
        let (server, shared, mut task) = (server.to_owned(), trigger.clone(), JoinSet::new());
        task.spawn(async move {
            let mut connections = JoinSet::new();
            while let Ok((client, _)) = listener.accept().await {
                connections.spawn(relay(client, TcpStream::connect(&server).await.unwrap(), shared.clone()));
            }
        });
        Self { address, trigger, _listener: task }
    }
}

async fn relay(mut client: TcpStream, mut server: TcpStream, trigger: Arc<Mutex<Option<&str>>>) -> std::io::Result<()> {
    let (mut request, mut reply) = (vec![0; 1 << 16], vec![0; 1 << 16]);
    loop {
        tokio::select! {
            read = client.read(&mut request) => {
                let request = &request[..read?];
                if request.is_empty() {
                    return Ok(());
                }
                if trigger.lock().unwrap().take_if(|text| String::from_utf8_lossy(request).contains(*text)).is_some() {
                    return std::future::pending().await;
                }
                server.write_all(request).await?;
            }
            read = server.read(&mut reply) => match read? {
                0 => return Ok(()),
                count => client.write_all(&reply[..count]).await?,
            },
        }
    }
}

/// The cases run side by side, since each waits for a deadline.
#[tokio::test]
async fn a_silent_connection_is_replaced_and_a_slow_query_is_not() {
    let mongo = Mongo::private().auth().start().await;
    let check = async |(source, matching, sinks, trigger): (&str, &str, &str, &'static str)| {
        let (mut shop, proxy) = (Shop::on(&mongo).await, Proxy::to(mongo.host(0)).await);
        shop.uri = format!("mongodb://root:secret@{}/?directConnection=true", proxy.address);
        let route =
            format!("{{name: orders, match: {{namespace: DB.orders, {matching}}}, sinks: [{{HOOK}}, {sinks}]}}");
        let state = format!("\nstate: {{database: {}_state}}", shop.db.name());
        let opgate = Opgate::run(&(shop.config(source, &route) + &state)).await;
        shop.insert("orders", doc! {"_id": 1, "n": 0}).await;
        shop.until("insert 1").await;

        *proxy.trigger.lock().unwrap() = Some(trigger);
        shop.collection("orders").update_one(doc! {"_id": 1}, doc! {"$set": {"n": 1}}).await.unwrap();
        let says_so = async || opgate.cli(&["status"]).await.stdout.contains("MongoDB did not answer");
        until(&format!("status to tell of the silence after `{trigger}`"), says_so).await;
        assert!(opgate.logs().contains("MongoDB did not answer"));
        shop.insert("orders", doc! {"_id": 2, "n": 0}).await;
        assert_eq!(shop.until("insert 2").await, ["insert 1", "update 1", "insert 2"]);
        if sinks.contains("stats") {
            let counted = async || opgate.metric("opgate_events_total", &["stats", "\"done\""]).await;
            until("the counts", async || counted().await == 3.0).await;
        }
    };
    let cases = [
        (READERS[0], "", "", "getMore"),
        (READERS[1], "", "", "getMore"),
        ("", "", "", "allowDiskUse"),
        ("", "query: {n: 0}, follow: true", "", "follow.orders"),
        ("", "", "{stats: {}}", "commitTransaction"),
    ];
    tokio::join!(join_all(cases.map(check)), a_slow_query_is_waited_for(&mongo));
}

async fn a_slow_query_is_waited_for(mongo: &Mongo) {
    let shop = Shop::on(mongo).await;
    shop.insert("orders", doc! {"_id": 1}).await;
    let uri = mongo.user("reader", &[("read", shop.db.name())]).await;
    let namespace = format!("{}.orders", shop.db.name());
    let delay =
        doc! {"failCommands": ["aggregate"], "namespace": namespace, "blockConnection": true, "blockTimeMS": 20_000};
    mongo.admin(doc! {"configureFailPoint": "failCommand", "mode": "alwaysOn", "data": delay}).await;
    let orders = opgate_mongo::connect(&uri).await.unwrap().collection(shop.db.name(), "orders");
    assert_eq!(orders.page(None, 10).await.unwrap().documents.len(), 1);
    let delayed = mongo.admin(doc! {"configureFailPoint": "failCommand", "mode": "off"}).await;
    assert_eq!(delayed.get("count").unwrap().to_string(), "1", "the query ran once, and was slow");
}
