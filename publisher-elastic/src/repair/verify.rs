//! Runs the verify that the sink's record asks for, and writes its result there.
//!
//! A verify never holds up the sink: whatever goes wrong ends the verify.

use std::sync::{Mutex, MutexGuard, PoisonError};

use opgate_bus::{Failure, Outcome};
use opgate_event::Event;
use opgate_proto::{
    bus::{IndexJobs, verification::Result as Ending},
    v1::VerifyReport,
};
use prost::Message;

use super::{
    comparison::{Comparison, Sample},
    file_failure, incomplete_scan,
};
use crate::sink::{Sink, job_of};

#[derive(Default)]
pub struct Verifier(Mutex<Option<Comparison>>);

impl Verifier {
    fn session(&self) -> MutexGuard<'_, Option<Comparison>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn is_running(&self) -> bool {
        self.session().is_some()
    }

    /// Drops the state of a verify that was cancelled or replaced.
    pub fn follow(&self, jobs: &IndexJobs) {
        self.session().take_if(|session| !is_wanted(jobs, &session.job));
    }

    pub async fn start(&self, sink: &Sink, marker: &Event) -> Result<(), Failure> {
        let job = job_of(marker);
        if sink.layout.places_by_change() {
            let notes = vec!["nothing was compared: its templates use `{id}`, `{op}`, `{time}` or `{version}`".into()];
            let report = VerifyReport { sink: sink.name.clone(), notes, ..VerifyReport::default() };
            return end(sink, job, Ok(Ending::Report(report.encode_to_vec().into()))).await;
        }
        if is_wanted(&sink.jobs().await?, job) {
            match Comparison::new(job) {
                Ok(session) => *self.session() = Some(session),
                Err(error) => end(sink, job, Err(file_failure(error))).await?,
            }
        }
        Ok(())
    }

    pub fn saw_writes(&self, sink: &Sink, events: &[Event], outcomes: &[Outcome]) {
        if let Some(session) = &mut *self.session() {
            let written = events.iter().zip(outcomes).filter(|(_, outcome)| matches!(outcome, Outcome::Done));
            written.for_each(|(event, _)| session.saw_write(sink, event));
        }
    }

    pub async fn compare(&self, sink: &Sink, jobs: &IndexJobs, events: &[Event]) -> Result<(), Failure> {
        let Some(job) = events.iter().map(job_of).find(|job| is_wanted(jobs, job)) else { return Ok(()) };
        let events: Vec<_> = events.iter().filter(|event| job_of(event) == job).collect();
        // False if this replica did not see the verify start.
        let noted = Sample::take(sink, &events).await.and_then(|sample| {
            let mut session = self.session();
            let session = session.as_mut().filter(|session| session.job == job);
            Ok(session.map(|session| session.note(sample)).transpose().map_err(file_failure)?.is_some())
        });
        match noted {
            Ok(true) => Ok(()),
            Ok(false) => end(sink, job, Ok(Ending::Interrupted(true))).await,
            Err(failure) => end(sink, job, Err(failure)).await,
        }
    }

    pub async fn finish(&self, sink: &Sink, marker: &Event) -> Result<(), Failure> {
        let (job, jobs) = (job_of(marker), sink.jobs().await?);
        let session = self.session().take_if(|session| session.job == job);
        let Some(verification) = jobs.verification.as_ref().filter(|_| is_wanted(&jobs, job)) else { return Ok(()) };
        if let Some(failure) = incomplete_scan(marker) {
            return end(sink, job, Err(failure)).await;
        }
        let ending = match session {
            Some(session) => {
                let report = session.report(sink, marker, verification.repair).await;
                if report.as_ref().is_ok_and(|report| report.remaining == 0) {
                    sink.update_jobs(|jobs| jobs.scanned_key = sink.scan_key()).await?;
                }
                report.map(|report| Ending::Report(report.encode_to_vec().into()))
            }
            None => Ok(Ending::Interrupted(true)),
        };
        end(sink, job, ending).await
    }
}

fn is_wanted(jobs: &IndexJobs, job: &str) -> bool {
    jobs.verification.as_ref().is_some_and(|verification| verification.job == job && verification.result.is_none())
}

async fn end(sink: &Sink, job: &str, ending: Result<Ending, Failure>) -> Result<(), Failure> {
    let ending = ending.unwrap_or_else(|failure| Ending::Failure(failure.fault().to_string()));
    sink.update_jobs(|jobs| {
        if let Some(verification) = jobs.verification.as_mut().filter(|verification| verification.job == job) {
            verification.result.get_or_insert_with(|| ending.clone());
        }
    })
    .await
}
