//! Finds the documents of a mirror's collections that the source does not account for, in bounded memory.

use std::{collections::BTreeSet, io, sync::Arc};

use bson::rawdoc;
use bytes::Bytes;
use opgate_bus::{
    Authorship, Fault,
    set_diff::{DiskSetDiff, Fingerprint},
};
use opgate_event::{Doc, Event, Namespace, Value, id_text};
use opgate_mongo::Cursor;

use super::{Mirror, journal};
use crate::{refusal::outage, target::Target};

const BATCH: u32 = 10_000;
/// A page has up to 64 KiB.
const PAGES_AT_ONCE: u32 = 100;

/// Documents, each as an encoded [`Address`].
pub type Documents = DiskSetDiff<Vec<u8>>;
pub type Found<T> = Box<dyn Iterator<Item = io::Result<T>> + Send>;

/// One document of a mirror.
pub struct Address {
    pub target: Arc<Target>,
    /// `{_id: …}`
    pub key: Doc,
}

/// The collections that a scan read, and those that they are copied to.
pub struct Scope {
    pub sources: BTreeSet<(String, String)>,
    pub targets: BTreeSet<Arc<Target>>,
}

pub struct Extras {
    /// Each with whether the journal shows that the sink wrote it.
    found: Found<(bool, Vec<u8>)>,
    /// Some of them may be selected after all, so none is removed without an operator's word.
    pub is_uncertain: bool,
    /// The size of each collection.
    pub totals: Vec<(String, u64)>,
}

impl Address {
    /// The names, each ended by a NUL, and then the key. Sweeps store this form.
    pub fn encode(db: &str, collection: &str, key: &[u8]) -> Vec<u8> {
        [db.as_bytes(), collection.as_bytes(), key].join(&0)
    }

    pub fn decode(bytes: &[u8]) -> Result<Self, Fault> {
        let decode = || {
            let mut parts = bytes.splitn(3, |byte| *byte == 0);
            let mut name = || String::from_utf8(parts.next()?.to_vec()).ok();
            let target = Arc::new(Target { db: name()?, collection: name()? });
            Some(Self { target, key: Doc::new(Bytes::copy_from_slice(parts.next()?)).ok()? })
        };
        decode().ok_or_else(|| Fault::damaged("a stored sweep", "an entry is unreadable"))
    }

    pub fn id(&self) -> Value<'_> {
        self.key.value().get("_id").unwrap_or(Value::NULL)
    }

    pub fn shown_id(&self) -> String {
        id_text(self.id())
    }

    pub fn hash(&self) -> u64 {
        journal::hash(&self.target, self.id())
    }
}

impl Extras {
    pub fn next_extra(&mut self) -> Result<Option<(Authorship, Vec<u8>)>, Fault> {
        let found = self.found.next().transpose().map_err(file_fault)?;
        Ok(found.map(|(is_own, address)| {
            (if is_own && !self.is_uncertain { Authorship::Own } else { Authorship::Unproven }, address)
        }))
    }
}

impl Mirror {
    /// None if the sink's full queue skipped events during the scan that `marker` ends.
    pub(super) fn scope(&self, marker: &Event) -> Result<Option<Scope>, Fault> {
        let Some(details) = &marker.details else { return Ok(None) };
        let mut scope = Scope { sources: BTreeSet::new(), targets: BTreeSet::new() };
        for listed in details.value().get("namespaces").into_iter().flat_map(Value::items) {
            let (db, collection) = source_of(listed);
            let namespace = Namespace { source: self.route.source.clone(), db, collection };
            let target = self.planner.template.of_namespace(&namespace).ok();
            if let Some(target) = target.filter(|_| self.route.matcher.covers(&namespace.db, &namespace.collection)) {
                self.check_target(&target)?;
                scope.targets.insert(target);
                scope.sources.insert((namespace.db, namespace.collection));
            }
        }
        Ok(Some(scope))
    }

    /// Whether the journal's page is of a collection that the route covers and the scan did not find. Its copies stay.
    pub(super) fn is_of_missing(&self, scope: &Scope, page: Value<'_>) -> bool {
        let source = source_of(page);
        self.route.matcher.covers(&source.0, &source.1) && !scope.sources.contains(&source)
    }

    /// The documents of `targets` that `expected` has not cleared, and that are in no page of the journal for which
    /// `is_expected` holds. No write may be in flight.
    pub(super) async fn extras(
        &self,
        targets: &BTreeSet<Arc<Target>>,
        mut expected: Documents,
        is_expected: impl Fn(Value<'_>) -> bool + Send,
    ) -> Result<Extras, Fault> {
        let (mut own, mut totals) = (Documents::new().map_err(file_fault)?, Vec::new());
        for target in targets {
            let mut pages = self.pages(target).await?;
            while let Some(pages) = pages.next_batch().await.map_err(outage)? {
                for page in pages.iter().map(Doc::value) {
                    let set = if is_expected(page) { &mut expected } else { &mut own };
                    journal::hashes(page).try_for_each(|hash| set.clear(Fingerprint(hash, 0))).map_err(file_fault)?;
                }
            }
            let collection = self.mongo.collection(&target.db, &target.collection).on_primary();
            let mut keys = collection.aggregate(&[rawdoc! {"$project": {"_id": 1}}], BATCH).await.map_err(outage)?;
            let mut total = 0;
            while let Some(keys) = keys.next_batch().await.map_err(outage)? {
                total += keys.len() as u64;
                for key in keys {
                    let hash = journal::hash(target, key.value().get("_id").unwrap_or(Value::NULL));
                    let address = Address::encode(&target.db, &target.collection, key.as_bytes());
                    expected.add(Fingerprint(hash, 0), &address).map_err(file_fault)?;
                }
            }
            totals.push((target.to_string(), total));
        }
        let found = blocking(move || {
            for address in expected.remaining()? {
                let address = address?;
                own.add(Fingerprint(Address::decode(&address).map_err(io::Error::other)?.hash(), 0), &address)?;
            }
            Ok(Box::new(own.all()?) as Found<_>)
        });
        Ok(Extras { found: found.await?, is_uncertain: false, totals })
    }

    async fn pages(&self, target: &Target) -> Result<Cursor, Fault> {
        let journal = self.mongo.collection(&self.plan.state.database, &self.journal_name).on_primary();
        let stages = [rawdoc! {"$match": {"target": target.to_string()}}];
        journal.aggregate(&stages, PAGES_AT_ONCE).await.map_err(outage)
    }
}

/// The `db` and `collection` of a page, or of an item of a scan's marker.
pub fn source_of(holder: Value<'_>) -> (String, String) {
    ["db", "collection"].map(|key| holder.get(key).and_then(Value::as_str).unwrap_or_default().into_owned()).into()
}

pub async fn blocking<T: Send + 'static>(work: impl FnOnce() -> io::Result<T> + Send + 'static) -> Result<T, Fault> {
    tokio::task::spawn_blocking(work).await.unwrap_or_else(|error| Err(io::Error::other(error))).map_err(file_fault)
}

pub fn file_fault(error: io::Error) -> Fault {
    Fault::new(format!("cannot use a temporary file: {error}"))
        .fix("point the publisher's TMPDIR at a writable folder with room")
}
