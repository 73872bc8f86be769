//! Most of a run's changes. They share the sources with the others, but go only to a webhook behind each reader and to
//! a count. A change that takes every route costs the servers several times as much.

use mongodb::Database;
use opgate_tests::Webhook;
use opgate_tests::ledger::{Ledger, Writer};

pub const DATABASE: &str = "bulk";
pub const ROUTES: &str = "  - name: bulk-stream
    source: stream
    match: {namespace: bulk.orders, ops: [insert, update, replace, delete]}
    sinks: [{rest: {url: '${BULK_URL}/stream', batch: {max_events: 1000}}}]
  - name: bulk-oplog
    source: oplog
    match: {namespace: bulk.orders, ops: [insert, update, replace, delete]}
    sinks: [{rest: {url: '${BULK_URL}/oplog', batch: {max_events: 1000}}}, {stats: {}}]
";

pub struct Bulk {
    pub ledger: Ledger,
    pub hook: Webhook,
}

impl Bulk {
    pub async fn start() -> Self {
        let bulk = Self { ledger: Ledger::default(), hook: Webhook::start().await };
        ["stream", "oplog"].iter().for_each(|sink| bulk.ledger.open(sink));
        bulk.ledger.watch(&bulk.hook);
        bulk
    }

    pub fn write(&self, database: Database, seed: u64, rate: u32) -> Writer {
        Writer::mostly_inserts(&self.ledger, database, seed, rate)
    }

    /// Once the writer has finished.
    pub async fn audit(&self, control: &str) {
        self.ledger.settled().await;
        self.ledger.counted(control, "none", Some("bulk-oplog")).await;
    }
}
