//! `fields`: no private value reaches a sink, however it was written.

use bson::{Document, doc};
use fastrand::Rng;
use opgate_tests::{Opgate, Reply, Search, eventually_eq, until};
use serde_json::json;

use super::{Shop, dead_letters};

const CANARY: &str = "canary";
/// HMAC-SHA256 of `what do ya want for nothing?` with the key `Jefe`, from RFC 4231.
const KNOWN_HASH: &str = "5bdcc146bf60754e6a042426089575c75a003f089d2739839dec58b964ec3843";

const ROUTES: &str = "
  - name: excluding
    backfill: true
    match: {namespace: $DB.orders}
    steps: [fields: {exclude: [card, lines.cost, buyer.notes], hash: [buyer.email], key: '${HASH_KEY}'}]
    sinks: [{rest: {url: '$HOOK/excluding'}}, $INDEX]
  - name: including
    backfill: true
    match: {namespace: $DB.orders}
    steps: [fields: {include: [status, lines.sku, buyer.name]}]
    sinks: [{rest: {url: '$HOOK/including'}}]";

fn secret(random: &mut Rng) -> String {
    format!("{CANARY}{}", random.u32(..))
}

fn line(random: &mut Rng) -> Document {
    doc! {"sku": random.i32(0..99), "cost": {"net": secret(random)}}
}

fn buyer(random: &mut Rng) -> Document {
    doc! {"name": "Ada", "email": secret(random), "notes": [secret(random), secret(random)]}
}

fn order(id: i32, random: &mut Rng) -> Document {
    doc! {"_id": id, "card": {"number": secret(random)}, "lines": [line(random), line(random)], "buyer": buyer(random)}
}

fn update(random: &mut Rng) -> Document {
    match random.u8(..11) {
        0 => doc! {"$set": {"card.number": secret(random)}},
        1 => doc! {"$set": {"card": {"number": secret(random)}}},
        2 => doc! {"$set": {format!("card.{}", secret(random)): 1}},
        3 => doc! {"$set": {"lines.0.cost": {"net": secret(random)}}},
        4 => doc! {"$set": {"lines.1.cost.net": secret(random)}},
        5 => doc! {"$set": {"lines.$[].cost.gross": secret(random)}},
        6 => doc! {"$push": {"lines": line(random)}},
        7 => doc! {"$set": {"lines": [line(random), line(random)]}},
        8 => doc! {"$set": {"buyer": buyer(random)}},
        9 => doc! {"$set": {"buyer.email": secret(random)}},
        _ => doc! {"$push": {"buyer.notes": secret(random)}},
    }
}

/// The new query tests a field that the waiting events no longer have.
#[tokio::test]
async fn a_match_edited_during_a_pause_drops_nothing_that_passed_the_step() {
    let shop = Shop::open().await;
    let config = |least: i32| {
        let route = |name: &str, step: &str| {
            format!(
                "\n  - {{name: {name}, match: {{namespace: $DB.orders, query: {{lines.cost: {{$gte: {least}}}}}, ops: [insert]}}, \
                 steps: [{step}], sinks: [rest: {{url: '$HOOK/{name}'}}]}}"
            )
        };
        let items = route("items", "unwind: {path: lines, as: line, id: '{document.line.sku}'}");
        shop.config("", &(route("hidden", "fields: {exclude: lines.cost}") + &items))
    };
    let opgate = Opgate::run(&config(1)).await;
    shop.hook.reply_with(|_| Reply::status(429));
    shop.collection("orders").insert_one(doc! {"_id": 1, "lines": [{"sku": "a", "cost": 5}]}).await.unwrap();
    for route in ["hidden", "items"] {
        until("a request", async || shop.hook.requests().iter().any(|request| request.path.ends_with(route))).await;
        opgate.cli(&["pause", route]).await.success();
    }
    opgate.write("opgate.yaml", &config(2));
    opgate.cli(&["apply", "-c", "opgate.yaml"]).await.success();
    shop.hook.reply_with(|_| Reply::ok());
    for route in ["hidden", "items"] {
        opgate.cli(&["resume", route]).await.success();
        shop.bodies(&format!("/{route}"), 1).await;
    }
}

#[tokio::test]
async fn no_sink_gets_the_canary() {
    for source in ["before: true", "read: oplog"] {
        let (shop, random) = (Shop::open().await, &mut Rng::with_seed(20));
        let orders = shop.collection("orders");
        let create = doc! {"create": "orders", "changeStreamPreAndPostImages": {"enabled": source == "before: true"}};
        shop.database.run_command(create).await.unwrap();
        orders.insert_one(order(0, random)).await.unwrap();
        let opgate = Opgate::new(&shop.config(source, ROUTES)).env("HASH_KEY", "Jefe").start().await;
        orders.insert_one(order(1, random)).await.unwrap();
        for _ in 0..60 {
            orders.update_one(doc! {"_id": random.i32(0..2)}, update(random)).await.unwrap();
        }
        orders.replace_one(doc! {"_id": 0}, order(0, random)).await.unwrap();
        orders.delete_one(doc! {"_id": 1}).await.unwrap();
        let last = doc! {"status": "paid", "lines": [{"sku": 1, "cost": CANARY}], "buyer.email": "what do ya want for nothing?"};
        orders.update_one(doc! {"_id": 0}, doc! {"$set": last}).await.unwrap();

        let shown = json!({"status": "paid", "lines": [{"sku": 1}], "buyer": {"name": "Ada", "email": KNOWN_HASH}});
        let indexed = async || json!(Search::shared().documents(shop.database.name()).await);
        eventually_eq("the index", json!({"0": shown}), indexed).await;
        let mut changes = json!({"status": "paid", "lines": [{"sku": 1}]});
        for path in ["/including", "/excluding"] {
            let has_ended = async || {
                let events = shop.bodies(path, 1).await;
                events.iter().any(|it| it["op"] == "delete")
                    && events.iter().any(|it| it["changes"]["updated"] == changes)
            };
            until(path, has_ended).await;
            changes["buyer.email"] = json!(KNOWN_HASH);
        }

        shop.hook.reply_with(|_| Reply::status(400));
        orders.insert_one(order(2, random)).await.unwrap();
        let mut sent = Vec::from_iter(dead_letters(&opgate, 2).await.iter().map(ToString::to_string));
        sent.extend(shop.hook.requests().iter().map(|request| request.text().to_owned()));
        sent.push(opgate.logs());
        assert_eq!(sent.iter().find(|text| text.contains(CANARY)), None);
        Search::shared().request("DELETE", shop.database.name(), json!(null)).await;
    }
}
