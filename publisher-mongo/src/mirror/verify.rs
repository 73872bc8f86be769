//! Compares the mirror with a scan of the source, byte for byte, while writes go on.
//!
//! The tailer sends every change that the scan could have seen before it sends `scan_finished`. So a copy that differed
//! and has not been written by then has really drifted. Whatever goes wrong ends the verify, and not the sink.

use std::{io, sync::Arc};

use opgate_bus::{
    Fault,
    set_diff::{DiskSetDiff, Fingerprint},
};
use opgate_event::{Doc, Event, Namespace, Value, id_text};
use opgate_proto::{
    bus::{IndexJobs, Verification, verification::Result as Ending},
    v1::{Drift, VerifyReport},
};
use prost::Message;

use super::{
    Mirror,
    extras::{Address, Documents, Found, blocking, file_fault},
    is_skipped, job_of, journal, source_key,
};
use crate::{planner::copy_of, refusal::outage, target::Target};

/// How many differences of each kind a report lists. It counts them all.
const LISTED: usize = 200;
const REREAD_AT_ONCE: usize = 5000;

/// Whether the copy is missing, its address, and the source document's.
type Suspect = (bool, Vec<u8>, Vec<u8>);

pub struct Comparison {
    job: String,
    report: VerifyReport,
    skipped: u64,
    suspects: DiskSetDiff<Suspect>,
    expected: Documents,
    /// A write could not be recorded, so the result would be wrong.
    broken: Option<io::Error>,
}

impl Mirror {
    pub(super) async fn start_verify(&self, marker: &Event) -> Result<(), Fault> {
        let job = job_of(marker).to_owned();
        let new = |job| -> io::Result<_> {
            let (report, suspects) = (VerifyReport::default(), DiskSetDiff::new()?);
            Ok(Comparison { job, report, skipped: 0, suspects, expected: Documents::new()?, broken: None })
        };
        match new(job.clone()) {
            Ok(comparison) => *self.comparison.lock().await = Some(comparison),
            Err(error) => self.end_verify(&job, Err(file_fault(error))).await?,
        }
        Ok(())
    }

    pub(super) async fn note_writes(&self, events: &[Event]) {
        let mut running = self.comparison.lock().await;
        let Some(comparison) = &mut *running else { return };
        // A verify that was cancelled never finishes.
        if self.wanted().await.is_ok_and(|wanted| wanted.is_none_or(|wanted| wanted.job != comparison.job)) {
            *running = None;
            return;
        }
        for event in events {
            let Some((id, target)) = event.document_id().zip(self.planner.template.render(event).ok()) else {
                continue;
            };
            let mark = Fingerprint(journal::hash(&target, id), 0);
            let noted = comparison.suspects.clear(mark).and_then(|()| comparison.expected.clear(mark));
            comparison.broken = comparison.broken.take().or(noted.err());
        }
    }

    pub(super) async fn compare(&self, events: &[Event]) -> Result<(), Fault> {
        let Some(Verification { job, .. }) = self.wanted().await? else { return Ok(()) };
        let events: Vec<_> = events.iter().filter(|event| job_of(event) == job).collect();
        if events.is_empty() {
            return Ok(());
        }
        let mut running = self.comparison.lock().await;
        let Some(comparison) = running.as_mut().filter(|comparison| comparison.job == job) else {
            // This process did not see the verify start.
            return self.end_verify(&job, Ok(Ending::Interrupted(true))).await;
        };
        let runs: Vec<_> = events.chunk_by(|a, b| a.namespace == b.namespace).collect();
        for run in runs {
            if let Err(fault) = self.compare_run(comparison, run).await {
                return self.end_verify(&job, Err(fault)).await;
            }
        }
        Ok(())
    }

    /// The events are of one collection.
    async fn compare_run(&self, comparison: &mut Comparison, events: &[&Event]) -> Result<(), Fault> {
        let (target, mut wanted) = (self.planner.template.render(events[0])?, Vec::new());
        for &event in events.iter().filter(|event| !event.excluded || is_skipped(event)) {
            let Some(id) = event.document_id() else { continue };
            comparison.expected.clear(Fingerprint(journal::hash(&target, id), 0)).map_err(file_fault)?;
            let has_failed = event.location.as_ref().is_some_and(|location| location.failed);
            match copy_of(event, id) {
                Ok(Some(copy)) if !is_skipped(event) => wanted.push((event, copy)),
                Ok(_) if !has_failed => comparison.skipped += 1,
                _ => list(&mut comparison.report, "failed", &target, id),
            }
        }
        comparison.report.checked += wanted.len() as u64;
        let (copies, mut done) = (Vec::from_iter(wanted.iter().map(|(_, copy)| copy.clone())), 0);
        let collection = self.mongo.collection(&target.db, &target.collection).on_primary();
        while done < copies.len() {
            for found in collection.by_ids(&copies[done..]).await.map_err(outage)? {
                let (event, copy) = &wanted[done];
                done += 1;
                let (Some(key), Some(source)) = (event.id_key(), source_key(event)) else { continue };
                if found != std::slice::from_ref(copy) {
                    let address = Address::encode(&target.db, &target.collection, key.as_bytes());
                    let source = Address::encode(&event.namespace.db, &event.namespace.collection, source.as_bytes());
                    let mark = Fingerprint(Address::decode(&address)?.hash(), 0);
                    comparison.suspects.add(mark, &(found.is_empty(), address, source)).map_err(file_fault)?;
                }
            }
        }
        Ok(())
    }

