//! An update's document holds only arrays that MongoDB held.

use bson::{Document, doc};
use fastrand::Rng;
use futures::future::join_all;
use mongodb::options::{ReturnDocument, UpdateModifications};
use serde_json::{Value, json};

use super::backlog::{Backlog, READERS, ids};

/// Long enough that MongoDB reports a change to one element, and not the whole array.
fn line(sku: i32) -> Document {
    doc! {"sku": sku, "qty": 1, "text": "x".repeat(100)}
}

fn order(id: i32) -> Document {
    doc! {"_id": id, "lines": [line(0), line(1), line(2)], "box": {"width": 1, "height": 1}, "text": "x".repeat(2000)}
}

#[tokio::test]
async fn a_line_that_was_added_or_changed_matches_but_is_not_written_into_a_later_array() {
    let check = async |reader| {
        let routes = [("all", ""), ("edited", "query: {$or: [{lines.sku: 3}, {lines.1.qty: 9}]}")];
        let shop = Backlog::open(reader, &routes, (1..=3).map(order)).await;
        let updates = [
            (1, doc! {"$push": {"lines": line(3)}}),
            (1, doc! {"$set": {"lines": []}}),
            (2, doc! {"$set": {"lines.1.qty": 9}}),
            (2, doc! {"$pull": {"lines": {"sku": 0}}}),
            (3, doc! {"$push": {"lines": line(3)}}),
        ];
        shop.behind(async |orders| {
            for (id, update) in updates {
                orders.update_one(doc! {"_id": id}, update).await.unwrap();
            }
        })
        .await;
        let events = shop.events_until("all", 3).await;
        assert_eq!(events[0]["document"]["lines"], json!([]));
        assert_eq!(events[2]["document"]["lines"], events[3]["document"]["lines"]);
        assert_eq!(ids(&shop.events_until("edited", 3).await), [1, 2, 3]);
    };
    join_all(READERS.map(check)).await;
}

fn random_update(rng: &mut Rng) -> UpdateModifications {
    let (n, at) = (rng.i32(3..1000), rng.usize(..4));
    let update = match rng.u8(..13) {
        0..3 => doc! {"$push": {"lines": line(n)}},
        3 => doc! {"$push": {"lines": {"$each": [line(n)], "$position": 0}}},
        4 | 5 => doc! {"$set": {format!("lines.{at}.qty"): n}},
        6 => doc! {"$inc": {"lines.$[].qty": 1}},
        7 => doc! {"$pop": {"lines": if rng.bool() { 1 } else { -1 }}},
        8 => return vec![doc! {"$set": {"lines": {"$slice": ["$lines", at as i32 + 1]}}}].into(),
        9 => doc! {"$set": {"lines": Vec::from_iter((0..at as i32).map(line))}},
        10 => doc! {"$set": {"box.width": n}},
        11 => doc! {"$set": {"box": {"width": n, "height": 1}}},
        _ => doc! {"$set": {"box": if rng.bool() { bson::bson!(n) } else { bson::bson!([n]) }}},
    };
    update.into()
}

/// `OPGATE_TEST_SEED` picks other updates.
#[tokio::test]
async fn random_updates_never_deliver_a_value_that_mongodb_did_not_hold() {
    const ORDERS: i32 = 8;
    let seed = std::env::var("OPGATE_TEST_SEED").map_or(1, |seed| seed.parse().unwrap());
    let check = async |reader| {
        let shop = Backlog::open(reader, &[("all", "")], (0..=ORDERS).map(order)).await;
        let (mut rng, mut held) = (Rng::with_seed(seed), Vec::<Value>::new());
        shop.behind(async |orders| {
            for _ in 0..160 {
                let update = orders.find_one_and_update(doc! {"_id": rng.i32(0..ORDERS)}, random_update(&mut rng));
                // MongoDB refuses some, such as a field inside a number.
                held.extend(update.return_document(ReturnDocument::After).await.ok().map(|after| json!(after)));
            }
            orders.update_one(doc! {"_id": ORDERS}, doc! {"$set": {"last": true}}).await.unwrap();
        })
        .await;
        let events = shop.events_until("all", ORDERS).await;
        assert!(events.len() > 100);
        for event in &events[..events.len() - 1] {
            let document = &event["document"];
            for field in ["lines", "box"] {
                let was_held =
                    held.iter().any(|state| state["_id"] == document["_id"] && state[field] == document[field]);
                // A document's fields may be of different ages, but it has none missing.
                let is_whole = field == "box" && document[field]["height"] == 1;
                assert!(was_held || is_whole, "{reader}: {} gave {}", event["changes"], document[field]);
            }
        }
    };
    join_all(READERS.map(check)).await;
}
