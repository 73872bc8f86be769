//! Compares the index with a scan of the source, while writes go on.
//!
//! A scan can read a state that the index has not been sent yet, so a difference may be temporary. The tailer sends
//! every change that the scan could have seen before it sends `scan_finished`. A copy that differed and has not been
//! written by then has really drifted. One that has been written was replaced whole.

use std::io;

use bson::RawDocument;
use opgate_bus::Failure;
use opgate_config::WriteMode;
use opgate_event::{Event, id_text};
use opgate_mongo::state::Key;
use opgate_proto::v1::VerifyReport;
use serde::{Deserialize, Serialize};

use super::{
    extras::{Extras, list},
    file_failure,
    set_diff::{DiskSetDiff, Fingerprint},
};
use crate::{
    cluster::Hit,
    items,
    layout::{Address, Intent, Put},
    locations::stored_addresses,
    sink::Sink,
    tree::Tree,
    write::rewrite,
};

pub struct Comparison {
    pub job: String,
    checked: u64,
    unchecked: u64,
    /// Counts and lists the documents that something failed on.
    failures: VerifyReport,
    /// For some copies, only their presence could be checked.
    shallow: bool,
    suspects: DiskSetDiff<Suspect>,
    extras: Extras,
    /// A write could not be recorded, so the result would be wrong.
    broken: Option<io::Error>,
}

#[derive(Serialize, Deserialize)]
struct Suspect {
    /// The version of its copy. None if it is missing.
    found: Option<u64>,
    address: Address,
    db: String,
    collection: String,
    id: Vec<u8>,
}

/// Some documents of the scan, with what the index holds for them now.
pub struct Sample<'e> {
    compared: Vec<Compared<'e>>,
    /// For each document that cannot be compared, the ids that its copy may have.
    unchecked: Vec<Vec<String>>,
    /// How many such documents a step skips.
    skipped: usize,
    /// Those that something failed on, each with its `_id`.
    failed: Vec<Address>,
}

struct Compared<'e> {
    event: &'e Event,
    address: Address,
    found: Option<u64>,
    agrees: Option<bool>,
}

impl<'e> Sample<'e> {
    pub async fn take(sink: &Sink, events: &[&'e Event]) -> Result<Self, Failure> {
        let (mut puts, mut unchecked, mut failed) = (Vec::new(), Vec::new(), Vec::new());
        for &event in events {
            let intent = sink.layout.intent(event);
            if intent.is_err() || event.location.as_ref().is_some_and(|location| location.failed) {
                let index = sink.layout.index_of(&event.namespace).unwrap_or_default();
                failed.push(Address { index, id: event.document_id().map(id_text).unwrap_or_default(), routing: None });
            }
            match intent {
                Ok(Intent::Put(put)) => puts.push((event, put)),
                Ok(Intent::Remove) => {}
                Ok(Intent::Keep) if event.excluded && !event.location.as_ref().is_some_and(|it| it.skip) => {}
                Ok(Intent::Keep | Intent::Unknown) | Err(_) => unchecked.push(event),
            }
        }
        let hits = sink.cluster.get(&puts.iter().map(|(_, put)| &put.address).collect::<Vec<_>>(), "", true).await?;
        let (skipped, mut stand_ins) = (unchecked.len().saturating_sub(failed.len()), Vec::new());
        for event in unchecked {
            stand_ins.extend(items::stand_ins(sink, event.clone()).await?);
        }
        let unchecked = Vec::from_iter(&stand_ins);
        let recorded = stored_addresses(sink, &unchecked).await?;
        let compared = puts.into_iter().zip(hits).map(|((event, put), hit)| {
            let agrees = agrees(sink, &put, hit.as_ref());
            Compared { event, address: put.address, found: hit.map(|hit| hit.version), agrees }
        });
        let unchecked = unchecked.into_iter().map(|event| {
            let addresses = Key::of(event).and_then(|key| recorded.get(&key)).into_iter().flatten();
            addresses.map(|address| address.id.clone()).chain(sink.layout.id(event).ok()).collect()
        });
        Ok(Self { compared: compared.collect(), unchecked: unchecked.collect(), skipped, failed })
    }
}

impl Comparison {
    pub fn new(job: &str) -> io::Result<Self> {
        let (suspects, extras) = (DiskSetDiff::new()?, Extras::new()?);
        Ok(Self {
            job: job.to_owned(),
            checked: 0,
            unchecked: 0,
            failures: VerifyReport::default(),
            shallow: false,
            suspects,
            extras,
            broken: None,
        })
    }

