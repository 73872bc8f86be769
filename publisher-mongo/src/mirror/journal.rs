//! What a mirror stores with its writes: who may write, the running scan, and a hash of each document that it has made.
//!
//! The hashes show which documents are the sink's own, and which of them a scan has come across. They are appended in
//! pages, which costs far less than a record for each document.

use std::{
    collections::{HashMap, HashSet},
    sync::{Arc, LazyLock},
};

use bson::{Binary, Bson, RawArrayBuf, doc, oid::ObjectId, rawdoc, spec::BinarySubtype};
use opgate_event::{Event, Namespace, Op, Value, text};
use opgate_mongo::{
    Error, ErrorKind,
    exactly_once::{Attempt, POSITION, SinkStore},
};
use xxhash_rust::xxh3::{xxh3_64, xxh3_64_with_seed};

use crate::{
    statement::{Kind, Statement},
    store::Session,
    target::Target,
    writer::{Position, Written},
};

/// Pages of `{target, db, collection, sequence, hashes: [binary]}`. `db` and `collection` are the source's.
pub const JOURNAL: &str = "journal";
/// The hashes of the documents that a sweep is to remove. A later write takes its document off this list.
pub const LISTED: &str = "listed";

const FORMAT: i64 = 1;
/// Transactions with few new documents share a page, this many at a time.
const SHARING_A_PAGE: i64 = 256;
const FEW_BYTES: usize = 256;

static PROCESS: LazyLock<String> = LazyLock::new(|| ObjectId::new().to_hex());

#[derive(Default)]
pub struct Journal {
    /// As the last transaction found or left it.
    pub state: State,
    /// What the next transaction changes.
    pub edit: Option<Edit>,
    /// The next transaction must find this process as the last writer. Otherwise another has taken the sink over.
    is_owner: bool,
    /// A transaction has found that.
    is_displaced: bool,
}

#[derive(Clone, Default)]
pub struct State {
    /// The number of the transaction.
    pub sequence: i64,
    pub scan: Option<Scan>,
    /// Whether [`LISTED`] may hold anything.
    pub has_list: bool,
}

#[derive(Clone)]
pub struct Scan {
    pub job: String,
    /// The transaction that recorded its start.
    pub sequence: i64,
    pub version: i64,
    pub scan_key: i64,
}

#[derive(Clone)]
pub enum Edit {
    StartScan(Scan),
    EndScan,
    HasList(bool),
    /// Of the next transaction's documents, it writes only those that are still listed.
    OnlyListed,
}

impl Position for Journal {
    async fn begin(&mut self, session: &mut Session, events: &[Event]) -> Attempt<Vec<bool>> {
        session.begin().await?;
        let update = doc! {"$inc": {"sequence": 1_i64}, "$setOnInsert": {"format": FORMAT}};
        let stored = session.upsert(&session.store.collection(POSITION), "mirror", update).await?.unwrap_or_default();
        let stored = Value::from(&*stored);
        let number = |path| stored.at(path).and_then(Value::as_i64).unwrap_or(0);
        if number("format") > FORMAT {
            return Err(Error::new(
                ErrorKind::Unsupported,
                "a later release wrote the mirror's state",
                "upgrade Opgate",
            )
            .into());
        }
        // A former owner that wakes from a freeze must not write its batch over newer ones. It is not called again.
        if self.is_owner && stored.get("owner").and_then(Value::as_str).is_some_and(|owner| owner != *PROCESS) {
            self.is_displaced = true;
            let fix = "it is tried again; if this repeats, two deployments of Opgate share a `state.database`";
            return Err(Error::new(ErrorKind::Unavailable, "another process has written this mirror", fix).into());
        }
        let scan = stored.at("scan.job").and_then(Value::as_str).map(|job| Scan {
            job: job.into_owned(),
            sequence: number("scan.sequence"),
            version: number("scan.version"),
            scan_key: number("scan.scan_key"),
        });
        let has_list = stored.get("has_list").and_then(Value::as_bool) == Some(true);
        self.state = State { sequence: number("sequence"), scan, has_list };
        if !matches!(self.edit, Some(Edit::OnlyListed)) {
            return Ok(vec![true; events.len()]);
        }
        let hashes: Vec<_> = events.iter().map(|event| event.id.0 as i64).collect();
        let mut listed = HashSet::<i64>::new();
        let note = |found: Value| {
            listed.extend(found.get("_id").and_then(Value::as_i64));
            Ok(())
        };
        session.each(&session.store.collection(LISTED), doc! {"_id": {"$in": &hashes}}, doc! {}, note).await?;
        Ok(hashes.iter().map(|hash| listed.contains(hash)).collect())
    }

