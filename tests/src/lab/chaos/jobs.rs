//! Backfills, rebuilds and joins, begun just before a round's faults.

use std::collections::BTreeMap;

use bson::{Document, doc};
use futures::TryStreamExt;
use mongodb::options::WriteConcern;
use opgate_tests::{Process, eventually_eq};

use super::config::JOINED;
use super::deck::Job;
use super::deployment::Deployment;

impl Deployment {
    pub async fn begin(&self, job: Job, seed: u64) {
        match job {
            Job::Backfill => drop(self.command(&["backfill", JOINED], &[0]).await),
            Job::Reindex => {
                // This follows a rebuild that is still running, in place of starting another.
                let rebuild = Process::spawn("opgate reindex", self.control.cli_command(&["reindex", JOINED]));
                self.reindex.replace(Some(rebuild));
            }
            Job::Relate => {
                // An order's tier is the number of its newest change, so each of the first few has a large share.
                let (tiers, tier) = (self.shop().collection::<Document>("tiers"), (seed % 4) as i32);
                let change = tiers.update_one(doc! {"_id": tier}, doc! {"$inc": {"edition": 1}});
                change.upsert(true).write_concern(WriteConcern::majority()).await.unwrap();
            }
        }
    }

    /// The command loses its connection whenever control is killed, and the rebuild goes on without it.
    pub async fn finish_reindex(&self) {
        let rebuild = self.reindex.take().expect("every deck has a reindex");
        if !rebuild.exited().await.success() {
            eprintln!("Following the reindex again, after: {}", rebuild.stderr().lines().last().unwrap_or_default());
            self.command(&["reindex", JOINED], &[0]).await;
        }
    }

    /// Waits until every indexed order shows its tier as it now is.
    pub async fn joins_refreshed(&self) {
        let tiers = self.shop().collection::<Document>("tiers").find(doc! {}).await.unwrap();
        let field = |tier: &Document, name| i64::from(tier.get_i32(name).unwrap());
        let editions = tiers.map_ok(|tier| (field(&tier, "_id"), field(&tier, "edition")));
        let editions: BTreeMap<_, _> = editions.try_collect().await.unwrap();
        let stale = async || {
            let orders = self.search.documents(JOINED).await.into_values();
            let edition = |order: &serde_json::Value| editions.get(&order["n"].as_i64()?).copied();
            orders.filter(|order| order["tier"]["edition"].as_i64() != edition(order)).count()
        };
        eventually_eq("no order with a stale tier", 0, stale).await;
    }
}
