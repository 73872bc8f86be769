//! `opgate reindex`.

use std::collections::{BTreeMap, HashMap};

use opgate_proto::v1::{ReindexReport, ReindexRequest};

use super::progress::follow;
use crate::operate::{
    client::{ClientFlags, refused},
    table::plain,
};

/// True if every sink switched to its new index, or with `--cancel` was cancelled.
pub async fn run(request: ReindexRequest, client: &ClientFlags) -> anyhow::Result<bool> {
    let replies = client.connect().await?.reindex(request.clone()).await.map_err(refused)?.into_inner();
    let ReindexRequest { route, cancel, .. } = request;
    let (doing, wanted) = if cancel { ("cancelling", "cancelled") } else { ("reindexing", "switched") };
    let if_lost = format!("the job goes on, and `opgate reindex {route}` follows it while it does");
    let result = follow(replies, &if_lost, |reply| (doing, reply.progress.as_ref())).await?;
    client.print(&result, &result.reports.iter().map(|report| describe(&route, report)).collect::<String>())?;
    Ok(result.reports.iter().all(|report| report.result == wanted))
}

/// Follows the jobs that `apply --reindex` has started, by route. True if all switched.
pub async fn follow_all(jobs: HashMap<String, String>, client: &ClientFlags) -> anyhow::Result<bool> {
    let mut are_switched = true;
    for (route, job) in BTreeMap::from_iter(jobs).into_iter().filter(|(_, job)| !job.is_empty()) {
        are_switched &= run(ReindexRequest { route, job, ..ReindexRequest::default() }, client).await?;
    }
    Ok(are_switched)
}

fn describe(route: &str, ReindexReport { sink, result, aliases, notes }: &ReindexReport) -> String {
    let aliases = BTreeMap::from_iter(aliases).into_iter().map(|(name, index)| format!("`{name}` is now `{index}`"));
    let details: String = aliases.chain(notes.iter().cloned()).map(|line| format!("  {}\n", plain(&line))).collect();
    format!("{route}/{sink}: {result}\n{details}")
}
