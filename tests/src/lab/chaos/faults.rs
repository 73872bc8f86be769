//! Each fault, from its injection to its healing.

use std::time::{Duration, Instant};

use bson::{Document, doc};
use futures::future::join_all;
use mongodb::options::{Acknowledgment, WriteConcern};
use opgate_tests::ledger::{Ledger, Writer};
use opgate_tests::{Reply, until};
use serde_json::json;
use tokio::time::sleep;

use super::config;
use super::deck::Fault;
use super::deployment::Deployment;

impl Deployment {
    /// From `kill -9` until new changes reach the webhooks again, and until they have one that was written after it.
    pub async fn time_a_takeover(&self, stage: &str) -> [Duration; 2] {
        let owner = self.owner(stage).await;
        owner.kill();
        let killed = Instant::now();
        let resumed = self.ledger.resumed(&format!("kill -9 of the {stage} that owns a queue")).await;
        let times = [resumed - killed, killed.elapsed()];
        owner.restart().await;
        times
    }

    pub async fn suffer(&self, fault: Fault, writers: &[Writer], mut random: fastrand::Rng) {
        // Asked before the round's first fault can make `status` fail.
        let owner = match fault {
            Fault::TimedKill(stage) | Fault::Kill(stage) | Fault::Freeze(stage) | Fault::Stop(stage) => {
                self.owner(stage).await
            }
            _ => &self.control,
        };
        sleep(Duration::from_millis(random.u64(300..1500))).await;
        let (one_of_three, outage) = (random.usize(..3), Duration::from_millis(random.u64(500..5000)));
        let (hook, ledger) = [(&self.hook, &self.ledger), (&self.bulk.hook, &self.bulk.ledger)][random.usize(..2)];
        match fault {
            Fault::TimedKill(_) | Fault::Kill(_) | Fault::KillControl => {
                owner.kill();
                sleep(outage).await;
                owner.process().restart();
            }
            Fault::Freeze(stage) => {
                owner.freeze();
                sleep(Duration::from_secs(6) + outage / 4).await;
                if matches!(stage, "publisher-rest" | "publisher-stream") || self.one_process {
                    [&self.ledger, &self.bulk.ledger, &self.bad.ledger]
                        .into_iter()
                        .for_each(Ledger::expect_late_requests);
                }
                owner.thaw();
            }
            Fault::Stop(stage) => {
                assert!(owner.stop().await.success(), "the {stage} did not stop cleanly");
                owner.process().restart();
            }
            Fault::KillNats => {
                self.nats.node(one_of_three).kill();
                sleep(outage).await;
                self.nats.restart(one_of_three).await;
                self.nats.current(one_of_three).await;
            }
            Fault::FreezeNats => {
                self.nats.node(one_of_three).freeze();
                sleep(outage).await;
                self.nats.node(one_of_three).thaw();
                self.nats.current(one_of_three).await;
            }
            Fault::HangNats => {
                (0..3).for_each(|node| self.nats.node(node).freeze());
                sleep(Duration::from_secs(6) + outage / 4).await;
                (0..3).for_each(|node| self.nats.node(node).thaw());
                for node in 0..3 {
                    self.nats.current(node).await;
                }
            }
            Fault::StepDown => self.mongo.step_down().await,
            Fault::KillMember => {
                self.mongo.member(one_of_three).kill();
                sleep(outage).await;
                self.rejoin(one_of_three, writers).await;
            }
            Fault::Rollback => self.roll_back_a_write(writers).await,
            Fault::WebhookDown => {
                hook.close();
                sleep(outage).await;
                hook.reopen().await;
            }
            Fault::WebhookFailing => {
                hook.reply_with(|_| Reply::status(503));
                sleep(outage).await;
                ledger.watch(hook);
            }
            Fault::StreamsFailing => self.streams.fail(outage, &mut random).await,
            Fault::IndexBlocked => {
                let block = async |on| self.search.request("PUT", "_all/_settings", json!({"blocks.write": on})).await;
                // There is none to block before the first write, and a reindex may be replacing one.
                until("an index to block", async || block(true).await.0 == 200).await;
                sleep(outage).await;
                until("the block to be lifted", async || block(false).await.0 == 200).await;
            }
            Fault::KillSearch => self.search.restart().await,
            Fault::Apply => {
                self.revision.update(|revision| revision + 1);
                self.control.write("next.yaml", &config::revision(self.revision.get()));
                // The route that comes and goes may leave events behind.
                self.command(&["apply", "-c", "next.yaml", "--force"], &[0]).await;
            }
        }
    }

    /// The ledger knows no negative id, so it fails the run if this write is ever delivered.
    async fn roll_back_a_write(&self, writers: &[Writer]) {
        let primary = self.mongo.primary().await;
        let replication = async |mode| {
            for secondary in (0..3).filter(|&member| member != primary) {
                let switch = doc! {"configureFailPoint": "stopReplProducer", "mode": mode};
                self.mongo.direct(secondary).await.database("admin").run_command(switch).await.unwrap();
            }
        };
        replication("alwaysOn").await;
        sleep(Duration::from_millis(300)).await;
        let orders = self.mongo.direct(primary).await.database("shop").collection::<Document>("orders");
        let alone = WriteConcern::builder().w(Acknowledgment::Nodes(1)).journal(true).build();
        orders.insert_one(doc! {"_id": -1, "n": 0}).write_concern(alone).await.unwrap();
        // Time for a reader that does not wait for a majority to pass it on.
        sleep(Duration::from_secs(1)).await;
        self.mongo.member(primary).kill();
        replication("off").await;
        until("another primary", async || self.mongo.primary().await != primary).await;
        self.rejoin(primary, writers).await;
        let survivor = self.shop().collection::<Document>("orders").find_one(doc! {"_id": -1}).await.unwrap();
        assert_eq!(survivor, None, "MongoDB was meant to roll this back");
    }

    /// Starts a member again, and waits until it holds a new write.
    async fn rejoin(&self, member: usize, writers: &[Writer]) {
        // On a busy machine it would otherwise take minutes. Single writes go on during the round's other faults.
        let ease = async {
            let _sweeps = join_all(writers.iter().map(Writer::pause_sweeps)).await;
            sleep(Duration::from_secs(5)).await;
            let _writes = join_all(writers.iter().map(Writer::pause)).await;
            std::future::pending().await
        };
        self.mongo.member(member).restart();
        let marks = self.mongo.client().database("chaos").collection("marks");
        let all = WriteConcern::builder().w(Acknowledgment::Nodes(3)).w_timeout(Duration::from_secs(30)).build();
        let replicated = async || marks.insert_one(doc! {}).write_concern(all.clone()).await.is_ok();
        tokio::select! { () = ease => {}, () = self.mongo.member(member).until("it to catch up", replicated) => {} }
    }
}
