//! Notices that a collection with the sink's copies was dropped or replaced, and asks for a backfill.
//!
//! The next write creates a dropped collection again, so each is known by its UUID.

use std::{collections::BTreeMap, time::Duration};

use bson::{RawArrayBuf, RawDocumentBuf, rawdoc};
use opgate_bus::Fault;
use opgate_event::{Namespace, Op, Value};
use xxhash_rust::xxh3::xxh3_64;

use super::{Mirror, extras::source_of};
use crate::refusal::outage;

const EVERY: Duration = Duration::from_secs(5);
/// The `_id` of the record in the sink's `position` collection.
const RECORD: &str = "targets";
const MISSING: i64 = 0;

/// By `db.collection`: a hash of its UUID, or [`MISSING`].
type Instances = BTreeMap<String, i64>;

impl Mirror {
    pub async fn keep_refilling(&self) {
        loop {
            if let Err(fault) = self.refill().await {
                tracing::debug!(sink = self.plan.name_of(&self.address), cause = %fault, "cannot check the copy yet");
            }
            tokio::time::sleep(EVERY).await;
        }
    }

    async fn refill(&self) -> Result<(), Fault> {
        let known = self.known_instances().await?;
        let found = self.instances().await?;
        if found == known {
            return Ok(());
        }
        let mut lost = Vec::new();
        for (target, instance) in &found {
            let is_lost = match known.get(target) {
                Some(before) => *before != MISSING && before != instance,
                None => *instance == MISSING,
            };
            if is_lost && self.still_writes_to(target).await? {
                lost.push(target.clone());
            }
        }
        // The request comes before the record, so a crash here repeats it.
        if !lost.is_empty() {
            self.ask_for_backfill(lost.join(", ")).await?;
        }
        let mut targets = RawArrayBuf::new();
        for (name, instance) in found {
            targets.push(rawdoc! {"name": name, "instance": instance});
        }
        let update = rawdoc! {"q": {"_id": RECORD}, "u": {"format": 1, "targets": targets}, "upsert": true};
        self.write_state(rawdoc! {"update": self.position_name.as_str(), "updates": [update]}).await
    }

    async fn ask_for_backfill(&self, collections: String) -> Result<(), Fault> {
        let sink = self.plan.name_of(&self.address);
        if !self.route.matcher.has_op(Op::Read) {
            tracing::warn!(sink, collections, "the copy was dropped or replaced, and the route takes no backfill");
            return Ok(());
        }
        self.bus.request_rescan(&self.route, &self.address).await?;
        tracing::warn!(sink, collections, "the copy was dropped or replaced; filling it again");
        Ok(())
    }

    async fn known_instances(&self) -> Result<Instances, Fault> {
        let find = rawdoc! {"find": self.position_name.as_str(), "filter": {"_id": RECORD}};
        let reply = self.read_state(find).await?;
        let targets = Value::from(&*reply).at("cursor.firstBatch.0.targets").into_iter().flat_map(Value::items);
        let known: Instances = targets
            .filter_map(|target| Some((target.get("name")?.as_str()?.into_owned(), target.get("instance")?.as_i64()?)))
            .collect();
        Ok(known)
    }

    /// Of every collection in the journal. It asks the primary, since a secondary may not have a new one yet.
    async fn instances(&self) -> Result<Instances, Fault> {
        let reply = self.read_state(rawdoc! {"distinct": self.journal_name.as_str(), "key": "target"}).await?;
        let (mut found, mut databases) = (Instances::new(), BTreeMap::<String, Vec<String>>::new());
        for target in Value::from(&*reply).get("values").into_iter().flat_map(Value::items) {
            let target = target.as_str().unwrap_or_default().into_owned();
            let Some((db, collection)) = target.split_once('.') else { continue };
            databases.entry(db.to_owned()).or_default().push(collection.to_owned());
            found.insert(target, MISSING);
        }
        for (db, names) in databases {
            let size = names.len() as i64 + 1;
            let names = RawArrayBuf::from_iter(names.iter().map(String::as_str));
            let list =
                rawdoc! {"listCollections": 1, "filter": {"name": {"$in": names}}, "cursor": {"batchSize": size}};
            let reply = self.mongo.command(&db, list).await.map_err(outage)?;
            for listed in Value::from(&*reply).at("cursor.firstBatch").into_iter().flat_map(Value::items) {
                let name = listed.get("name").and_then(Value::as_str).unwrap_or_default();
                let uuid = listed.at("info.uuid").and_then(Value::as_binary).map_or(&[][..], |binary| binary.1);
                found.insert(format!("{db}.{name}"), (xxh3_64(uuid) | 1) as i64);
            }
        }
        Ok(found)
    }

    /// False for a collection that only an earlier `collection` template gave.
    async fn still_writes_to(&self, target: &str) -> Result<bool, Fault> {
        let find = rawdoc! {
            "find": self.journal_name.as_str(), "filter": {"target": target}, "projection": {"hashes": 0}, "limit": 1,
        };
        let reply = self.read_state(find).await?;
        let Some(page) = Value::from(&*reply).at("cursor.firstBatch.0") else { return Ok(false) };
        let (db, collection) = source_of(page);
        let source = Namespace { source: self.route.source.clone(), db, collection };
        Ok(self.planner.template.of_namespace(&source).is_ok_and(|now| now.to_string() == target))
    }

    async fn read_state(&self, command: RawDocumentBuf) -> Result<RawDocumentBuf, Fault> {
        self.mongo.command(&self.plan.state.database, command).await.map_err(outage)
    }
}
