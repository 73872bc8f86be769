//! Applies a holding step to batches of events, and releases what is due. The caller passes in the time.
//!
//! A released batch is stored first, and only then are its records changed. After a crash between the two, `recover` finishes
//! the change. So a released event is never merged with later ones, and each repeat of it is the same.

use std::{collections::HashMap, time::Duration};

use opgate_bus::{Fault, HoldOutput, pack_events, unpack_events};
use opgate_config::{Debounce, Plan, Route, Step, Timer};
use opgate_event::{Event, Op};
use opgate_mongo::state::{Key, Removed, Write};

use super::{debounce, held::Held, store::Store, timer::Timers};

const MAX_EVENTS: usize = 2000;
const MAX_RELEASED_BYTES: usize = 2 << 20;

pub enum Rule {
    Debounce(Debounce),
    Timer(Box<Timers>),
}

pub struct Holder<S> {
    pub store: S,
    rule: Rule,
    pub waiting: u64,
    /// The least `time` of the documents that wait.
    first: Option<i64>,
    /// The number of the last batch that was released.
    pub last_batch: u64,
}

/// A document's record as it is stored, with its version, and as it is to be.
#[derive(Default)]
struct Entry {
    stored: Option<(Held, u64)>,
    held: Option<Held>,
}

type Entries = HashMap<Key, Entry>;

impl Rule {
    pub fn of(plan: &Plan, route: &Route) -> Option<Self> {
        match route.holding_step()? {
            Step::Debounce(options) => Some(Self::Debounce(options.clone())),
            Step::Timer(options) => Some(Self::Timer(Box::new(Timers::new(plan, route, options.clone())))),
            _ => None,
        }
    }

    /// For a step that the route no longer has. It is only closed, so its options do not matter.
    pub fn removed(plan: &Plan, route: &Route, step: &str) -> Option<Self> {
        let timer = Timer { at: None, delay: 0, fires_overdue: false };
        match step {
            "debounce" => Some(Self::Debounce(Debounce { period: Duration::ZERO, max_wait: None })),
            "timer" => Some(Self::Timer(Box::new(Timers::new(plan, route, timer)))),
            _ => None,
        }
    }

    fn delay(&self) -> i64 {
        if let Self::Timer(timers) = self { timers.options.delay } else { 0 }
    }
}

impl<S: Store> Holder<S> {
    pub async fn open(store: S, rule: Rule) -> Result<Self, Fault> {
        let mut holder = Self { waiting: store.count_waiting().await?, store, rule, first: None, last_batch: 0 };
        holder.find_first().await?;
        Ok(holder)
    }

    pub fn next_due(&self) -> Option<i64> {
        self.first.map(|time| time.saturating_add(self.rule.delay()))
    }

    /// The next batch after `last_batch` that an earlier run released. Call it until it gives None, before anything else.
    pub async fn recover(&mut self) -> Result<Option<HoldOutput>, Fault> {
        let Some((batch, packed)) = self.store.released_after(self.last_batch).await? else { return Ok(None) };
        let (events, mut output) = (unpack_events(packed)?, HoldOutput { batch, ..HoldOutput::default() });
        let mut rest = &events[..];
        while !rest.is_empty() {
            let (count, mut entries) = self.load(&keys_of(rest)).await?;
            for event in &rest[..count] {
                let Some(key) = Key::by_value(event) else { continue };
                let held = &mut entries.entry(key).or_default().held;
                match &self.rule {
                    Rule::Debounce(_) => debounce::recover(held, event, &mut output),
                    Rule::Timer(timers) => timers.recover(held, event, &mut output),
                }
            }
            self.save(entries).await?;
            rest = &rest[count..];
        }
        self.last_batch = batch;
        Ok(Some(output))
    }

    /// Takes the first of the events, and says how many. That is none while earlier events must be released first.
    pub async fn take(&mut self, events: &[Event], now: i64) -> Result<(usize, HoldOutput), Fault> {
        let keys = keys_of(events);
        if keys.is_empty() {
            return self.take_other(&events[0], now).await;
        }
        let (count, mut entries) = self.load(&keys).await?;
        let (mut output, mut has_released) = (HoldOutput::default(), false);
        for (key, event) in keys.into_iter().zip(&events[..count]) {
            let held = &mut entries.entry(key).or_default().held;
            match &self.rule {
                Rule::Debounce(options) => has_released |= debounce::take(options, held, event, now, &mut output),
                Rule::Timer(timers) => timers.take(held, event, &mut output),
            }
        }
        if has_released {
            self.store_released(&mut output, now).await?;
        }
        self.save(entries).await?;
        Ok((count, output))
    }

    /// Before a collection goes, its held events are released, and its timers cancelled. The timers of a collection that
    /// a rename replaces stay, and the new documents decide them when they are due.
    async fn take_other(&mut self, event: &Event, now: i64) -> Result<(usize, HoldOutput), Fault> {
        if matches!(event.op, Op::Drop | Op::Rename) && !event.replayed {
            let replaced = event.renamed_to().filter(|_| matches!(self.rule, Rule::Debounce(_)));
            let namespaces = [&*event.namespace].into_iter().chain(&replaced).map(ToString::to_string).collect();
            let removed = Removed { namespaces, version: event.version };
            let mut entries = self.load_waiting(i64::MAX, Some(&removed)).await?;
            if !entries.is_empty() {
                if matches!(self.rule, Rule::Timer(_)) {
                    entries.iter_mut().for_each(|(_, entry)| entry.held = None);
                }
                return Ok((0, self.release_entries(entries, now).await?));
            }
        }
        Ok((1, HoldOutput { events: vec![event.clone()], ..HoldOutput::default() }))
    }

