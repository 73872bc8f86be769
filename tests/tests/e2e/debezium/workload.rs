//! Seeded changes with every BSON type, each kind of update, and transactions.

use bson::{
    Binary, Bson, DateTime, Document, JavaScriptCodeWithScope, Timestamp, bson, doc, oid::ObjectId, spec::BinarySubtype,
};
use fastrand::Rng;
use mongodb::{Collection, Database};

pub const ODD_NAME: &str = "a b-é😀";
/// Of the collection `people`.
pub const EXCLUDED: [&str; 3] = ["password", "card.number", "phones.secret"];

/// A collection that keeps images.
pub async fn create(db: &Database, name: &str) -> Collection<Document> {
    db.run_command(doc! {"create": name, "changeStreamPreAndPostImages": {"enabled": true}}).await.unwrap();
    db.collection(name)
}

/// The values that can be an `_id`. No two are equal to MongoDB.
pub fn ids() -> Vec<Bson> {
    let binary = |subtype: u8, bytes: &[u8]| Binary { subtype: BinarySubtype::from(subtype), bytes: bytes.to_vec() };
    let mut ids = vec![
        bson!("abc"),
        bson!(""),
        bson!("\"\\/\u{8}\u{c}\n\r\t\0\u{1f}\u{7f}\u{80}\u{a0}\u{ad}é\u{301}\u{2028}😀中€"),
        bson!(1),
        bson!(2_i64),
        bson!(i64::MIN),
        bson!(true),
        Bson::Null,
        Bson::MinKey,
        Bson::MaxKey,
        bson!({"hi": "kafka", "n": [1, 2], "long": 3_i64, "none": {}, "é\n": []}),
        Bson::Symbol("symbol".into()),
        Bson::JavaScriptCode("f()".into()),
        JavaScriptCodeWithScope { code: "f()".into(), scope: doc! {"x": 1_i64, "y": 2} }.into(),
        ObjectId::from_bytes([0xab; 12]).into(),
        Timestamp { time: 5, increment: 6 }.into(),
        Timestamp { time: 4_000_000_000, increment: 3_000_000_001 }.into(),
        Bson::try_from(serde_json::json!({"$dbPointer": {"$ref": "a.b", "$id": {"$oid": "ab".repeat(12)}}})).unwrap(),
    ];
    let doubles = [3.0, -0.0, 0.001, 1e-4, 9999999.0, 1e7, 1e21, 2e23, 5e-324, f64::MAX, f64::NAN, f64::NEG_INFINITY];
    ids.extend(doubles.map(Bson::from));
    ids.extend(["7.50", "1E+30", "-0.0000001", "Infinity"].map(|text| Bson::Decimal128(text.parse().unwrap())));
    ids.extend([0, 2, 3, 4, 0x8a].map(|subtype| Bson::from(binary(subtype, b"0123456789abcdef"))));
    let dates = [0, -5, 1_772_323_200_100, 1_772_323_200_120, 1_772_323_200_003, 253_402_300_800_000];
    ids.extend(dates.map(|millis| Bson::from(DateTime::from_millis(millis))));
    ids
}

fn values(rng: &mut Rng) -> Vec<Bson> {
    let regex = serde_json::json!({"$regularExpression": {"pattern": "a/\\d\"", "options": "im"}});
    let mut values = ids();
    values.extend([
        Bson::Undefined,
        Bson::try_from(regex).unwrap(),
        bson!([]),
        bson!([1, 2.0, null]),
        bson!([[1], [2, 3]]),
        bson!([{"z": 1, "a": {"b": true}}, {"m": "x", "z": 2}]),
        // Every character that Java holds in one unit.
        bson!(('\0'..='\u{ffff}').collect::<String>()),
        bson!((0..300).map(|_| f64::from_bits(rng.u64(..))).collect::<Vec<_>>()),
        bson!((0..300).map(|_| rng.f64() * 10_f64.powi(rng.i32(-5..18))).collect::<Vec<_>>()),
    ]);
    values
}

