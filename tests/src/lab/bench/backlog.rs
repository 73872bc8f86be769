//! The benchmark's documents, and a collection of them that waits to be read.

use std::ops::Range;
use std::sync::LazyLock;
use std::time::Duration;

use anyhow::Result;
use bson::{DateTime, Document, doc};
use futures::{StreamExt, TryStreamExt};
use mongodb::options::WriteConcern;
use mongodb::{Collection, Database};
use opgate_tests::Mongo;

/// Ids from here on only show that a contender is listening. They are not counted.
pub const PROBES: u32 = 90_000_000;
/// A note is this byte, eight digits of id, and text that follows from the id. No format escapes any of it.
pub const MARK: u8 = b'~';
pub const MONTH: Range<i64> = 1_772_323_200_000..1_772_323_200_000 + 30 * 86_400_000;
const TEXT_BYTES: usize = 610;

/// Words from a vocabulary of 5,000, so that it compresses about as prose does.
static PROSE: LazyLock<String> = LazyLock::new(|| {
    let mut random = fastrand::Rng::with_seed(1);
    let words: Vec<String> =
        (0..5000).map(|_| (0..random.usize(2..10)).map(|_| random.lowercase()).collect()).collect();
    (0..1_000_000).flat_map(|_| [words[random.usize(..words.len())].as_str(), " "]).collect()
});

pub fn text(id: u32) -> &'static str {
    &PROSE[id as usize * TEXT_BYTES % (PROSE.len() - TEXT_BYTES)..][..TEXT_BYTES]
}

/// An order of about 1 KB. `placed` crosses [`MONTH`] in `per_month` ids.
pub fn order(id: u32, per_month: u32) -> Document {
    let mut random = fastrand::Rng::with_seed(id.into());
    let placed = MONTH.start + (MONTH.end - MONTH.start) / i64::from(per_month) * i64::from(id % per_month);
    let item = |_| doc! {"sku": format!("SKU-{:06}", random.u32(..50_000)), "quantity": random.i32(1..5), "price": f64::from(random.u32(..20_000)) / 100.0};
    let items: Vec<_> = (0..3).map(item).collect();
    let customer = random.u32(..100_000);
    doc! {
        "_id": i64::from(id),
        "status": "paid",
        "placed": DateTime::from_millis(placed),
        "client": format!("client{}", random.u8(..10)),
        "region": format!("region{}", random.u8(..4)),
        "channel": format!("channel{}", random.u8(..3)),
        "total": f64::from(random.u32(..100_000)) / 100.0,
        "customer": {"name": format!("Customer {customer}"), "email": format!("customer{customer}@example.com")},
        "items": items,
        "note": format!("{}{id:08}{}", MARK as char, text(id)),
    }
}

/// The collection `orders` in a database of its own. Every contender reads the same changes, from `start` on.
pub struct Backlog {
    pub database: Database,
    /// In epoch seconds.
    pub start: u32,
    /// The ids are those below this.
    pub count: u32,
    /// Where Opgate reads it, if not from MongoDB itself.
    pub proxy_uri: Option<String>,
}

impl Backlog {
    pub async fn empty(mongo: &Mongo) -> Result<Self> {
        let mut backlog = Self { database: mongo.database(), start: 0, count: 0, proxy_uri: None };
        backlog.database.create_collection("orders").await?;
        backlog.start_now().await;
        Ok(backlog)
    }

    pub fn orders(&self) -> Collection<Document> {
        self.database.collection("orders")
    }

    /// Leaves all earlier changes out. A start is given in whole seconds, so this waits for the next.
    pub async fn start_now(&mut self) {
        let now = DateTime::now().timestamp_millis();
        tokio::time::sleep(Duration::from_millis(1001 - now as u64 % 1000)).await;
        self.start = (now / 1000 + 1) as u32;
    }

    pub async fn insert(&mut self, count: u32) -> Result<()> {
        eprintln!("Writing {count} documents");
        let (orders, end) = (self.orders(), self.count + count);
        let chunk =
            async |first: u32| orders.insert_many((first..end.min(first + 1000)).map(|id| order(id, count))).await;
        futures::stream::iter((self.count..end).step_by(1000))
            .map(chunk)
            .buffered(3)
            .map_ok(drop)
            .try_collect::<()>()
            .await?;
        self.count = end;
        self.flush().await
    }

    pub async fn update_all(&self) -> Result<()> {
        let shipped = doc! {"$set": {"status": "shipped"}};
        self.orders().update_many(doc! {}, shipped).write_concern(WriteConcern::majority()).await?;
        self.flush().await
    }

    /// Otherwise MongoDB would write its checkpoint in the first contender's time.
    async fn flush(&self) -> Result<()> {
        self.database.client().database("admin").run_command(doc! {"fsync": 1}).await?;
        Ok(())
    }
}
