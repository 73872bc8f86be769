//! Everything that runs, and the last word on its sinks.

use std::cell::{Cell, RefCell};

use anyhow::{Result, ensure};
use bson::{Document, doc};
use futures::TryStreamExt;
use mongodb::{Database, IndexModel};
use opgate_tests::ledger::Ledger;
use opgate_tests::{Mongo, Nats, Opgate, Output, Process, STAGES, Search, Webhook, eventually, eventually_eq};
use serde_json::Value;

use super::bad_documents::BadDocuments;
use super::bulk::Bulk;
use super::config::{self, JOINED, JUDGED, MIRROR, PICKY, TOTAL};
use super::streams::{KAFKA, NATS, Streams};
use super::triggers::Triggers;

pub struct Deployment {
    pub ledger: Ledger,
    pub bulk: Bulk,
    pub bad: BadDocuments,
    pub triggers: Triggers,
    pub control: Opgate,
    stages: Vec<Opgate>,
    pub one_process: bool,
    pub hook: Webhook,
    pub search: Search,
    pub streams: Streams,
    pub nats: Nats,
    pub mongo: Mongo,
    pub revision: Cell<u32>,
    /// The newest `opgate reindex`.
    pub reindex: RefCell<Option<Process>>,
}

impl Deployment {
    pub async fn start(one_process: bool) -> Self {
        // A killed member replays its oplog from its last checkpoint. On a busy machine every operation counts as slow.
        let mongo = Mongo::private().members(3).arg("--syncdelay=5").arg("--slowms=60000");
        // With more threads than cores, a secondary's writers mostly wait for each other.
        let mongo = mongo.arg("--setParameter=replWriterThreadCount=1");
        let mongo = mongo.arg("--setParameter=minSnapshotHistoryWindowInSeconds=30");
        let (mongo, nats, search, hook, bad) =
            tokio::join!(mongo.start(), Nats::cluster(), Search::private(), Webhook::start(), BadDocuments::start());
        let by_tier = IndexModel::builder().keys(doc! {"n": 1, "_id": 1}).build();
        mongo.client().database("shop").collection::<Document>("orders").create_index(by_tier).await.unwrap();
        let triggers = Triggers::start(&mongo).await.expect("the shelves");
        let ledger = Ledger::default();
        JUDGED.iter().for_each(|route| ledger.open(route));
        ledger.watch(&hook);
        let (streams, bulk) = tokio::join!(Streams::start(&ledger), Bulk::start());
        let spawn = |service: Opgate| {
            service
                .env("MONGO_URI", mongo.uri())
                .env("WEBHOOK_URL", &hook.url())
                .env("BULK_URL", &bulk.hook.url())
                .env("TRIGGERS_URL", &triggers.hook.url())
                .env("PICKY_URL", &bad.hook.url())
                .env("SEARCH_URL", search.url())
                .env("KAFKA", streams.kafka.brokers())
                .env("EVENTS_NATS", &streams.nats.url())
                .spawn()
        };
        let stages = match one_process {
            true => Vec::from([(); 2].map(|()| spawn(Opgate::new(&config::revision(0)).nats(&nats)))),
            false => STAGES.repeat(2).into_iter().map(|stage| spawn(Opgate::stage(stage, &nats))).collect(),
        };
        let control = spawn(Opgate::control(&config::revision(0), &nats));
        control.ready().await;
        Self {
            ledger,
            bulk,
            bad,
            triggers,
            control,
            stages,
            one_process,
            hook,
            search,
            streams,
            nats,
            mongo,
            revision: Cell::new(0),
            reindex: RefCell::default(),
        }
    }

    pub fn shop(&self) -> Database {
        self.mongo.client().database("shop")
    }

    pub fn picky(&self) -> Database {
        self.mongo.client().database(PICKY)
    }

    /// The replica that owns this stage's part of one of the routes.
    pub async fn owner(&self, stage: &str) -> &Opgate {
        let route = match stage {
            "publisher-stats" => "counts",
            "publisher-stream" => [KAFKA, NATS][self.revision.get() as usize % 2],
            "publisher-mongo" => TOTAL,
            "publisher-elastic" => JOINED,
            _ => JUDGED[0],
        };
        eventually(&format!("an owner among the replicas of {stage}"), async || {
            let status = self.command(&["status", "--json"], &[0, 1]).await.json();
            let route = status["routes"].as_array()?.iter().find(|found| found["name"] == route)?;
            let source = status["sources"].as_array()?.iter().find(|source| source["name"] == route["source"])?;
            let activity = match stage {
                "tailer" | "router" => &source[stage],
                "processor" => &route["steps"],
                _ => &route["sinks"][0]["publisher"],
            };
            // An owner is named `host-pid-random`.
            let pid: u32 = activity["owner"].as_str()?.rsplit('-').nth(1)?.parse().ok()?;
            self.stages.iter().find(|replica| replica.id() == pid)
        })
        .await
    }

    /// Repeats a command, as an operator would during an outage, until it exits with one of these and an answer.
    pub async fn command(&self, arguments: &[&str], codes: &[i32]) -> Output {
        let mut said = String::new();
        eventually(&format!("`opgate {}`", arguments.join(" ")), async || {
            let output = self.control.cli(arguments).await;
            if codes.contains(&output.code) && (output.code == 0 || !output.stdout.is_empty()) {
                return Some(output);
            }
            if output.stderr != said {
                eprintln!("{:>25}{} is tried again: {:.300}", "", arguments[0], output.stderr.trim());
                said = output.stderr;
            }
            tokio::time::sleep(std::time::Duration::from_millis(500)).await;
            None
        })
        .await
    }

    pub fn print_recent_logs(&self) {
        for service in &self.stages {
            let logs = service.logs();
            let lines: Vec<_> = logs.lines().collect();
            eprintln!("--- the service at {}", service.address());
            lines[lines.len().saturating_sub(60)..].iter().for_each(|line| eprintln!("{line:.400}"));
        }
    }

    pub fn assert_all_running(&self) {
        for service in self.stages.iter().chain([&self.control]) {
            assert_eq!(service.status(), None, "the service at {} ended by itself", service.address());
        }
    }

    /// Once the writer has finished and the webhooks have settled.
    pub async fn audit(&self) -> Result<()> {
        self.bulk.audit(&self.control.url("")).await;
        self.finish_reindex().await;
        for index in [MIRROR, JOINED] {
            self.ledger.mirrored(&self.search, index).await;
        }
        self.joins_refreshed().await;
        self.ledger.counted(&self.control.url(""), "none", Some("counts")).await;
        self.ledger.summed(&self.control.url(""), "none", "sums").await;
        let counters = self.mongo.client().database(TOTAL).collection::<Document>(TOTAL);
        let total = async || {
            let counters: Vec<_> = counters.find(doc! {}).await.ok()?.try_collect().await.ok()?;
            counters.iter().map(|counter| u64::try_from(counter.get_i32("n").ok()?).ok()).sum()
        };
        eventually_eq("the total of `$inc`", Some(self.ledger.written()), total).await;
        for route in [MIRROR, JOINED] {
            let verified = self.control.cli(&["verify", route]).await;
            ensure!(verified.code == 0, "`opgate verify {route}` failed:\n{}{}", verified.stdout, verified.stderr);
        }
        let mut dead = self.command(&["dead-letters", "list", "--json"], &[0]).await.json_lines();
        dead.retain(|letter| letter["route"] != PICKY);
        ensure!(dead.is_empty(), "a fault made dead letters:\n{:.2000}", Value::from(dead).to_string());
        self.assert_all_running();
        Ok(())
    }
}
