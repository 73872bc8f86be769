//! Compares the index with a scan of the source, while writes go on.
//!
//! A scan can read a state that the index has not been sent yet, so a difference is only a suspicion. The tailer sends
//! every change that the scan could have seen before it sends `scan_finished`. A suspect that no write has reached by
//! then has really drifted, and one that a write has reached was replaced whole.
//!
//! A verify never holds up the sink: whatever goes wrong ends the verify.

use std::{
    io,
    sync::{Mutex, MutexGuard, PoisonError},
};

use bson::RawDocument;
use opgate_bus::{Fault, Outcome};
use opgate_event::Event;
use opgate_mongo::state::Key;
use opgate_proto::{
    bus::{IndexJobs, verification::Result as Ending},
    v1::{Drift, VerifyReport},
};
use prost::Message;
use serde::{Deserialize, Serialize};

use super::{
    extras::Extras,
    sieve::{Mark, Sieve},
};
use crate::{
    cluster::Hit,
    failure::Failure,
    layout::{Intent, Place, Put},
    sink::{Sink, job_of},
    tree::Tree,
    write::{rewrite, stored_places},
};

/// How many differences a report lists. It counts them all.
const LISTED: usize = 200;

#[derive(Default)]
pub struct Verifier(Mutex<Option<Session>>);

struct Session {
    job: String,
    checked: u64,
    unchecked: u64,
    /// Some copies could be checked only for being there.
    shallow: bool,
    suspects: Sieve<Suspect>,
    extras: Extras,
    /// A write could not be noted, so the result would be wrong.
    broken: Option<io::Error>,
}

#[derive(Serialize, Deserialize)]
struct Suspect {
    /// The version of its copy. None if it is missing.
    found: Option<u64>,
    place: Place,
    db: String,
    collection: String,
    id: Vec<u8>,
}

impl Verifier {
    fn session(&self) -> MutexGuard<'_, Option<Session>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn is_running(&self) -> bool {
        self.session().is_some()
    }

    /// Lets go of a verify that was cancelled or replaced.
    pub fn follow(&self, jobs: &IndexJobs) {
        self.session().take_if(|session| !is_wanted(jobs, &session.job));
    }

    pub async fn start(&self, sink: &Sink, marker: &Event) -> Result<(), Failure> {
        let job = job_of(marker);
        if is_wanted(&sink.jobs().await?, job) {
            match Session::new(job) {
                Ok(session) => *self.session() = Some(session),
                Err(error) => end(sink, job, Err(error.into())).await?,
            }
        }
        Ok(())
    }

    pub fn saw_writes(&self, sink: &Sink, events: &[Event], outcomes: &[Outcome]) {
        let Some(session) = &mut *self.session() else { return };
        for (event, _) in events.iter().zip(outcomes).filter(|(_, outcome)| matches!(outcome, Outcome::Done)) {
            let place = sink.layout.place(event).ok().filter(|_| !event.excluded);
            let noted = (session.suspects.clear(Mark(event.document_hash(), 0)))
                .and_then(|()| place.map_or(Ok(()), |place| session.extras.expect(&place)));
            session.broken = session.broken.take().or(noted.err());
        }
    }

    pub async fn compare(&self, sink: &Sink, jobs: &IndexJobs, events: &[Event]) -> Result<(), Failure> {
        let Some(job) = events.iter().map(job_of).find(|job| is_wanted(jobs, job)) else { return Ok(()) };
        let events: Vec<_> = events.iter().filter(|event| job_of(event) == job).collect();
        match self.compare_all(sink, job, &events).await {
            Ok(true) => Ok(()),
            Ok(false) => end(sink, job, Ok(Ending::Interrupted(true))).await,
            Err(failure) => end(sink, job, Err(failure)).await,
        }
    }

    /// False if this replica did not see the verify start.
    async fn compare_all(&self, sink: &Sink, job: &str, events: &[&Event]) -> Result<bool, Failure> {
        let (mut puts, mut unchecked) = (Vec::new(), Vec::new());
        for &event in events {
            match sink.layout.intent(event) {
                Ok(Intent::Put(put)) => puts.push((event, put)),
                Ok(Intent::Remove) => {}
                Ok(Intent::Keep) if event.excluded => {}
                Ok(Intent::Keep | Intent::Unknown) | Err(_) => unchecked.push(event),
            }
        }
        let hits = sink.cluster.get(&puts.iter().map(|(_, put)| &put.place).collect::<Vec<_>>(), "", true).await?;
        let agreements: Vec<_> =
            puts.iter().zip(&hits).map(|((_, put), hit)| agrees(sink, put, hit.as_ref())).collect();
        let recorded = stored_places(sink, &unchecked).await?;

        let mut session = self.session();
        let Some(session) = session.as_mut().filter(|session| session.job == job) else { return Ok(false) };
        session.checked += puts.len() as u64;
        session.unchecked += unchecked.len() as u64;
        for (((event, put), hit), agreement) in puts.into_iter().zip(hits).zip(agreements) {
            session.extras.expect(&put.place)?;
            session.shallow |= agreement.is_none();
            if let (Some(false), Some(id)) = (agreement, event.id_key()) {
                let (db, collection) = (event.namespace.db.clone(), event.namespace.collection.clone());
                let suspect = Suspect {
                    found: hit.map(|hit| hit.version),
                    place: put.place,
                    db,
                    collection,
                    id: id.as_bytes().into(),
                };
                session.suspects.add(Mark(event.document_hash(), 0), &suspect)?;
            }
        }
        for event in unchecked {
            let places = Key::of(event).and_then(|key| recorded.get(&key)).into_iter().flatten();
            let ids: Vec<_> = places.map(|place| place.id.clone()).chain(sink.layout.id(event).ok()).collect();
            session.extras.spare(&ids)?;
        }
        Ok(true)
    }

    pub async fn finish(&self, sink: &Sink, marker: &Event) -> Result<(), Failure> {
        let (job, jobs) = (job_of(marker), sink.jobs().await?);
        let session = self.session().take_if(|session| session.job == job);
        let Some(verification) = jobs.verification.as_ref().filter(|_| is_wanted(&jobs, job)) else { return Ok(()) };
        let ending = match session {
            Some(session) => session.report(sink, marker, verification.repair).await,
            None => Ok(Ending::Interrupted(true)),
        };
        end(sink, job, ending).await
    }
}