    async fn commit(&mut self, session: &mut Session, batch: Written<'_>) -> Attempt<()> {
        let (mut pages, mut touched) = (HashMap::<_, Vec<u8>>::new(), Vec::new());
        for (at, event) in batch.events.iter().enumerate().filter(|(at, _)| batch.is_due[*at]) {
            let statement = batch.plans[at].as_ref().ok().and_then(|statements| statements.first());
            let Some((statement, id)) = statement.zip(event.document_id()) else { continue };
            let hash = hash(&statement.target, id);
            touched.extend(self.state.has_list.then_some(Bson::Int64(hash as i64)));
            let is_kept = statement.kind == Kind::Update || super::is_skipped(event);
            if is_kept && (batch.is_upserted[at] || event.op == Op::Insert || self.state.scan.is_some()) {
                pages.entry((&statement.target, &event.namespace)).or_default().extend(hash.to_le_bytes());
            }
        }
        self.append(session, pages).await?;
        session.exchange(&session.store.collection(LISTED), touched, Vec::new()).await?;

        let mut state = self.state.clone();
        match self.edit.clone() {
            Some(Edit::StartScan(scan)) => state.scan = Some(Scan { sequence: state.sequence, ..scan }),
            Some(Edit::EndScan) => state.scan = None,
            Some(Edit::HasList(has_list)) => state.has_list = has_list,
            Some(Edit::OnlyListed) | None => {}
        }
        if self.edit.is_some() || !self.is_owner {
            let scan = state.scan.as_ref().map(|Scan { job, sequence, version, scan_key }| {
                doc! {"job": job, "sequence": sequence, "version": version, "scan_key": scan_key}
            });
            let fields = doc! {"owner": &*PROCESS, "scan": scan, "has_list": state.has_list};
            session.upsert(&session.store.collection(POSITION), "mirror", doc! {"$set": fields}).await?;
        }
        session.commit().await?;
        (self.state, self.is_owner) = (state, true);
        Ok(())
    }
}

impl Journal {
    /// Call it at the start of each call from the runner, which shows that this process has the sink's lease.
    pub fn resume(&mut self) {
        if std::mem::take(&mut self.is_displaced) {
            self.is_owner = false;
        }
        // A cancelled call may have left one.
        self.edit = None;
    }

    pub fn is_owner(&self) -> bool {
        self.is_owner && !self.is_displaced
    }

    async fn append(
        &self,
        session: &mut Session,
        pages: HashMap<(&Arc<Target>, &Arc<Namespace>), Vec<u8>>,
    ) -> Attempt<()> {
        let (sequence, mut updates) = (self.state.sequence, RawArrayBuf::new());
        for ((target, source), bytes) in pages {
            // A page has the sequence of its first transaction, so none is shared across the start of a scan.
            let is_shared = bytes.len() <= FEW_BYTES && self.state.scan.is_none();
            let slot = if is_shared { format!("s{}", sequence / SHARING_A_PAGE) } else { sequence.to_string() };
            let (target, db, collection) = (target.to_string(), source.db.as_str(), source.collection.as_str());
            updates.push(rawdoc! {
                "q": {"_id": format!("{slot}${target}${source}")},
                "u": {
                    "$push": {"hashes": Binary { subtype: BinarySubtype::Generic, bytes }},
                    "$setOnInsert": {"target": target.as_str(), "db": db, "collection": collection, "sequence": sequence},
                },
                "upsert": true,
            });
        }
        if updates.is_empty() {
            return Ok(());
        }
        let (db, name) = (session.store.database().to_owned(), session.store.collection(JOURNAL));
        check(&session.command(&db, rawdoc! {"update": name, "updates": updates}).await?)?;
        Ok(())
    }
}

/// Fails if a write to the sink's own collections did.
pub fn check(reply: &bson::RawDocument) -> opgate_mongo::Result<()> {
    let reply = Value::from(reply);
    match reply.at("writeErrors.0.code").or(reply.at("writeConcernError.code")).and_then(Value::as_i64) {
        Some(code) => {
            let cause = format!("a write to the mirror's journal failed (error {code})");
            Err(Error::new(ErrorKind::Unavailable, cause, "it is tried again; if this lasts, see MongoDB's log"))
        }
        None => Ok(()),
    }
}

/// A statement that matches no document.
pub fn no_write(target: Arc<Target>) -> Statement {
    Statement { target, kind: Kind::Delete, body: rawdoc! {"q": {"_id": {"$in": []}}, "limit": 0}.into() }
}

/// It is stored, so it must never be computed in another way. Equal numbers of different types are one `_id`.
pub fn hash(target: &Target, id: Value<'_>) -> u64 {
    let seed = xxh3_64_with_seed(target.collection.as_bytes(), xxh3_64(target.db.as_bytes()));
    match id.is_number() {
        true => xxh3_64_with_seed(text(id).as_bytes(), seed),
        false => xxh3_64_with_seed(id.bytes(), seed ^ id.kind() as u64),
    }
}

/// The hashes of a page.
pub fn hashes(page: Value<'_>) -> impl Iterator<Item = u64> {
    let parts = page.get("hashes").into_iter().flat_map(Value::items).filter_map(Value::as_binary);
    parts.flat_map(|(_, bytes)| bytes.as_chunks::<8>().0).copied().map(u64::from_le_bytes)
}
