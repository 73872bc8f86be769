//! Followed documents and members in the state database: one read for each batch and route, and a write only when something changed.

use std::pin::pin;

use futures::{
    StreamExt,
    future::{try_join, try_join_all},
};
use opgate_bus::Fault;
use opgate_config::{Matcher, Plan, Source};
use opgate_event::{Event, Namespace, Op};
use opgate_mongo::state::{Key, Record, StateError, Table, Write};

use super::{
    followed::{Documents, Entry, Followed, Mark, key_of},
    membership::Membership,
    spans::Spans,
};
use crate::rule::Rule;

const ENDED_AT_ONCE: usize = 1000;

/// Empty, and never connected, if no route has `follow` or `when`.
pub struct Store(Vec<Follower>);

struct Follower {
    /// The route's index in the plan.
    index: usize,
    matcher: Matcher,
    name: String,
    table: Table,
}

impl Store {
    pub async fn open(plan: &Plan, source: &Source, rules: &[Rule]) -> Result<Self, Fault> {
        let mut followers = Vec::new();
        for rule in rules.iter().filter(|rule| rule.has_state()) {
            let uri = plan.state_uri(source).resolve().map_err(Fault::new)?;
            let mongo = opgate_mongo::connect(&uri).await?;
            let name = format!("follow.{}", rule.route.id);
            let table = Table::new(&mongo, &plan.state.database, &name).with_marks();
            followers.push(Follower { index: rule.index, matcher: rule.route.matcher.clone(), name, table });
        }
        Ok(Self(followers))
    }

    pub async fn load(&self, events: &[Event]) -> Result<Followed, Fault> {
        let loaded = try_join_all(self.0.iter().map(|follower| follower.load(events))).await.map_err(fault)?;
        Ok(Followed(self.0.iter().map(|follower| follower.index).zip(loaded).collect()))
    }

    pub async fn save(&self, mut followed: Followed) -> Result<(), Fault> {
        let saves = self.0.iter().map(|follower| follower.save(followed.0.remove(&follower.index).unwrap_or_default()));
        try_join_all(saves).await.map(drop).map_err(fault)
    }

    /// Ends the following in collections that these events drop or replace. No replay crosses such an event.
    pub async fn end_with_collections(&self, events: &[Event]) -> Result<(), Fault> {
        if self.0.is_empty() {
            return Ok(());
        }
        for event in events.iter().filter(|event| matches!(event.op, Op::Drop | Op::Rename) && !event.replayed) {
            try_join_all(self.0.iter().map(|follower| follower.end_with_collection(event))).await.map_err(fault)?;
        }
        Ok(())
    }
}

impl Follower {
    fn covers(&self, namespace: &Namespace) -> bool {
        self.matcher.covers(&namespace.db, &namespace.collection)
    }

    fn entry(&self, record: &Record) -> Result<Entry, StateError> {
        let read = Spans::from_record(&record.value).zip(Membership::from_record(&record.value));
        let (spans, membership) = read.ok_or_else(|| StateError::Damaged { table: self.name.clone() })?;
        Ok(Entry { spans, membership, is_stored: true, version: record.version, edited: false })
    }

    async fn load(&self, events: &[Event]) -> Result<Documents, StateError> {
        let covered = events.iter().filter(|event| self.covers(&event.namespace));
        let keys: Vec<_> = covered.filter_map(|event| key_of(&self.matcher, event)).collect();
        let mut documents = Documents::default();
        for (key, record) in self.table.get(&keys).await? {
            let entry = self.entry(&record)?;
            documents.marks.extend(record.mark.map(|mark| (key.clone(), Mark::Stored(mark))));
            documents.entries.insert(key, entry);
        }
        Ok(documents)
    }

    /// Marks go last, so that the router never takes a document back before its spans are stored.
    async fn save(&self, Documents { entries, marks }: Documents) -> Result<(), StateError> {
        let (mut old, mut new) = (Vec::new(), Vec::new());
        for (key, entry) in entries.into_iter().filter(|(_, entry)| entry.edited) {
            let writes = if entry.is_stored { &mut old } else { &mut new };
            writes.push(entry.write(key));
        }
        try_join(self.table.write(&old), self.table.write_new(&new)).await?;
        let write = |(key, mark)| match mark {
            Mark::Stored(_) => None,
            Mark::New(mark) => Some(Write::Mark { key, mark, first_value: Spans::default().to_record() }),
            Mark::Finished(mark) => Some(Write::Unmark { key, mark }),
        };
        let writes: Vec<_> = marks.into_iter().filter_map(write).collect();
        self.table.write(&writes).await
    }

    /// Closes the spans of a collection that is gone, and of one that it replaced. The records stay until they expire,
    /// since deferred events from before may still need them.
    async fn end_with_collection(&self, event: &Event) -> Result<(), StateError> {
        let names = [Some(Namespace::clone(&event.namespace)), event.renamed_to()];
        let gone: Vec<_> = names.into_iter().flatten().filter(|name| self.covers(name)).collect();
        if gone.is_empty() {
            return Ok(());
        }
        let is_gone = |db: &str, collection: &str| gone.iter().any(|it| it.db == db && it.collection == collection);
        let mut chunks = pin!(self.table.older_than(event.version).await?.chunks(ENDED_AT_ONCE));
        while let Some(chunk) = chunks.next().await {
            let mut writes = Vec::new();
            for record in chunk {
                let (key, record) = record?;
                if !key.parts().is_some_and(|(db, collection, _)| is_gone(db, collection)) {
                    continue;
                }
                let (mut entry, last) = (self.entry(&record)?, event.version.saturating_sub(1));
                // Deferred events must still find their transitions. The next insert of the `_id` starts afresh anyway.
                if record.mark.is_none() {
                    entry.membership.end(last);
                }
                if entry.spans.apply(Op::Delete, last, false) || entry.membership.edited {
                    writes.push(Entry { version: event.version, ..entry }.write(key));
                }
            }
            self.table.write(&writes).await?;
        }
        Ok(())
    }
}

impl Entry {
    fn write(&self, key: Key) -> Write {
        let (version, mut value) = (self.version, self.spans.to_record());
        self.membership.add_to(&mut value);
        match self.spans.is_open() || self.membership.is_member() || self.membership.is_in_doubt() {
            true => Write::Put { key, version, value },
            false => Write::Retire { key, version, value },
        }
    }
}

fn fault(error: StateError) -> Fault {
    Fault::new(format!("a route with `follow` or `when` needs the state database: {error}")).fix(error.fix())
}
