//! Indexes converge through random writes, edits of the config, crashes and rollovers, beside a second writer.

use bson::{Document, doc};
use fastrand::Rng;
use futures::TryStreamExt;
use opgate_tests::{Opgate, eventually_eq};
use serde_json::{Value, json};

use super::{
    Shop, apply,
    churn::{Churn, first_seed},
    dead_letters,
    held::cluster_time,
    sorted,
};

const INDEXES: [&str; 3] = ["plain", "mixed", "rolled"];

/// What the edits change.
#[derive(Debug, Default)]
struct Settings {
    /// The query is `{listed: true}` or, with this, `{n: {$lt: 700}}`.
    by_number: bool,
    has_typo: bool,
    id_prefix: u8,
    is_routed: bool,
    /// The source's `pipeline` leaves out a few documents.
    has_pipeline: bool,
}

impl Settings {
    fn config(&self, shop: &Shop) -> String {
        let query = match (self.has_typo, self.by_number) {
            (true, _) => "{lsited: true}",
            (false, true) => "{n: {$lt: 700}}",
            (false, false) => "{listed: true}",
        };
        let id = format!("id: '{}-{{key._id}}'", self.id_prefix);
        let routing = if self.is_routed { "routing: '{document.shelf}'" } else { "" };
        let sinks = [
            format!("index: DB.plain, create: {{settings: {{number_of_shards: 2}}}}, {id}, {routing}"),
            // Only records can tell the sink's copies from those of a writer whose versions are cluster times.
            format!("index: DB.mixed, deletes: stateful, {id}"),
            format!("index: DB.rolled, {id}"),
        ];
        let sinks =
            INDEXES.iter().zip(sinks).map(|(name, it)| format!("{{name: {name}, elastic: {{url: URL, {it}}}}}"));
        let sinks = sinks.collect::<Vec<_>>().join(", ");
        let source = if self.has_pipeline { "pipeline: {read: [{$match: {fixed: {$ne: 1}}}]}" } else { "" };
        shop.config(
            source,
            &[&format!(
                "{{name: r, backfill: true, match: {{namespace: DB.items, query: {query}}}, sinks: [{sinks}]}}"
            )],
        )
    }

    async fn copies(&self, shop: &Shop) -> Vec<(String, Value)> {
        let mut filter = if self.by_number {
            doc! {"n": {"$lt": 700}}
        } else {
            doc! {"listed": true}
        };
        if self.has_pipeline {
            filter.insert("fixed", doc! {"$ne": 1});
        }
        let found: Vec<Document> = shop.collection("items").find(filter).await.unwrap().try_collect().await.unwrap();
        found
            .into_iter()
            .map(|mut it| (format!("{}-{}", self.id_prefix, it.remove("_id").unwrap()), json!(it)))
            .collect()
    }
}

#[tokio::test]
async fn indexes_converge_with_the_first_seed() {
    play(first_seed()).await;
}

#[tokio::test]
async fn indexes_converge_with_the_second_seed() {
    play(first_seed() + 1).await;
}

#[tokio::test]
async fn indexes_converge_with_the_third_seed() {
    play(first_seed() + 2).await;
}

async fn play(seed: u64) {
    let (shop, mut random, mut settings) = (Shop::new().await, Rng::with_seed(seed), Settings::default());
    let churn = Churn::seeded(&shop, 100, seed).await;
    // Beyond the ids that are written to, since a `read` pipeline does not apply to changes.
    shop.insert("items", (200..210).map(|id| doc! {"_id": id, "n": 1, "listed": true, "shelf": "s1", "fixed": id % 2}))
        .await;
    shop.request("PUT", "DB.rolled-000001", json!({"aliases": {"DB.rolled": {"is_write_index": true}}})).await;
    let mut theirs = Vec::new();
    let mut write_beside = async || {
        let id = format!("theirs-{}", theirs.len());
        let path = format!("DB.mixed/_doc/{id}?version_type=external&version={}", cluster_time(1));
        shop.request("PUT", &path, json!({})).await;
        theirs.push((id, json!({})));
    };
    write_beside().await;
    let opgate = Opgate::run(&settings.config(&shop)).await;

    let mut actions = ["query", "typo", "id", "routing", "pipeline", "rollover", "rollover", "crash"];
    random.shuffle(&mut actions);
    let operator = async {
        for action in actions {
            match action {
                "query" => settings.by_number = true,
                "typo" => apply(&opgate, &Settings { has_typo: true, ..settings }.config(&shop)).await,
                "id" => settings.id_prefix += 1,
                "routing" => settings.is_routed = true,
                "pipeline" => settings.has_pipeline = true,
                "rollover" => drop(shop.request("POST", "DB.rolled/_rollover", Value::Null).await),
                _ => opgate.restart().await,
            }
            write_beside().await;
            if !matches!(action, "rollover" | "crash") {
                apply(&opgate, &settings.config(&shop)).await;
            }
        }
    };
    churn.during(operator).await;

    for index in INDEXES {
        let beside = if index == "mixed" { &theirs[..] } else { &[] };
        let expected = sorted(settings.copies(&shop).await.into_iter().chain(beside.iter().cloned()));
        let difference = async || {
            let copies = shop.copies(index).await;
            let mut pairs = (0..copies.len().max(expected.len())).map(|at| (copies.get(at), expected.get(at)));
            pairs.find(|(copy, document)| copy != document).map(|pair| format!("(indexed, expected) = {pair:?}"))
        };
        eventually_eq(&format!("`{index}` with seed {seed}, after {actions:?}"), None, difference).await;
    }
    assert!(dead_letters(&opgate).await.is_empty());
}
