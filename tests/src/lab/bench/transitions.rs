//! A route with `when` beside a plain one: its rate when every event enters, and its memory with many members.

use anyhow::Result;

use super::backlog::Backlog;
use super::contender::{Contender, Reader, Work};
use super::report::Bound::{AtLeast, AtMost};
use super::report::Report;
use super::standings::Standings;
use super::{Rig, Scenario};

pub async fn run(rig: &Rig, report: &mut Report) -> Result<()> {
    if !rig.wants(Scenario::Transitions) {
        return Ok(());
    }
    let [stream, oplog] = [Reader::Stream, Reader::Oplog]
        .map(|reader| [Work::Transitions, Work::Batched].map(|work| Contender::Opgate(reader, work)));
    let mut backlog = Backlog::empty(&rig.mongo).await?;
    backlog.insert(rig.options.documents).await?;
    let runs = Standings::race(rig, report, &backlog, &[stream, oplog].concat(), rig.options.rounds).await;
    runs.tabulate(report, &format!("{} inserts that each enter, medians of {}", backlog.count, rig.options.rounds));
    for (reader, [with, without]) in [("Change stream", stream), ("Oplog", oplog)] {
        report.target(&format!("{reader} with `when`, times without"), runs.ratio(with, without), AtLeast(0.5));
    }

    backlog.insert(rig.options.documents * 4).await?;
    let runs = Standings::race(rig, report, &backlog, &stream, rig.options.large_rounds).await;
    runs.tabulate(report, &format!("{} members, medians of {}", backlog.count, rig.options.large_rounds));
    let [with, without] = stream.map(|contender| runs.median(contender, |run| run.memory));
    report.target(&format!("Peak MB that {} members add", backlog.count), with - without, AtMost(30.0));
    Ok(backlog.database.drop().await?)
}