/// `orders` must exist. The last change holds the text `the end`.
pub async fn run(db: &Database, seed: u64) {
    let (orders, mut rng) = (db.collection::<Document>("orders"), Rng::with_seed(seed));
    let keys = create(db, ODD_NAME).await;
    keys.insert_many(ids().into_iter().map(|id| doc! {"_id": id})).await.unwrap();
    keys.delete_many(doc! {}).await.unwrap();
    keys.drop().await.unwrap();
    for (id, value) in (100..).zip(values(&mut rng)) {
        orders.insert_one(doc! {"_id": id, "inserted": value.clone()}).await.unwrap();
        orders.update_one(doc! {"_id": id}, doc! {"$set": {"set": value}, "$unset": {"inserted": 1}}).await.unwrap();
    }
    updates(&orders, &mut rng).await;
    transactions(db, &orders).await;
    exclusions(&create(db, "people").await).await;
    orders.insert_one(doc! {"_id": "the end", "password": "only hidden in `people`"}).await.unwrap();
}

async fn updates(orders: &Collection<Document>, rng: &mut Rng) {
    let fresh = |id: i32| doc! {"_id": id, "n": 0, "a": {"b": 1, "c": "x"}, "tags": (0..60).collect::<Vec<_>>()};
    orders.insert_many((10..14).map(fresh)).await.unwrap();
    for step in 0..40 {
        let id = rng.i32(10..14);
        let filter = doc! {"_id": id};
        let update = match step % 8 {
            0 => doc! {"$inc": {"n": rng.i64(1..1 << 40)}},
            1 => doc! {"$set": {"a.b": step, "z": rng.f64(), "tags.3": step, "m": "x"}},
            2 => doc! {"$unset": {"a.c": 1, "z": 1}},
            3 => doc! {"$push": {"tags": step}},
            4 => doc! {"$rename": {"n": "renamed"}, "$pop": {"tags": 1}},
            5 => {
                orders.update_one(filter, vec![doc! {"$set": {"tags": {"$slice": ["$tags", 50]}}}]).await.unwrap();
                continue;
            }
            6 => {
                orders.replace_one(filter, doc! {"step": step, "tags": (0..60).collect::<Vec<_>>()}).await.unwrap();
                continue;
            }
            _ => {
                orders.delete_one(filter).await.unwrap();
                orders.insert_one(fresh(id)).await.unwrap();
                continue;
            }
        };
        orders.update_one(filter, update).await.unwrap();
    }
    orders.update_many(doc! {"tags": {"$exists": true}}, doc! {"$set": {"many": true}}).await.unwrap();
}

async fn transactions(db: &Database, orders: &Collection<Document>) {
    let mut session = db.client().start_session().await.unwrap();
    for (id, commits) in [(20, true), (22, false), (24, true)] {
        session.start_transaction().await.unwrap();
        orders.insert_many([doc! {"_id": id}, doc! {"_id": id + 1}]).session(&mut session).await.unwrap();
        orders.update_one(doc! {"_id": id}, doc! {"$set": {"paid": true}}).session(&mut session).await.unwrap();
        orders.delete_one(doc! {"_id": id + 1}).session(&mut session).await.unwrap();
        if commits { session.commit_transaction().await } else { session.abort_transaction().await }.unwrap();
    }
}

async fn exclusions(people: &Collection<Document>) {
    let (card, phone) = (doc! {"number": "hidden", "kind": "visa"}, doc! {"secret": "hidden", "kind": "home"});
    people.insert_one(doc! {"_id": 1, "password": "hidden", "card": &card, "phones": [&phone, &phone]}).await.unwrap();
    for update in [
        doc! {"$set": {"password": "hidden 2", "passwords": 2}},
        doc! {"$set": {"card.number": "hidden 3", "card.kind": "amex"}},
        doc! {"$set": {"card": &card}},
        doc! {"$set": {"phones.1.secret": "hidden 4", "phones.1.kind": "work"}},
        doc! {"$push": {"phones": &phone}},
        doc! {"$unset": {"password": 1, "card.kind": 1}},
    ] {
        people.update_one(doc! {"_id": 1}, update).await.unwrap();
    }
    people.delete_one(doc! {"_id": 1}).await.unwrap();
}
