//! The operator test: seeded renames, edits, pauses, seeks, replays, rollbacks and restarts under writes, on a
//! replica set and on two shards. Each change must arrive, in order, or lie in a gap that status shows.

mod actions;
mod config;
mod gaps;
mod replays;

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use bson::doc;
use fastrand::Rng;
use mongodb::Database;
use opgate_tests::ledger::{Ledger, Writer};
use opgate_tests::{Mongo, Nats, Opgate, Output, Reply, Search, Webhook, eventually_eq};
use serde_json::Value;

use actions::Action;
use config::{Config, INDEX, URI_VARIABLES, WEBHOOKS};
use gaps::Gaps;
use replays::Replays;

const CHANGES_A_SECOND: u32 = 100;
/// With this the webhooks take about half of what is written.
const SLOW_REPLY: Duration = Duration::from_millis(200);

/// Two replicas of `opgate run` on one NATS, and what they connect to.
struct Site {
    replicas: [Opgate; 2],
    ledger: Ledger,
    /// What is in force.
    config: Config,
    /// The files that the replicas were started with, ending with the one that they have.
    files: Vec<Config>,
    is_slow: Arc<AtomicBool>,
    gaps: Gaps,
    replays: Arc<Mutex<Replays>>,
    mongo: Mongo,
    _servers: (Nats, Webhook),
}

/// Plays every action `decks` times on each kind of deployment. With 0, each deployment gets half of them.
pub async fn run(seed: u64, decks: usize, search: &Search) -> Result<()> {
    let mut random = Rng::with_seed(seed);
    let mut shared = Action::lossless();
    random.shuffle(&mut shared);
    for (is_sharded, half) in [false, true].into_iter().zip(shared.chunks(shared.len().div_ceil(2))) {
        let mut actions = if decks == 0 { half.to_vec() } else { Action::lossless().repeat(decks) };
        random.shuffle(&mut actions);
        let mut lossy = Action::LOSSY.repeat(decks.max(1));
        lossy.extend(actions.iter().take(decks * 4));
        random.shuffle(&mut lossy);
        play(is_sharded, &actions, &lossy, search, &mut random).await?;
    }
    Ok(())
}

async fn play(
    is_sharded: bool,
    lossless: &[Action],
    lossy: &[Action],
    search: &Search,
    random: &mut Rng,
) -> Result<()> {
    let (kind, round) = if is_sharded { ("two shards", "shards") } else { ("a replica set", "set") };
    eprintln!("The operator test, on {kind}");
    let (mut site, index) = (Site::start(is_sharded, search, round).await, format!("{INDEX}-{round}"));
    let since = site.mongo.admin(doc! {"ping": 1}).await.get_timestamp("operationTime")?;
    let ledger = site.ledger.clone();

    site.work_through(lossless, random).await;
    for webhook in WEBHOOKS {
        Gaps::default().cover(&ledger, webhook, &site.shop(), since).await?;
    }
    ensure!(site.gaps.0.is_empty(), "nothing was skipped, yet status shows {:#?}", site.gaps.0);
    ledger.mirrored(search, &index).await;
    ledger.counted(&site.replicas[0].url(""), "none", None).await;

    site.work_through(lossy, random).await;
    let mut missed = 0;
    for webhook in WEBHOOKS {
        missed += site.gaps.cover(&ledger, webhook, &site.shop(), since).await?;
    }
    site.command(&["backfill", &site.config.route_name(2)]).await;
    ledger.mirrored(search, &index).await;
    eventually_eq("no warnings", "[]".to_owned(), async || site.status().await["warnings"].to_string()).await;
    let dead = site.command(&["dead-letters", "list", "--json"]).await;
    ensure!(dead.stdout.is_empty(), "there are dead letters:\n{:.2000}", dead.stdout);
    let (actions, written, gaps) = (lossless.len() + lossy.len(), ledger.written(), site.gaps.0.len());
    println!(
        "On {kind}: {actions} operator actions under {written} changes. The webhooks missed {missed}, all in {gaps} gaps"
    );
    Ok(())
}

impl Site {
    async fn start(is_sharded: bool, search: &Search, round: &str) -> Self {
        let mongo = if is_sharded { Mongo::private().sharded() } else { Mongo::private() };
        let (mongo, nats, hook) = tokio::join!(mongo.start(), Nats::start(), Webhook::start());
        if is_sharded {
            mongo.admin(doc! {"shardCollection": "shop.orders", "key": {"_id": "hashed"}}).await;
        }
        let (ledger, is_slow) = (Ledger::default(), Arc::new(AtomicBool::new(false)));
        WEBHOOKS.iter().for_each(|webhook| ledger.open_with_gaps(webhook));
        let replays = Arc::<Mutex<Replays>>::default();
        let (judge, slow, receiver) = (ledger.clone(), is_slow.clone(), replays.clone());
        hook.stop_recording();
        hook.reply_with(move |request| {
            let webhook = request.path.split('/').nth(1).unwrap_or_default();
            receiver.lock().unwrap().receive(&judge, webhook, request);
            Reply::ok().after(if slow.load(Ordering::Relaxed) { SLOW_REPLY } else { Duration::ZERO })
        });
        let config = Config::new(!is_sharded);
        let replica = || {
            let run = Opgate::new(&config.text()).nats(&nats).env("ROUND", round);
            let run = URI_VARIABLES.iter().fold(run, |run, name| run.env(name, mongo.uri()));
            run.env("WEBHOOK_URL", &hook.url()).env("SEARCH_URL", search.url()).start()
        };
        let replicas = tokio::join!(replica(), replica()).into();
        let files = vec![config.clone()];
        Self { replicas, ledger, config, files, is_slow, gaps: Gaps::default(), replays, mongo, _servers: (nats, hook) }
    }

    /// Returns once the writes have ended, and all that will be delivered has been.
    async fn work_through(&mut self, actions: &[Action], random: &mut Rng) {
        let (writer, began) =
            (Writer::start(&self.ledger, self.shop(), random.u64(..), CHANGES_A_SECOND), Instant::now());
        for &action in actions {
            eprintln!("{:>4} s {:>8} changes  {action:?}", began.elapsed().as_secs(), self.ledger.written());
            self.act(action, random).await;
            self.gaps.note(&self.status().await);
        }
        writer.finish().await;
        self.ledger.write_one(&self.shop()).await;
        // An edit of the index's query rightly asks for a backfill. That is left for last, since it could hide a loss.
        let backfill = format!("run `opgate backfill {}`", self.config.route_name(2));
        let state = async || {
            let mut status = self.status().await;
            status["warnings"].as_array_mut().expect("a list").retain(|warning| warning["fix"] != backfill);
            let queued = |route: usize| &status["routes"][route]["sinks"][0]["publisher"]["queue_batches"];
            [&status["healthy"], &status["removed"], &status["warnings"], queued(0), queued(1)].map(Value::to_string)
        };
        eventually_eq("a healthy, idle status", ["true", "[]", "[]", "0", "0"].map(String::from), state).await;
        self.gaps.note(&self.status().await);
    }

    fn shop(&self) -> Database {
        self.mongo.client().database("shop")
    }

    async fn command(&self, arguments: &[&str]) -> Output {
        self.replicas[0].cli(arguments).await.success()
    }

    async fn status(&self) -> Value {
        self.command(&["status", "--json"]).await.json()
    }
}
