//! A holding step with no server, for `opgate test`. The caller passes in the time.

use std::{
    collections::{BTreeMap, HashMap},
    sync::{Arc, Mutex, MutexGuard, PoisonError},
};

use opgate_bus::{Fault, HoldOutput};
use opgate_config::{Plan, Route};
use opgate_event::{Doc, Event, Op, apply_changes};
use opgate_mongo::state::{Key, Record, Removed, Write};

use super::{
    holder::{Holder, Rule},
    store::Store,
};

pub struct OfflineHold(Holder<MemoryStore>);

/// What a source would hold after a test's events so far. Its clones share it.
#[derive(Clone, Default)]
pub struct Documents(Arc<Mutex<HashMap<Key, Event>>>);

#[derive(Default)]
pub(super) struct MemoryStore {
    pub records: Mutex<HashMap<Key, Record>>,
    pub released: Mutex<BTreeMap<u64, Vec<u8>>>,
    pub documents: Documents,
}

impl OfflineHold {
    /// None if the route has no such step.
    pub async fn open(plan: &Plan, route: &Route, documents: &Documents) -> Result<Option<Self>, Fault> {
        let Some(rule) = Rule::of(plan, route) else { return Ok(None) };
        let store = MemoryStore { documents: documents.clone(), ..MemoryStore::default() };
        Ok(Some(Self(Holder::open(store, rule).await?)))
    }

    /// What goes on at once.
    pub async fn take(&mut self, event: &Event, now: i64) -> Result<Vec<HoldOutput>, Fault> {
        let mut outputs = Vec::new();
        loop {
            let (taken, output) = self.0.take(std::slice::from_ref(event), now).await?;
            outputs.push(output);
            if taken > 0 {
                return Ok(outputs);
            }
        }
    }

    pub fn next_due(&self) -> Option<i64> {
        self.0.next_due()
    }

    pub async fn release(&mut self, now: i64) -> Result<HoldOutput, Fault> {
        self.0.release(now, now).await
    }
}

impl Documents {
    /// Records the event, and returns its document as it is afterwards, if that is known.
    pub fn apply(&self, event: &Event) -> Option<Doc> {
        let mut documents = lock(&self.0);
        if matches!(event.op, Op::Drop | Op::Rename) {
            documents.retain(|_, last| last.namespace != event.namespace);
        }
        let key = Key::of(event)?;
        let earlier = documents.remove(&key).and_then(|last| last.document);
        let updated = || earlier.zip(event.changes.as_ref()).map(|(old, changes)| apply_changes(&old, changes));
        let document = event.document.clone().or_else(updated).filter(|_| event.op != Op::Delete)?;
        documents.insert(key, Event { document: Some(document.clone()), ..event.clone() });
        Some(document)
    }

    /// The last event of each document that exists, with its `document`, in the order of their versions.
    pub fn all(&self) -> Vec<Event> {
        let mut events: Vec<_> = lock(&self.0).values().cloned().collect();
        events.sort_by_key(|event| event.version);
        events
    }
}

impl Store for MemoryStore {
    async fn get(&self, keys: &[Key]) -> Result<Option<HashMap<Key, Record>>, Fault> {
        let records = lock(&self.records);
        Ok(Some(keys.iter().filter_map(|key| Some((key.clone(), records.get(key)?.clone()))).collect()))
    }

    async fn write(&self, writes: &[Write]) -> Result<(), Fault> {
        let mut records = lock(&self.records);
        for write in writes {
            match write.clone() {
                Write::Put { key, version, value } | Write::Retire { key, version, value } => {
                    let retired = matches!(write, Write::Retire { .. });
                    records.insert(key, Record { version, value, retired, mark: None });
                }
                Write::Remove { key, .. } => drop(records.remove(&key)),
                _ => unreachable!("a holding step makes no other writes"),
            }
        }
        Ok(())
    }

    async fn waiting(&self, until: i64, only: Option<&Removed>, limit: usize) -> Result<Vec<(Key, i64, usize)>, Fault> {
        let entry = |(key, Record { value, version, .. }): (&Key, &Record)| {
            let is_own = |name: &String| value.get_str("ns").is_ok_and(|own| own == name);
            let is_listed = only.is_none_or(|only| *version <= only.version && only.namespaces.iter().any(is_own));
            let time = value.get_i64("time").ok().filter(|time| *time <= until && is_listed)?;
            Some((key.clone(), time, 0))
        };
        let mut found: Vec<_> = lock(&self.records).iter().filter_map(entry).collect();
        found.sort_by_key(|(_, time, _)| *time);
        found.truncate(limit);
        Ok(found)
    }

    async fn count_waiting(&self) -> Result<u64, Fault> {
        Ok(self.waiting(i64::MAX, None, usize::MAX).await?.len() as u64)
    }

    async fn store_released(&self, number: u64, batch: &[u8]) -> Result<(), Fault> {
        lock(&self.released).insert(number, batch.to_vec());
        Ok(())
    }

    async fn released_after(&self, number: u64) -> Result<Option<(u64, Vec<u8>)>, Fault> {
        Ok(lock(&self.released).range(number + 1..).next().map(|(number, batch)| (*number, batch.clone())))
    }

    async fn documents(&self, events: &[&Event]) -> Result<Vec<Option<Option<Doc>>>, Fault> {
        let documents = lock(&self.documents.0);
        Ok(events
            .iter()
            .map(|event| Some(Key::of(event).and_then(|key| documents.get(&key)?.document.clone())))
            .collect())
    }

    fn damaged(&self) -> Fault {
        Fault::new("a held event cannot be read back")
    }
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