    pub(super) async fn finish_verify(&self, marker: &Event) -> Result<(), Fault> {
        let job = job_of(marker);
        let Some(wanted) = self.wanted().await?.filter(|wanted| wanted.job == job) else { return Ok(()) };
        let comparison = self.comparison.lock().await.take_if(|comparison| comparison.job == job);
        let Some(comparison) = comparison else { return self.end_verify(job, Ok(Ending::Interrupted(true))).await };
        let report = self.report(comparison, marker, wanted.repair).await;
        if report.as_ref().is_ok_and(|report| report.remaining == 0) {
            self.bus.records().update(&self.jobs, |jobs: &mut IndexJobs| jobs.scanned_key = self.scan_key).await?;
        }
        self.end_verify(job, report.map(|report| Ending::Report(report.encode_to_vec().into()))).await
    }

    async fn report(&self, comparison: Comparison, marker: &Event, repair: bool) -> Result<VerifyReport, Fault> {
        let Comparison { mut report, skipped, suspects, expected, broken, .. } = comparison;
        broken.map_or(Ok(()), Err).map_err(file_fault)?;
        let scope = self.scope(marker)?.ok_or_else(|| {
            Fault::new("the sink's queue was full, and skipped events during the scan")
                .fix("run it again when the sink has caught up")
        })?;
        let mut keys: Vec<(Arc<Namespace>, Doc)> = Vec::new();
        for suspect in blocking(move || Ok(Box::new(suspects.remaining()?) as Found<Suspect>)).await? {
            let (is_missing, address, source) = suspect.map_err(file_fault)?;
            let (address, Address { target: source, key }) = (Address::decode(&address)?, Address::decode(&source)?);
            list(&mut report, if is_missing { "missing" } else { "stale" }, &address.target, address.id());
            let namespace =
                Namespace { db: source.db.clone(), collection: source.collection.clone(), ..Namespace::default() };
            keys.extend(repair.then(|| (Arc::new(namespace), key)));
            if keys.len() == REREAD_AT_ONCE {
                self.reread(std::mem::take(&mut keys)).await?;
            }
        }
        self.reread(keys).await?;

        let mut extras = self.extras(&scope.targets, expected, |page| self.is_of_missing(&scope, page)).await?;
        extras.is_uncertain = report.failed > 0 && self.route.unwinds();
        if repair {
            self.propose(extras, |address| list(&mut report, "extra", &address.target, address.id())).await?;
            let held = self.bus.sweeps(&self.address).held(&self.plan).await?;
            report.notes.extend(held.map(|(_, problem)| format!("{}; {}", problem.cause, problem.fix)));
        } else {
            while let Some((_, entry)) = extras.next_extra()? {
                let address = Address::decode(&entry)?;
                list(&mut report, "extra", &address.target, address.id());
            }
        }
        report
            .notes
            .extend((skipped > 0).then(|| format!("{skipped} documents were not compared, because a step skips them")));
        if report.failed > 0 {
            let why = "`opgate backfill` makes a dead letter of each, which gives the cause";
            report.notes.push(format!("the match or a step fails on {} documents; {why}", report.failed));
        }
        let remaining = report.missing + report.stale + report.extra + report.failed;
        Ok(VerifyReport { sink: self.name.clone(), remaining, ..report })
    }

    /// The verify that control waits for.
    async fn wanted(&self) -> Result<Option<Verification>, Fault> {
        let jobs: IndexJobs = self.bus.records().read(&self.jobs).await?;
        Ok(jobs.verification.filter(|verification| verification.result.is_none()))
    }

    async fn end_verify(&self, job: &str, ending: Result<Ending, Fault>) -> Result<(), Fault> {
        let ending = ending.unwrap_or_else(|fault| Ending::Failure(fault.to_string()));
        let end = |jobs: &mut IndexJobs| {
            if let Some(verification) = jobs.verification.as_mut().filter(|verification| verification.job == job) {
                verification.result.get_or_insert_with(|| ending.clone());
            }
        };
        self.bus.records().update(&self.jobs, end).await
    }
}

/// Counts a difference, and lists it if there is room.
fn list(report: &mut VerifyReport, kind: &str, target: &Target, id: Value<'_>) {
    let count = match kind {
        "missing" => &mut report.missing,
        "stale" => &mut report.stale,
        "extra" => &mut report.extra,
        _ => &mut report.failed,
    };
    *count += 1;
    if *count <= LISTED as u64 {
        report.drift.push(Drift {
            kind: kind.to_owned(),
            index: target.to_string(),
            id: id_text(id),
            routing: String::new(),
        });
    }
}
