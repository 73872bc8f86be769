//! `opgate verify`.

use opgate_proto::v1::{Drift, VerifyReport, VerifyRequest};

use super::progress::follow;
use crate::operate::{
    client::{ClientFlags, refused},
    table::{plain, table},
};

/// True if no differences remain.
pub async fn run(request: VerifyRequest, client: &ClientFlags) -> anyhow::Result<bool> {
    let replies = client.connect().await?.verify(request.clone()).await.map_err(refused)?.into_inner();
    let result = follow(replies, "run it again", |reply| {
        (if reply.confirming { "checking the repair" } else { "verifying" }, reply.progress.as_ref())
    });
    let result = result.await?;
    client.print(&result, &result.reports.iter().map(|report| describe(&request, report)).collect::<String>())?;
    Ok(result.reports.iter().all(|report| report.remaining == 0))
}

fn describe(VerifyRequest { route, repair }: &VerifyRequest, report: &VerifyReport) -> String {
    let VerifyReport { sink, checked, missing, stale, extra, failed, remaining, .. } = report;
    let found = missing + stale + extra + failed;
    let mut lines = Vec::new();
    if found > 0 {
        let rows = report.drift.iter().cloned().map(|Drift { kind, index, id, routing }| [kind, index, id, routing]);
        lines.push(table(["DRIFT", "INDEX", "ID", "ROUTING"], rows.collect()).trim_end().to_owned());
    }
    lines
        .extend((found > report.drift.len() as u64).then(|| format!("and {} more", found - report.drift.len() as u64)));
    let counts = match found {
        0 => "no drift".to_owned(),
        _ if *failed > 0 => format!("{missing} missing, {stale} stale, {extra} extra, {failed} failed"),
        _ => format!("{missing} missing, {stale} stale, {extra} extra"),
    };
    let outcome = match (repair, found, remaining) {
        (false, ..) | (true, 0, 0) => String::new(),
        (true, _, 0) => "; all repaired".to_owned(),
        (true, ..) => format!("; {remaining} still differ after the repair, see `opgate dead-letters list`"),
    };
    lines.push(format!("{route}/{sink}: {checked} documents checked; {counts}{outcome}"));
    lines.extend(report.notes.iter().map(|note| format!("note: {}", plain(note))));
    lines.join("\n") + "\n"
}
