//! Seeded random writes of every kind to the collection `items`.

use std::{
    cell::Cell,
    sync::atomic::{AtomicU64, Ordering::Relaxed},
};

use bson::{Document, doc};
use fastrand::Rng;
use mongodb::ClientSession;

use super::Shop;

pub struct Churn<'s> {
    shop: &'s Shop,
    /// It touches the ids below this.
    ids: i32,
    seed: u64,
    writes: AtomicU64,
}

impl<'s> Churn<'s> {
    /// Fills the collection. `OPGATE_TEST_SEED` chooses other writes.
    pub async fn new(shop: &'s Shop, ids: i32) -> Self {
        Self::seeded(shop, ids, first_seed()).await
    }

    pub async fn seeded(shop: &'s Shop, ids: i32, seed: u64) -> Self {
        let mut random = Rng::with_seed(seed);
        shop.insert("items", (0..ids).map(|id| item(id, &mut random))).await;
        Self { shop, ids, seed, writes: AtomicU64::new(0) }
    }

    /// Writes for as long as `work` takes.
    pub async fn during<T>(&self, work: impl Future<Output = T>) -> T {
        let done = Cell::new(false);
        let mut random = Rng::with_seed(self.seed ^ !self.writes());
        let mut session = self.shop.db.client().start_session().await.unwrap();
        let writing = async {
            while !done.get() {
                self.step(&mut random, &mut session).await;
                // The writer would otherwise take a whole core from what is being tested.
                tokio::time::sleep(std::time::Duration::from_millis(4)).await;
            }
        };
        let working = async {
            let result = work.await;
            done.set(true);
            result
        };
        tokio::join!(working, writing).0
    }

    pub fn writes(&self) -> u64 {
        self.writes.load(Relaxed)
    }

    async fn step(&self, random: &mut Rng, session: &mut ClientSession) {
        // Half of the writes go to a few documents, so that changes to one follow each other closely.
        let id = if random.bool() { random.i32(0..20) * (self.ids / 20) } else { random.i32(0..self.ids) };
        if random.u8(..8) > 0 {
            return self.write(id, random, session).await;
        }
        session.start_transaction().await.unwrap();
        for _ in 0..4 {
            self.write((id + random.i32(0..2)) % self.ids, random, session).await;
        }
        if random.u8(..4) > 0 { session.commit_transaction().await } else { session.abort_transaction().await }
            .unwrap();
    }

    async fn write(&self, id: i32, random: &mut Rng, session: &mut ClientSession) {
        let (items, key, new) = (self.shop.collection("items"), doc! {"_id": id}, item(id, random));
        match ["n", "listed", "shelf", "replace", "replace", "delete"][random.usize(..6)] {
            "delete" => items.delete_one(key).session(session).await.map(drop),
            "replace" => items.replace_one(key, new).upsert(true).session(session).await.map(drop),
            field => items.update_one(key, doc! {"$set": {field: new.get(field)}}).session(session).await.map(drop),
        }
        .unwrap();
        self.writes.fetch_add(1, Relaxed);
    }
}

pub fn first_seed() -> u64 {
    std::env::var("OPGATE_TEST_SEED").map_or(1, |seed| seed.parse().unwrap())
}

fn item(id: i32, random: &mut Rng) -> Document {
    doc! {"_id": id, "n": random.i32(0..1000), "listed": random.u8(..4) > 0, "shelf": format!("s{}", random.u8(..9))}
}

/// Two routes on the listed items: one whose places follow from the keys, and one whose routing can change.
pub const ROUTES: [&str; 2] = [
    "{name: plain, backfill: true, match: {namespace: DB.items, query: {listed: true}}, sinks: [{elastic: {url: URL}}]}",
    "{name: routed, backfill: true, match: {namespace: DB.items, query: {listed: true}}, sinks: [{elastic: \
     {url: URL, index: DB.routed, routing: '{document.shelf}', create: {settings: {number_of_shards: 3}}}}]}",
];

impl Shop {
    /// Waits until the indexes of [`ROUTES`] are right.
    pub(super) async fn mirrors_listed(&self) {
        for index in ["items", "routed"] {
            self.mirrors(index, "items", doc! {"listed": true}).await;
        }
    }
}