    pub fn saw_write(&mut self, sink: &Sink, event: &Event) {
        let address = sink.layout.address(event).ok().filter(|_| !event.excluded);
        let noted = (self.suspects.clear(Fingerprint(event.document_hash(), 0)))
            .and_then(|()| address.map_or(Ok(()), |address| self.extras.expect(&address)));
        self.broken = self.broken.take().or(noted.err());
    }

    pub fn note(&mut self, Sample { compared, unchecked, skipped, failed }: Sample<'_>) -> io::Result<()> {
        self.checked += compared.len() as u64;
        self.unchecked += skipped as u64;
        self.failures.failed += failed.len() as u64;
        failed.into_iter().for_each(|address| list(&mut self.failures, "failed", address));
        for Compared { event, address, found, agrees } in compared {
            self.extras.expect(&address)?;
            self.shallow |= agrees.is_none();
            if let (Some(false), Some(id)) = (agrees, event.id_key()) {
                let (db, collection) = (event.namespace.db.clone(), event.namespace.collection.clone());
                let suspect = Suspect { found, address, db, collection, id: id.as_bytes().into() };
                self.suspects.add(Fingerprint(event.document_hash(), 0), &suspect)?;
            }
        }
        unchecked.iter().try_for_each(|ids| self.extras.spare(ids))
    }

    pub async fn report(self, sink: &Sink, marker: &Event, repair: bool) -> Result<VerifyReport, Failure> {
        self.broken.map_or(Ok(()), Err).map_err(file_failure)?;
        let mut report = VerifyReport { sink: sink.name.clone(), checked: self.checked, ..self.failures };
        let suspects = tokio::task::spawn_blocking(|| self.suspects.remaining())
            .await
            .unwrap_or_else(|error| Err(io::Error::other(error)))
            .map_err(file_failure)?;
        // A manual delete leaves a tombstone whose version is one above the deleted document's.
        let (mut keys, mut ceiling) = (Vec::new(), marker.version + 1);
        for suspect in suspects {
            let Suspect { found, address, db, collection, id } = suspect.map_err(file_failure)?;
            let (kind, count) =
                if found.is_none() { ("missing", &mut report.missing) } else { ("stale", &mut report.stale) };
            *count += 1;
            list(&mut report, kind, address);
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
            report.notes.push(format!("{count} documents were not compared, because a step skips them"));
        }
        if report.failed > 0 {
            let why = "`opgate backfill` makes a dead letter of each, which gives the cause";
            report.notes.push(format!("the match, a step or a template fails on {} documents; {why}", report.failed));
        }
        if self.shallow {
            report.notes.push(
                "an ingest pipeline or a disabled `_source` hides what was sent, so only presence was checked".into(),
            );
        }
        report.remaining = report.missing + report.stale + report.extra + report.failed;
        Ok(report)
    }
}

/// Whether the copy matches. None if it exists, but its content cannot be compared with what was sent.
fn agrees(sink: &Sink, put: &Put, hit: Option<&Hit>) -> Option<bool> {
    let Some(hit) = hit else { return Some(false) };
    let source = hit.source.as_ref().filter(|_| put.pipeline.is_none())?.get().as_bytes();
    let same_content = source == put.body || {
        let mut stored = Tree::parse(source)?;
        sink.options().patches.iter().for_each(|patches| _ = stored.remove(&patches.attribute));
        let mut expected = if sink.options().write == WriteMode::Update { stored.clone() } else { Tree::empty() };
        expected.overlay(&Tree::parse(&put.body)?);
        stored == expected
    };
    Some(same_content && (put.address.routing.is_none() || hit.routing == put.address.routing))
}
