//! `cargo xtask demo`: examples/demo.yaml on real servers, with a shop that takes orders.

use std::io::IsTerminal;
use std::net::TcpListener;
use std::process::Stdio;
use std::time::Duration;

use anyhow::Result;
use bson::{DateTime, Document, doc};
use opgate_tests::{Mongo, Opgate, Reply, Search, Webhook, eventually_eq, http, programs, repository};
use serde_json::{Value, json};

const USUAL_ADDRESS: &str = "127.0.0.1:7400";
const EARLIER_ORDERS: i64 = 2000;
const ORDERS_SHOWN: i64 = 5;
const HOUR: i64 = 3_600_000;

/// Run Opgate on real servers, and show orders arriving
#[derive(clap::Args)]
pub struct Options {
    /// Exit after the first orders, in place of going on until Ctrl-C
    #[arg(long)]
    once: bool,
}

pub async fn run(options: Options) -> Result<()> {
    programs::debian("nats-server", "nats-server");
    // First, since a slow download would use up the time that the other server has to start.
    programs::conda("mongodb", programs::MONGODB_VERSION);
    programs::conda("opensearch", programs::OPENSEARCH_VERSION);
    println!("Starting MongoDB and OpenSearch");
    let (mongo, search, hook) = tokio::join!(Mongo::private().start(), Search::private(), Webhook::start());
    let orders = mongo.client().database("shop").collection("orders");
    // Existing orders, for the backfill to index and to chart.
    let now = DateTime::now().timestamp_millis();
    let earlier = |id| order(id, "shipped", now - fastrand::i64(0..6 * HOUR));
    orders.insert_many((1..=EARLIER_ORDERS).map(earlier)).await?;
    hook.reply_with(|request| {
        println!("  webhook  {} {} {}", request.method, request.path, request.text());
        Reply::ok()
    });

    println!("Starting `opgate run -c examples/demo.yaml`\n");
    let mut opgate = Opgate::new(&std::fs::read_to_string(repository().join("examples/demo.yaml"))?)
        .env("MONGO_URI", mongo.uri())
        .env("WEBHOOK_URL", &hook.url())
        .env("SEARCH_URL", search.url());
    if TcpListener::bind(USUAL_ADDRESS).is_ok() {
        opgate = opgate.listen(USUAL_ADDRESS);
    }
    let opgate = opgate.start().await;

    let sell = async |id| {
        orders.insert_one(order(id, "pending", DateTime::now().timestamp_millis())).await?;
        orders.update_one(doc! {"_id": id}, doc! {"$set": {"status": "paid"}}).await
    };
    let shown = EARLIER_ORDERS + ORDERS_SHOWN;
    for (count, id) in (1..).zip(EARLIER_ORDERS + 1..=shown) {
        println!("  MongoDB  order {id} is placed, then paid");
        sell(id).await?;
        hook.wait_events(count).await;
    }
    eventually_eq("the index", shown as u64, async || search.count("orders").await).await;
    let newest = async || search.request("GET", &format!("orders/_source/{shown}"), Value::Null).await.1;
    eventually_eq("the newest order in the index", json!("paid"), async || newest().await["status"].take()).await;
    println!("\n  search   holds all {shown} orders, {EARLIER_ORDERS} of them from the backfill");
    println!("  search   order {shown} is {}", newest().await);
    eventually_eq("the statistics", Some(ORDERS_SHOWN), async || counted_as_paid(&opgate, now).await).await;
    println!("  stats    {ORDERS_SHOWN} orders are paid");
    if options.once {
        opgate.stop().await;
        return Ok(());
    }

    println!("\nConsole  {}\nSearch   {}/orders/_search\nMongoDB  {}", opgate.url("/"), search.url(), mongo.uri());
    println!("Status   {} status --server {}", programs::binary("opgate").display(), opgate.address());
    println!("\nOrders keep coming. Ctrl-C stops everything, and removes its data.\n");
    open_in_browser(&opgate.url("/"));
    hook.stop_recording();
    for id in shown + 1.. {
        tokio::time::sleep(Duration::from_millis(fastrand::u64(500..4000))).await;
        sell(id).await?;
        orders.update_one(doc! {"_id": id - 20}, doc! {"$set": {"status": "shipped"}}).await?;
    }
    Ok(())
}

fn order(id: i64, status: &str, placed: i64) -> Document {
    let products = [("kettle", 24.5), ("teapot", 18.0), ("grinder", 62.0), ("espresso machine", 349.0)];
    let ((product, price), quantity) = (products[fastrand::usize(..products.len())], fastrand::i32(1..4));
    doc! {
        "_id": id,
        "status": status,
        "placed": DateTime::from_millis(placed),
        "customer": format!("customer-{}", fastrand::u32(100..1000)),
        "city": fastrand::choice(["Lagos", "Lima", "Osaka", "Oslo", "Pune"]),
        "product": product,
        "quantity": quantity,
        "total": price * f64::from(quantity),
    }
}

async fn counted_as_paid(opgate: &Opgate, around: i64) -> Option<i64> {
    let (from, to) = (around - 2 * HOUR, around + 2 * HOUR);
    let query = json!({"lowerTime": from, "upperTime": to, "size": "1h", "filter": {"status": ["paid"]}});
    let reply = http().post(opgate.url("/statistics/status")).json(&query).send().await.ok()?;
    reply.json::<Vec<Value>>().await.ok()?.iter().map(|row| row["count"].as_i64()).sum()
}

/// Where there is no browser, the printed address has to do.
fn open_in_browser(url: &str) {
    if std::io::stdout().is_terminal() {
        let mut opener = tokio::process::Command::new(if cfg!(target_os = "macos") { "open" } else { "xdg-open" });
        opener.arg(url).stdin(Stdio::null()).stdout(Stdio::null()).stderr(Stdio::null()).spawn().ok();
    }
}
