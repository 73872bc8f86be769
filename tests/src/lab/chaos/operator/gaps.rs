//! Whether the gaps that status showed cover the changes that a webhook missed.

use std::collections::{BTreeSet, HashMap};

use anyhow::{Context, Result};
use bson::{Document, Timestamp};
use futures::TryStreamExt;
use jiff::Timestamp as Time;
use mongodb::Database;
use opgate_tests::ledger::Ledger;
use serde_json::{Value, json};

/// The cause of each gap. Status keeps only the latest, so they are noted after each action.
#[derive(Default)]
pub struct Gaps(pub BTreeSet<String>);

impl Gaps {
    pub fn note(&mut self, status: &Value) {
        let sources = status["sources"].as_array().into_iter().flatten();
        let gaps = sources.flat_map(|source| source["tailer"]["gaps"].as_array().into_iter().flatten());
        self.0.extend(gaps.filter_map(|gap| Some(gap["cause"].as_str()?.to_owned())));
    }

    /// Gives how many changes the webhook missed. Their times are MongoDB's own, read from `since` on.
    pub async fn cover(&self, ledger: &Ledger, webhook: &str, shop: &Database, since: Timestamp) -> Result<usize> {
        let mut missed: HashMap<_, _> = ledger.missed(webhook).into_iter().collect();
        let (count, spans) = (missed.len(), self.spans(webhook));
        let orders = shop.collection::<Document>("orders");
        let mut changes = orders.watch().start_at_operation_time(since).await?.with_type::<Document>();
        while !missed.is_empty() {
            let change = changes.try_next().await?.context("the change stream ended")?;
            let time = change.get_datetime("wallTime")?.timestamp_millis();
            let change = bson::Bson::from(change).into_relaxed_extjson();
            let event = json!({
                "op": change["operationType"],
                "key": change["documentKey"],
                "document": change["fullDocument"],
                "changes": {"updated": change["updateDescription"]["updatedFields"]},
            });
            let Some(how) = ledger.identify(&event).and_then(|change| missed.remove(&change)) else { continue };
            assert!(
                spans.iter().any(|(from, to)| (from..=to).contains(&&time)),
                "`{webhook}` missed {event} of {} ({how}), and no gap covers that: {:#?}",
                Time::from_millisecond(time)?,
                self.0
            );
        }
        Ok(count)
    }

    /// Each cause reads `changes from TIME to TIME may be missing for ROUTES: …`.
    fn spans(&self, webhook: &str) -> Vec<(i64, i64)> {
        let span = |cause: &String| {
            let (times, rest) = cause.strip_prefix("changes from ")?.split_once(" may be missing for ")?;
            let (from, to) = times
                .split_once(" to ")
                .filter(|_| rest.split(": ").next().is_some_and(|routes| routes.contains(webhook)))?;
            Some((from.parse::<Time>().ok()?.as_millisecond(), to.parse::<Time>().ok()?.as_millisecond()))
        };
        self.0.iter().filter_map(span).collect()
    }
}
