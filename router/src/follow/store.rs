//! Followed documents in the state database: one read for each batch and route, and a write only when something changed.

use std::{collections::HashMap, pin::pin};

use futures::{StreamExt, future::try_join_all};
use opgate_bus::Fault;
use opgate_config::{Matcher, Plan, Source};
use opgate_event::{Event, Namespace, Op};
use opgate_mongo::state::{Key, Record, StateError, Table, Write};

use super::{Entry, Followed, Spans};
use crate::Routes;

const FORGOTTEN_AT_ONCE: usize = 1000;

/// Empty, and never connected, if no route follows.
pub(crate) struct Store(Vec<Follower>);

struct Follower {
    /// The route's index in the plan.
    index: usize,
    matcher: Matcher,
    name: String,
    table: Table,
}

impl Store {
    pub async fn open(plan: &Plan, source: &Source, routes: &Routes) -> Result<Self, Fault> {
        let mut followers = Vec::new();
        for rule in routes.rules.iter().filter(|rule| rule.follows) {
            let uri = plan.state_uri(source).resolve().map_err(Fault::new)?;
            let mongo = opgate_mongo::connect(&uri).await?;
            let name = format!("follow.{}", rule.route.id);
            let table = Table::new(&mongo, &plan.state.database, &name);
            followers.push(Follower { index: rule.index, matcher: rule.route.matcher.clone(), name, table });
        }
        Ok(Self(followers))
    }

    pub async fn load(&self, events: &[Event]) -> Result<Followed, Fault> {
        let loaded = try_join_all(self.0.iter().map(|follower| follower.load(events))).await.map_err(fault)?;
        Ok(Followed(self.0.iter().map(|follower| follower.index).zip(loaded).collect()))
    }

    pub async fn save(&self, mut followed: Followed, events: &[Event]) -> Result<(), Fault> {
        let saves = self.0.iter().map(|follower| follower.save(followed.0.remove(&follower.index), events));
        try_join_all(saves).await.map(drop).map_err(fault)
    }
}

impl Follower {
    fn covers(&self, namespace: &Namespace) -> bool {
        self.matcher.covers(&namespace.db, &namespace.collection)
    }

    async fn load(&self, events: &[Event]) -> Result<HashMap<Key, Entry>, StateError> {
        let keys: Vec<_> = events.iter().filter(|event| self.covers(&event.namespace)).filter_map(Key::of).collect();
        let entry = |(key, Record { version, value, .. })| {
            let spans = Spans::from_record(&value).ok_or_else(|| StateError::Damaged { table: self.name.clone() })?;
            Ok((key, Entry { spans, version, edited: false }))
        };
        self.table.get(&keys).await?.into_iter().map(entry).collect()
    }

    async fn save(&self, entries: Option<HashMap<Key, Entry>>, events: &[Event]) -> Result<(), StateError> {
        let write = |(key, Entry { spans, version, .. }): (Key, Entry)| match spans.is_open() {
            true => Write::Put { key, version, value: spans.to_record() },
            false => Write::Retire { key, version, value: spans.to_record() },
        };
        let writes: Vec<_> = entries.into_iter().flatten().filter(|(_, entry)| entry.edited).map(write).collect();
        self.table.write(&writes).await?;
        for event in events.iter().filter(|event| matches!(event.op, Op::Drop | Op::Rename) && !event.replayed) {
            self.forget(event).await?;
        }
        Ok(())
    }

    /// Removes the records of a collection that is gone, and of one that it replaced. No replay crosses such an event.
    async fn forget(&self, event: &Event) -> Result<(), StateError> {
        let names = [Some(Namespace::clone(&event.namespace)), event.renamed_to()];
        let gone: Vec<_> = names.into_iter().flatten().filter(|name| self.covers(name)).collect();
        if gone.is_empty() {
            return Ok(());
        }
        let is_gone = |db: &str, collection: &str| gone.iter().any(|it| it.db == db && it.collection == collection);
        let mut chunks = pin!(self.table.older_than(event.version).await?.chunks(FORGOTTEN_AT_ONCE));
        while let Some(chunk) = chunks.next().await {
            let mut writes = Vec::new();
            for record in chunk {
                let (key, _) = record?;
                if key.parts().is_some_and(|(db, collection, _)| is_gone(db, collection)) {
                    writes.push(Write::Remove { key, version: event.version });
                }
            }
            self.table.write(&writes).await?;
        }
        Ok(())
    }
}

fn fault(error: StateError) -> Fault {
    Fault::new(format!("`follow` needs the state database: {error}")).fix(error.fix())
}
