//! The head: the one document that every transaction of a sink writes first, which serializes them.

use bson::{DateTime, Document, doc};
use opgate_event::Value;

use super::{Attempt, POSITION, Session, SinkStore, ledger::Coverage};
use crate::statistics::{FORMAT, check_format, damaged};

/// Scans that were cancelled never finish, so only the latest are remembered.
const MAX_SCANS: usize = 16;

#[derive(Clone, PartialEq)]
pub struct Head {
    /// The number of this transaction. Records are stamped with it.
    pub sequence: i64,
    pub coverage: Coverage,
    /// For each scan that has started and not finished, its job and the sequence at its start.
    scans: Vec<(String, i64)>,
    source: SourceName,
}

/// Distinguishes a renamed source from a different deployment.
#[derive(Clone, PartialEq)]
pub struct SourceName {
    pub name: String,
    /// Its `uri` as written, without credentials or options.
    pub origin: String,
}

impl Head {
    /// Begins a transaction. It fails at once while another holds the head.
    pub async fn take(session: &mut Session<impl SinkStore>, source: &SourceName) -> Attempt<Self> {
        session.begin().await?;
        let update = doc! {"$inc": {"sequence": 1_i64}, "$setOnInsert": {"format": FORMAT}};
        let stored = session.upsert(&session.store.collection(POSITION), "head", update).await?.ok_or_else(damaged)?;
        let stored = Value::from(&*stored);
        check_format(stored)?;
        let number = |name| stored.get(name).and_then(Value::as_i64);
        let scan = |scan: Value| Some((scan.get("job")?.as_str()?.into_owned(), scan.get("sequence")?.as_i64()?));
        let mut coverage = Coverage {
            first: number("first").unwrap_or(i64::MAX),
            floor: number("floor").unwrap_or(0),
            high: number("high").unwrap_or(0),
            next_floor: number("next_floor").unwrap_or(0),
            floor_raised: stored.get("floor_raised").and_then(Value::as_date).unwrap_or(0),
        };
        // Another deployment's versions say nothing about which of this one's events were counted.
        let text = |name| stored.get(name).and_then(Value::as_str);
        if text("source").is_some_and(|name| name != source.name) && text("origin").is_none_or(|at| at != source.origin)
        {
            (coverage.first, coverage.floor, coverage.next_floor) = (i64::MAX, 0, 0);
        }
        Ok(Self {
            sequence: number("sequence").ok_or_else(damaged)?,
            coverage,
            scans: stored.get("scans").into_iter().flat_map(Value::items).filter_map(scan).collect(),
            source: source.clone(),
        })
    }

    pub async fn commit(&self, session: &mut Session<impl SinkStore>) -> Attempt<()> {
        let Coverage { first, floor, high, next_floor, floor_raised } = self.coverage;
        let scans: Vec<Document> =
            self.scans.iter().map(|(job, sequence)| doc! {"job": job, "sequence": sequence}).collect();
        let fields = doc! {
            "source": &self.source.name, "origin": &self.source.origin,
            "first": first, "floor": floor, "high": high, "next_floor": next_floor,
            "floor_raised": DateTime::from_millis(floor_raised), "scans": scans,
        };
        session.upsert(&session.store.collection(POSITION), "head", doc! {"$set": fields}).await?;
        Ok(session.commit().await?)
    }

    /// A repeated marker keeps the first start, because the reads that followed it may not be repeated.
    pub fn start_scan(&mut self, job: &str) {
        if self.scan_start(job).is_none() {
            self.scans.push((job.to_owned(), self.sequence));
            self.scans.drain(..self.scans.len().saturating_sub(MAX_SCANS));
        }
    }

    pub fn scan_start(&self, job: &str) -> Option<i64> {
        self.scans.iter().find(|scan| scan.0 == job).map(|scan| scan.1)
    }

    pub fn finish_scan(&mut self, job: &str) {
        self.scans.retain(|scan| scan.0 != job);
    }
}
