//! The sinks that are judged by their end state: an index, and a count.

use std::collections::BTreeMap;
use std::time::Instant;

use super::Ledger;
use crate::Search;
use crate::wait::{patience, poll};

impl Ledger {
    /// Once the writer has finished: waits until the index holds exactly the documents that should exist.
    pub async fn mirrored(&self, search: &Search, index: &str) {
        let expected = self.documents();
        let differences = async || {
            let documents = search.documents(index).await.into_iter();
            let held: BTreeMap<_, _> = documents.map(|(id, source)| (id, source["n"].as_u64())).collect();
            let wrong = expected.iter().filter(|(id, n)| held.get(*id) != Some(&Some(**n)));
            let wrong = wrong.map(|(id, n)| format!("{id} should be at change {n}, not {:?}", held.get(id)));
            let extra = held.keys().filter(|id| !expected.contains_key(*id)).map(|id| format!("{id} should be gone"));
            wrong.chain(extra).collect::<Vec<_>>()
        };
        let (mut fewest, mut improved) = (usize::MAX, Instant::now());
        while poll(patience() / 20, async || differences().await.is_empty().then_some(())).await.is_none() {
            let left = differences().await;
            if left.len() < fewest {
                (fewest, improved) = (left.len(), Instant::now());
            }
            let some = &left[..left.len().min(5)];
            assert!(improved.elapsed() < patience(), "{} documents differ in `{index}`: {some:?}", left.len());
        }
    }

    /// Once the writer has finished: waits until a `stats` sink has counted each change but the deletes exactly once.
    /// `route` may be left out if there is only one such sink.
    pub async fn counted(&self, control: &str, token: &str, route: Option<&str>) {
        let total = async || total(control, token, route, "/count").await;
        crate::eventually_eq("the statistics", Some(self.written() - self.deletes()), total).await;
    }

    /// The same for a sink that gets only inserts, and has `sum: {ids: _id}`.
    pub async fn summed(&self, control: &str, token: &str, route: &str) {
        let expected: u64 = (0..self.books().written.len() as u64).sum();
        let total = async || total(control, token, Some(route), "/sums/ids").await;
        crate::eventually_eq("the sum of the ids", Some(expected), total).await;
    }
}

/// One field of a sink's rows, added up over the last days.
async fn total(control: &str, token: &str, route: Option<&str>, field: &str) -> Option<u64> {
    let (now, day) = (bson::DateTime::now().timestamp_millis(), 86_400_000);
    let query = serde_json::json!({"lowerTime": now - 2 * day, "upperTime": now + day, "size": "1d"});
    let url = format!("{control}/statistics{}", route.map(|route| format!("?route={route}")).unwrap_or_default());
    let reply = crate::http().post(url).bearer_auth(token).json(&query).send();
    let rows: Vec<serde_json::Value> = reply.await.ok()?.json().await.ok()?;
    rows.iter().map(|row| row.pointer(field)?.as_u64()).sum()
}
