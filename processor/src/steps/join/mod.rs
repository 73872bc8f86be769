//! `join`: a look-up that records what it joined, where the tailer could not otherwise find the documents to refresh.
//! `opgate_mongo::state::JoinRecords` has the rules that make this safe.

mod group;
mod matches;

use std::{
    collections::{BTreeSet, HashMap},
    sync::Arc,
};

pub use matches::Joiner;
use opgate_bus::Failure;
use opgate_config::{EnvString, JoinStep, Plan, Route};
use opgate_event::{Doc, Event, Op, join_values};
use opgate_mongo::state::{JoinRecords, Key, Link, Write, last_search_time};
use opgate_script::Finder;

use self::matches::Joined;
use super::{
    lookup::{by_database, lookup},
    runtime::{Running, Runtime},
};
use crate::batch::{self, Slot};

/// After this many look-ups that each found new ids, a document is linked to any id, so that it does not wait for ever.
const MAX_ROUNDS: usize = 3;

pub struct Joining {
    options: JoinStep,
    /// None with no server, or if the tailer needs no records.
    recorder: Option<Recorder>,
}

struct Recorder {
    records: JoinRecords,
    source: EnvString,
    with_ids: bool,
    with_values: bool,
}

/// One stored document. It may have several events in a batch.
struct Owner {
    key: Key,
    slots: Vec<usize>,
    version: u64,
    /// A replayed event may hold an old document, so the links of the current one must stay.
    only_adds: bool,
}

impl Joining {
    pub fn new(options: &JoinStep, route: &Route, at: usize, plan: Option<&Plan>) -> Self {
        let recorder = plan.and_then(|plan| {
            let live = plan.live_joins(route).into_iter().find(|live| live.step == at && live.has_records())?;
            let source = plan.source(&route.source)?;
            Some(Recorder {
                records: JoinRecords::new(plan.state_uri(source), &plan.state.database, &live.table),
                source: source.uri.clone(),
                with_ids: live.records_ids(),
                with_values: live.searched.is_none(),
            })
        });
        Self { options: options.clone(), recorder }
    }
}

impl Runtime for Joining {
    fn applies_to(&self, _: &Route, event: &Event) -> bool {
        // A delete that is replayed, or is for only some sinks, may be of a document that exists again.
        let is_final = event.op == Op::Delete && !event.replayed && event.recipients.is_none();
        event.document.is_some() || (is_final && self.recorder.is_some())
    }

    fn run<'a>(&'a self, step: &'a str, finder: &'a Arc<dyn Finder>, slots: Vec<&'a mut Slot>) -> Running<'a> {
        Box::pin(async move {
            let Some(recorder) = &self.recorder else { return lookup(step, &self.options, finder, slots).await };
            for (db, mut slots) in by_database(&self.options, slots) {
                let joiner = Joiner { options: &self.options, finder, db: &db, with_ids: recorder.with_ids };
                if let Err(failure) = recorder.join(step, joiner, &mut slots).await {
                    batch::fail(&mut slots, &failure);
                }
            }
        })
    }
}

impl Recorder {
    /// Looks up, records and looks up again, until each result has only links that were recorded before it was read.
    async fn join(&self, step: &str, joiner: Joiner<'_>, slots: &mut [&mut Slot]) -> Result<(), Failure> {
        let documents = Vec::from_iter(slots.iter().map(|slot| slot.event.document.clone()));
        let (owners, mut writes) = owners(slots);
        let keys = Vec::from_iter(owners.iter().map(|owner| owner.key.clone()));
        let mut unsure = Vec::from_iter(owners.into_iter().zip(self.records.get(&keys).await?));
        let mut results = Vec::<Option<Joined>>::from_iter(slots.iter().map(|_| None));
        let mut due = Vec::from_iter((0..slots.len()).filter(|at| documents[*at].is_some()));
        let any_id = Link::any_id(joiner.db);
        for round in 1.. {
            let asked: Vec<Doc> = due.iter().filter_map(|at| documents[*at].clone()).collect();
            let found = joiner.join(&asked).await.map_err(|error| batch::search_failure(step, &error))?;
            due.drain(..).zip(found).for_each(|(at, joined)| results[at] = Some(joined));
            if round > MAX_ROUNDS {
                break;
            }
            let read_at = last_search_time(&self.source).await?;
            let mut first_writes = Vec::new();
            unsure.retain_mut(|(owner, links)| {
                let mut now = BTreeSet::new();
                for (document, joined) in
                    owner.slots.iter().filter_map(|at| documents[*at].as_ref().zip(results[*at].as_ref()))
                {
                    now.extend(&joined.ids);
                    if self.with_values {
                        let values = join_values(document.value(), &joiner.options.lookup.local_field);
                        now.extend(values.into_iter().map(|value| Link::value(joiner.db, value)));
                    }
                }
                let is_new = !now.is_subset(&links.now);
                if owner.only_adds {
                    now.extend(&links.now);
                }
                if is_new && round == MAX_ROUNDS {
                    now.insert(any_id);
                }
                if now != links.now {
                    let list = if links.is_stored() { &mut writes } else { &mut first_writes };
                    links.replace(now, owner.version, read_at);
                    list.push(links.write(owner.key.clone()));
                }
                if is_new {
                    due.extend(&owner.slots);
                }
                is_new
            });
            if !first_writes.is_empty() || !writes.is_empty() {
                self.records.write(&first_writes, &std::mem::take(&mut writes)).await?;
            }
            if due.is_empty() {
                break;
            }
        }
        for (slot, joined) in slots.iter_mut().zip(results) {
            if let Some((document, joined)) = slot.event.document.as_mut().zip(joined) {
                *document = joined.attach(joiner.options, document);
            }
        }
        Ok(())
    }
}

/// The stored documents that the slots hold, and the writes that remove the records of the deleted ones.
fn owners(slots: &[&mut Slot]) -> (Vec<Owner>, Vec<Write>) {
    let (mut owners, mut deleted) = (HashMap::<Key, Owner>::new(), HashMap::new());
    for (at, Slot { event, .. }) in slots.iter().map(|slot| &**slot).enumerate() {
        let Some(key) = Key::of(event) else { continue };
        if event.document.is_none() {
            deleted.insert(key, event.version);
            continue;
        }
        let owner = owners.entry(key.clone()).or_insert(Owner { key, slots: Vec::new(), version: 0, only_adds: false });
        owner.slots.push(at);
        owner.version = owner.version.max(event.version);
        owner.only_adds |= event.replayed;
    }
    let gone = deleted.into_iter().filter(|(key, _)| !owners.contains_key(key));
    let removals = gone.map(|(key, version)| Write::Remove { key, version }).collect();
    (owners.into_values().collect(), removals)
}