impl Session {
    fn new(job: &str) -> io::Result<Self> {
        let (suspects, extras) = (Sieve::new()?, Extras::new()?);
        Ok(Self { job: job.to_owned(), checked: 0, unchecked: 0, shallow: false, suspects, extras, broken: None })
    }

    async fn report(self, sink: &Sink, marker: &Event, repair: bool) -> Result<Ending, Failure> {
        self.broken.map_or(Ok(()), Err)?;
        let mut report = VerifyReport { sink: sink.name.clone(), checked: self.checked, ..VerifyReport::default() };
        let suspects = tokio::task::spawn_blocking(|| self.suspects.remaining()).await.map_err(io::Error::other)??;
        // A delete by hand leaves a tombstone one above the version that it removed.
        let (mut keys, mut ceiling) = (Vec::new(), marker.version + 1);
        for suspect in suspects {
            let Suspect { found, place, db, collection, id } = suspect?;
            let (kind, count) =
                if found.is_none() { ("missing", &mut report.missing) } else { ("stale", &mut report.stale) };
            *count += 1;
            list(&mut report, kind, place);
            ceiling = ceiling.max(found.unwrap_or(0));
            keys.extend(RawDocument::from_bytes(&id).ok().filter(|_| repair).map(|id| Key::new(&db, &collection, id)));
            if keys.len() == 5000 {
                rewrite(sink, &std::mem::take(&mut keys), ceiling).await?;
            }
        }
        rewrite(sink, &keys, ceiling).await?;
        self.extras.report(sink, marker, repair, &mut report).await?;
        if self.unchecked > 0 {
            let count = self.unchecked;
            report
                .notes
                .push(format!("{count} documents were not compared: a step or a template skips them or fails on them"));
        }
        if self.shallow {
            report.notes.push(
                "an ingest pipeline or a disabled `_source` hides what was sent, so only presence was checked".into(),
            );
        }
        report.remaining = report.missing + report.stale + report.extra;
        Ok(Ending::Report(report.encode_to_vec().into()))
    }
}

pub(super) fn list(report: &mut VerifyReport, kind: &str, Place { index, id, routing }: Place) {
    // Each kind gets its share, so that many of one do not hide the others.
    if report.drift.len() < 3 * LISTED && report.drift.iter().filter(|drift| drift.kind == kind).count() < LISTED {
        report.drift.push(Drift { kind: kind.to_owned(), index, id, routing: routing.unwrap_or_default() });
    }
}

/// None if the copy is there, but its content says nothing about what was sent.
fn agrees(sink: &Sink, put: &Put, hit: Option<&Hit>) -> Option<bool> {
    let Some(hit) = hit else { return Some(false) };
    let source = hit.source.as_ref().filter(|_| put.pipeline.is_none())?.get().as_bytes();
    let same_content = source == put.body || {
        let mut stored = Tree::parse(source)?;
        sink.options().patches.iter().for_each(|patches| _ = stored.remove(&patches.attribute));
        Some(stored) == Tree::parse(&put.body)
    };
    Some(same_content && (put.place.routing.is_none() || hit.routing == put.place.routing))
}

fn is_wanted(jobs: &IndexJobs, job: &str) -> bool {
    jobs.verification.as_ref().is_some_and(|verification| verification.job == job && verification.result.is_none())
}

async fn end(sink: &Sink, job: &str, ending: Result<Ending, Failure>) -> Result<(), Failure> {
    let ending = ending.unwrap_or_else(|failure| Ending::Failure(failure.explain()));
    sink.update_jobs(|jobs| {
        if let Some(verification) = jobs.verification.as_mut().filter(|verification| verification.job == job) {
            verification.result.get_or_insert_with(|| ending.clone());
        }
    })
    .await
}

impl From<io::Error> for Failure {
    fn from(error: io::Error) -> Self {
        let fault = Fault::new(format!("cannot use a temporary file: {error}"));
        Self::Denied(fault.fix("point the publisher's TMPDIR at a writable folder with room"))
    }
}
