//! A route whose webhook refuses some documents for a while and a few for good, through all the other faults. Each of
//! its changes must arrive in order or be a dead letter. It has a database and a ledger of its own.

use std::collections::{HashMap, HashSet};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use mongodb::Database;
use opgate_tests::ledger::{Ledger, Writer};
use opgate_tests::{Reply, Webhook};

use super::config::PICKY;
use super::deployment::Deployment;

const CHANGES_A_SECOND: u32 = 50;
/// Less than the sink's `retry.for`.
const REFUSED_FOR: Duration = Duration::from_secs(2);
/// How long the last changes may go without progress.
const PATIENCE: Duration = Duration::from_secs(90);

pub struct BadDocuments {
    pub ledger: Ledger,
    pub hook: Webhook,
    /// When each change was first refused, by its document and number.
    refused: Arc<Mutex<HashMap<(usize, usize), Instant>>>,
}

/// Only early documents, so that their many slow failures end before the run does.
fn is_always_refused(document: usize) -> bool {
    document < 60 && document % 20 == 5
}

fn is_refused_at_first(document: usize, change: usize) -> bool {
    document % 20 == 3 && change.is_multiple_of(3)
}

impl BadDocuments {
    pub async fn start() -> Self {
        let bad = Self { ledger: Ledger::default(), hook: Webhook::start().await, refused: Arc::default() };
        bad.ledger.open_with_gaps(PICKY);
        let (ledger, refused) = (bad.ledger.clone(), bad.refused.clone());
        bad.hook.stop_recording();
        bad.hook.reply_with(move |request| {
            let (events, mut refused) = (request.events(), refused.lock().unwrap());
            let is_refused = |&(document, change): &(usize, usize)| {
                let mut since = || refused.entry((document, change)).or_insert_with(Instant::now).elapsed();
                is_always_refused(document) || (is_refused_at_first(document, change) && since() < REFUSED_FOR)
            };
            if events.iter().filter_map(|event| ledger.identify(event)).filter(is_refused).count() > 0 {
                return Reply::status(500);
            }
            events.iter().for_each(|event| ledger.receive(PICKY, event));
            Reply::ok()
        });
        bad
    }

    pub fn write(&self, database: Database, seed: u64) -> Writer {
        Writer::start(&self.ledger, database, seed, CHANGES_A_SECOND)
    }

    /// Once the writer has finished. Returns a line for the report.
    pub async fn audit(&self, deployment: &Deployment) -> Result<String> {
        let (mut letters, mut progress) = (HashMap::new(), (usize::MAX, Instant::now()));
        loop {
            // An event becomes a dead letter only while others are accepted.
            self.ledger.write_one(&deployment.picky()).await;
            self.read_letters(deployment, &mut letters).await?;
            let (dead, mut open) = (HashSet::<_>::from_iter(letters.values()), self.ledger.missed(PICKY));
            open.retain(|(change, _)| !dead.contains(change));
            if open.is_empty() {
                break;
            }
            if open.len() < progress.0 {
                progress = (open.len(), Instant::now());
            }
            ensure!(progress.1.elapsed() < PATIENCE, "neither delivered in order nor dead letters: {open:?}");
            tokio::time::sleep(Duration::from_millis(500)).await;
        }
        let (dead, refused) = (HashSet::<_>::from_iter(letters.into_values()), self.refused.lock().unwrap());
        let good =
            Vec::from_iter(dead.iter().filter(|change| !is_always_refused(change.0) && !refused.contains_key(change)));
        ensure!(good.is_empty(), "changes that were never refused are dead letters: {good:?}");
        let (written, late) = (self.ledger.written(), refused.keys().filter(|change| !dead.contains(change)).count());
        ensure!(late > 0 && !dead.is_empty(), "{late} changes were accepted late, and {} never", dead.len());
        Ok(format!(
            "Among bad documents: of {written} changes, {late} arrived after refusals, {} are dead letters, and all else is in order",
            dead.len()
        ))
    }

    /// Adds the change that each new dead letter holds, by the letter's id.
    async fn read_letters(&self, deployment: &Deployment, known: &mut HashMap<String, (usize, usize)>) -> Result<()> {
        for letter in deployment.command(&["dead-letters", "list", "--route", PICKY, "--json"], &[0]).await.json_lines()
        {
            let id = letter["id"].as_str().context("a dead letter without an id")?;
            if !known.contains_key(id) {
                let shown = deployment.command(&["dead-letters", "show", id, "--json"], &[0]).await.json();
                let change = self.ledger.identify(&shown["event"]);
                known.insert(
                    id.to_owned(),
                    change.with_context(|| format!("never written: {:.400}", shown.to_string()))?,
                );
            }
        }
        Ok(())
    }
}
