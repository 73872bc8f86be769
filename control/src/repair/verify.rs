//! `opgate verify`: one pass, and after a repair a second that shows whether it worked.

use futures::stream::BoxStream;
use opgate_event::Purpose;
use opgate_proto::{
    bus::{IndexJobs, Verification, verification::Result as Ending},
    v1::{VerifyReport, VerifyRequest, VerifyResponse},
};
use prost::Message;
use tonic::Status;

use super::job::{Indexes, Replies, streamed};
use crate::{Control, request_id};

/// The verify stops if the caller disconnects.
pub(crate) async fn verify(
    control: &Control,
    request: VerifyRequest,
) -> Result<BoxStream<'static, Result<VerifyResponse, Status>>, Status> {
    let indexes = Indexes::of(control, &request.route, Purpose::Verify).await?;
    Ok(streamed(|replies| async move {
        let mut reports = pass(&indexes, &replies, request.repair, false).await?;
        let confirming = request.repair && reports.iter().any(|report| report.remaining > 0);
        if confirming {
            for (report, again) in reports.iter_mut().zip(pass(&indexes, &replies, false, true).await?) {
                report.remaining = again.remaining;
            }
        }
        Ok(VerifyResponse { progress: None, confirming, reports })
    }))
}

/// Starts over whenever a publisher has lost what it had compared, as it does in a restart.
async fn pass(
    indexes: &Indexes,
    replies: &Replies<VerifyResponse>,
    repair: bool,
    confirming: bool,
) -> Result<Vec<VerifyReport>, Status> {
    loop {
        let job = request_id("verify");
        start(indexes, &job, repair).await?;
        let reply = |progress| VerifyResponse { progress: Some(progress), confirming, reports: Vec::new() };
        let result = indexes.follow(&job, replies, reply, |records| result_of(&job, records)).await;
        if let Err(status) = clear(indexes, &job).await {
            tracing::warn!(route = indexes.route.shown, "cannot tidy up after a verify: {}", status.message());
        }
        if let Some(reports) = result?? {
            return Ok(reports);
        }
    }
}

/// Replaces any verify that is running, since its caller may be gone for good.
async fn start(indexes: &Indexes, job: &str, repair: bool) -> Result<(), Status> {
    let ours = Verification { job: job.to_owned(), repair, result: None };
    for sink in &indexes.sinks {
        if let Some(replaced) = indexes.update(sink, |jobs| jobs.verification.replace(ours.clone())).await? {
            indexes.stop_scan(&replaced.job).await?;
        }
    }
    indexes.scan(job, Purpose::Verify).await
}

async fn clear(indexes: &Indexes, job: &str) -> Result<(), Status> {
    for sink in &indexes.sinks {
        indexes.update(sink, |jobs| jobs.verification.take_if(|verification| verification.job == job)).await?;
    }
    indexes.stop_scan(job).await
}

/// None while it runs, and `Ok(None)` if it was interrupted.
fn result_of(job: &str, records: Vec<IndexJobs>) -> Option<Result<Option<Vec<VerifyReport>>, Status>> {
    let (mut reports, sinks) = (Vec::new(), records.len());
    for record in records {
        let Some(verification) = record.verification.filter(|verification| verification.job == job) else {
            return Some(Err(Status::aborted("another verify of this route has taken over")));
        };
        match verification.result {
            Some(Ending::Report(report)) => reports.push(report),
            Some(Ending::Interrupted(_)) => return Some(Ok(None)),
            Some(Ending::Failure(failure)) => return Some(Err(Status::failed_precondition(failure))),
            None => {}
        }
    }
    let decoded = || reports.iter().map(|report| VerifyReport::decode(&report[..])).collect::<Result<_, _>>();
    (reports.len() == sinks).then(|| decoded().map(Some).map_err(|error| Status::data_loss(error.to_string())))
}