    /// One batch of what is due by `until`.
    pub async fn release(&mut self, until: i64, now: i64) -> Result<HoldOutput, Fault> {
        let entries = self.load_waiting(until.saturating_sub(self.rule.delay()), None).await?;
        if entries.is_empty() {
            // Something else has removed records.
            self.waiting = self.store.count_waiting().await?;
            self.find_first().await?;
        }
        self.release_entries(entries, now).await
    }

    /// One batch of what must not stay behind when the step is removed. Timers stay, in case it is put back.
    pub async fn close(&mut self, now: i64) -> Result<Option<HoldOutput>, Fault> {
        if matches!(self.rule, Rule::Timer(_)) || self.first.is_none() {
            return Ok(None);
        }
        self.release(i64::MAX, now).await.map(Some)
    }

    async fn release_entries(&mut self, mut entries: Vec<(Key, Entry)>, now: i64) -> Result<HoldOutput, Fault> {
        let mut output = HoldOutput::default();
        match &self.rule {
            Rule::Debounce(_) => {
                output.events.extend(entries.iter_mut().filter_map(|(_, it)| Some(it.held.take()?.event)))
            }
            Rule::Timer(timers) => {
                let mut due: Vec<_> = entries.iter_mut().filter_map(|(_, entry)| entry.held.as_mut()).collect();
                let events: Vec<&Event> = due.iter().map(|held| &held.event).collect();
                let documents = self.store.documents(&events).await?;
                for (held, document) in due.iter_mut().zip(documents) {
                    if let Some(document) = document {
                        timers.fire(held, document, now, &mut output);
                    }
                }
            }
        }
        if !output.events.is_empty() || !output.rejected.is_empty() {
            self.store_released(&mut output, now).await?;
        }
        self.save(entries).await?;
        Ok(output)
    }

    async fn store_released(&mut self, output: &mut HoldOutput, now: i64) -> Result<(), Fault> {
        // Going by the clock keeps the number apart from that of a write which a former owner left in flight.
        self.last_batch = (self.last_batch + 1).max(now.max(0) as u64 * 1000);
        output.batch = self.last_batch;
        // A timer that failed when it was due is stored too, since nothing else would bring its dead letter back.
        let events = output.events.iter().chain(output.rejected.iter().map(|(event, _)| event));
        let packed = pack_events(events.cloned());
        self.store.store_released(output.batch, &packed).await
    }

    /// One batch of the records whose time is at most `until`, in order.
    async fn load_waiting(&self, until: i64, only: Option<&Removed>) -> Result<Vec<(Key, Entry)>, Fault> {
        let (mut keys, mut bytes) = (Vec::new(), 0);
        for (key, _, size) in self.store.waiting(until, only, MAX_EVENTS).await? {
            keys.extend((bytes < MAX_RELEASED_BYTES).then_some(key));
            bytes += size;
        }
        let mut entries = Vec::from_iter(self.load(&keys).await?.1);
        entries.sort_by_key(|(_, entry)| {
            entry.held.as_ref().map(|held| (held.time, held.event.version, held.event.ordinal))
        });
        Ok(entries)
    }

    /// The records of as many of the first keys as fit in memory, and how many keys that is.
    async fn load(&self, mut keys: &[Key]) -> Result<(usize, Entries), Fault> {
        while !keys.is_empty() {
            let Some(records) = self.store.get(keys).await? else {
                keys = &keys[..keys.len() / 2];
                continue;
            };
            let mut entries = Entries::new();
            for (key, record) in records {
                let held = Held::from_record(&record).ok_or_else(|| self.store.damaged())?;
                entries.insert(key, Entry { stored: Some((held.clone(), record.version)), held: Some(held) });
            }
            return Ok((keys.len(), entries));
        }
        Ok((0, Entries::new()))
    }

    async fn save(&mut self, entries: impl IntoIterator<Item = (Key, Entry)>) -> Result<(), Fault> {
        let (mut writes, mut first_has_moved) = (Vec::new(), false);
        for (key, Entry { stored, held }) in entries {
            let (stored, version) = stored.map_or((None, 0), |(stored, version)| (Some(stored), version));
            if stored == held {
                continue;
            }
            let [old, new] = [&stored, &held].map(|held| held.as_ref().and_then(|held| held.time));
            self.waiting = (self.waiting + u64::from(new.is_some())).saturating_sub(u64::from(old.is_some()));
            first_has_moved |= old.is_some() && old <= self.first;
            self.first = self.first.into_iter().chain(new).min();
            writes.push(match held {
                Some(held) => held.to_write(key, version.max(held.event.version)),
                None => Write::Remove { key, version },
            });
        }
        self.store.write(&writes).await?;
        if first_has_moved { self.find_first().await } else { Ok(()) }
    }

    async fn find_first(&mut self) -> Result<(), Fault> {
        self.first = self.store.waiting(i64::MAX, None, 1).await?.pop().map(|(_, time, _)| time);
        Ok(())
    }
}

/// The keys of the first events, up to one that concerns no document.
fn keys_of(events: &[Event]) -> Vec<Key> {
    events.iter().take(MAX_EVENTS).map_while(|event| Key::by_value(event).filter(|_| event.op.is_document())).collect()
}
