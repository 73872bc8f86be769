//! Seeded comparisons of both steps with a simple reference, through crashes at any write.

use std::{
    collections::{BTreeMap, HashMap},
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering},
    },
};

use bson::{Bson, DateTime, Document, RawDocumentBuf, doc};
use fastrand::Rng;
use opgate_bus::{Fault, HoldOutput};
use opgate_config::{ConfigSource, Plan};
use opgate_event::{Doc, Event, EventId, Namespace, Op, apply_changes};
use opgate_mongo::state::{Key, Record, Removed, Write};

use super::{
    holder::{Holder, Rule},
    offline::MemoryStore,
    store::Store,
};

const SEEDS: u64 = 60;
const TICKS: i64 = 120;
/// In ticks, which are milliseconds.
const PERIOD: i64 = 4;
const MAX_WAIT: i64 = 11;

/// A store that outlives its holders. A write fails, perhaps half done, when `writes_left` runs out.
#[derive(Clone, Default)]
struct Crashing(Arc<(MemoryStore, AtomicUsize)>);

impl Crashing {
    fn is_alive(&self) -> Result<(), Fault> {
        self.0
            .1
            .fetch_update(Ordering::Relaxed, Ordering::Relaxed, |left| left.checked_sub(1))
            .map(drop)
            .map_err(Fault::new)
    }
}

impl Store for Crashing {
    async fn get(&self, keys: &[Key]) -> Result<Option<HashMap<Key, Record>>, Fault> {
        if keys.len() > 3 { Ok(None) } else { self.0.0.get(keys).await }
    }

    async fn write(&self, writes: &[Write]) -> Result<(), Fault> {
        for write in writes.chunks(1) {
            self.is_alive()?;
            self.0.0.write(write).await?;
        }
        self.is_alive()
    }

    async fn waiting(&self, until: i64, only: Option<&Removed>, limit: usize) -> Result<Vec<(Key, i64, usize)>, Fault> {
        self.0.0.waiting(until, only, limit).await
    }

    async fn count_waiting(&self) -> Result<u64, Fault> {
        self.0.0.count_waiting().await
    }

    async fn store_released(&self, number: u64, batch: &[u8]) -> Result<(), Fault> {
        self.is_alive()?;
        self.0.0.store_released(number, batch).await
    }

    async fn released_after(&self, number: u64) -> Result<Option<(u64, Vec<u8>)>, Fault> {
        self.0.0.released_after(number).await
    }

    async fn documents(&self, events: &[&Event]) -> Result<Vec<Option<Option<Doc>>>, Fault> {
        self.0.0.documents(events).await
    }

    fn damaged(&self) -> Fault {
        self.0.0.damaged()
    }
}

fn raw(document: &Document) -> Doc {
    RawDocumentBuf::try_from(document).unwrap().into()
}

fn parsed(document: &Doc) -> Document {
    Document::try_from(&**document).unwrap()
}

fn id_of(event: &Event) -> i64 {
    event.document_id().unwrap().as_i64().unwrap()
}

/// Random changes to five documents. Those that are not `open` are excluded if `is_matched`.
fn history(rng: &mut Rng, is_matched: bool) -> Vec<Event> {
    let namespace = Arc::new(Namespace { source: "s".into(), db: "a".into(), collection: "b".into() });
    let (mut documents, mut events) = (HashMap::<i32, Doc>::new(), Vec::new());
    for time in (0..TICKS / 2).flat_map(|time| [time, time]) {
        let (id, number) = (rng.i32(0..5), events.len() as u64 + 1);
        if rng.u8(..3) == 0 {
            continue;
        }
        let date = DateTime::from_millis(time + rng.i64(-3..15));
        let fresh = doc! {"_id": id, "open": true, "at": date, "box": {"n": time}};
        let changes = match rng.u8(..6) {
            0 => doc! {"updated": {"open": rng.bool()}},
            1 => doc! {"updated": {"at": date}},
            2 => doc! {"updated": {"box": {"m": time}}},
            3 => doc! {"updated": {}, "removed": ["box.n"]},
            _ => doc! {"updated": {"box.n": time}},
        };
        let before = documents.remove(&id);
        let (op, document, changes) = match (&before, rng.u8(..10)) {
            (None, _) => (Op::Insert, Some(raw(&fresh)), None),
            (_, 0) => (Op::Delete, None, None),
            (_, 1) => (Op::Replace, Some(raw(&fresh)), None),
            (Some(before), _) => (Op::Update, Some(apply_changes(before, &raw(&changes))), Some(raw(&changes))),
        };
        documents.extend(document.clone().map(|document| (id, document)));
        let excluded = is_matched && document.as_ref().is_some_and(|document| !document.get_bool("open").unwrap());
        let (key, base) = (Some(raw(&doc! {"_id": id})), Event::new(EventId(number.into()), op, namespace.clone()));
        events.push(Event { key, time, version: number, ordinal: 1, document, before, changes, excluded, ..base });
    }
    events
}

fn plan(step: &str) -> Plan {
    let config = format!(
        "sources: {{s: {{uri: 'mongodb://localhost'}}}}\n\
         routes: [{{name: r, match: {{namespace: a.b, query: {{open: true}}}}, steps: [{step}], sinks: [log]}}]"
    );
    Plan::check(&ConfigSource::from_text("opgate.yaml", config)).unwrap()
}

fn rule(plan: &Plan) -> Rule {
    Rule::of(plan, &plan.routes[0]).unwrap()
}

/// What goes on, and at which tick. With `crashes`, the holder is often killed, and goes back to a position saved earlier.
async fn run(step: &str, events: &[Event], mut crashes: Option<Rng>) -> Vec<(i64, Event)> {
    let plan = plan(step);
    let (store, mut sent, mut holder) = (Crashing::default(), Vec::new(), None);
    // How many events are taken, and the last batch that is finished.
    let (mut position, mut saved) = ((0, 0), (0, 0));
    for now in 0..TICKS {
        let arrived = events.partition_point(|event| event.time <= now);
        for event in events.iter().filter(|event| event.time == now) {
            store.0.0.documents.apply(event);
        }
        loop {
            let lifetime = crashes.as_mut().and_then(|rng| (rng.u8(..4) == 0).then(|| rng.usize(..6)));
            store.0.1.store(lifetime.unwrap_or(usize::MAX), Ordering::Relaxed);
            let tick = async {
                let mut send = |output: HoldOutput, position: &mut (usize, u64)| {
                    assert!(output.rejected.is_empty());
                    position.1 = position.1.max(output.batch);
                    sent.extend(output.events.into_iter().map(|event| (now, event)));
                };
                let mut running = match holder.take() {
                    Some(running) => running,
                    None => {
                        let mut opened = Holder::open(store.clone(), rule(&plan)).await?;
                        (position, opened.last_batch) = (saved, saved.1);
                        while let Some(output) = opened.recover().await? {
                            send(output, &mut position);
                        }
                        opened
                    }
                };
                while position.0 < arrived {
                    let (taken, output) = running.take(&events[position.0..arrived], now).await?;
                    position.0 += taken;
                    send(output, &mut position);
                }
                while running.next_due().is_some_and(|due| due <= now) {
                    send(running.release(now, now).await?, &mut position);
                }
                assert_eq!(running.waiting, store.count_waiting().await?);
                Ok::<_, Fault>(running)
            };
            holder = tick.await.ok();
            if holder.is_some() {
                break;
            }
        }
        if crashes.as_mut().is_none_or(|rng| rng.u8(..3) == 0) {
            saved = position;
        }
    }
    sent
}

/// The changes that belong together, and when they are due.
fn bursts(events: &[Event]) -> Vec<(i64, Vec<&Event>)> {
    let (mut open, mut done) = (BTreeMap::<i64, Vec<&Event>>::new(), Vec::new());
    for now in 0..TICKS {
        for event in events.iter().filter(|event| event.time == now) {
            let burst = open.entry(id_of(event)).or_default();
            if burst.last().is_some_and(|last| last.op == Op::Delete) {
                done.push((now, std::mem::take(burst)));
            }
            burst.push(event);
        }
        let is_due = |burst: &[&Event]| burst[0].time + MAX_WAIT <= now || burst[burst.len() - 1].time + PERIOD <= now;
        done.extend(open.extract_if(.., |_, burst| is_due(burst)).map(|(_, burst)| (now, burst)));
    }
    done
}

fn debounce() -> String {
    format!("debounce: {{period: {PERIOD}ms, max_wait: {MAX_WAIT}ms}}")
}

#[tokio::test]
async fn debounce_sends_each_burst_as_one_event_when_it_is_due() {
    for seed in 0..SEEDS {
        let events = history(&mut Rng::with_seed(seed), false);
        let (mut expected, mut sent) = (bursts(&events), run(&debounce(), &events, None).await);
        expected.sort_by_key(|(_, burst)| id_of(burst[0]));
        sent.sort_by_key(|(_, event)| id_of(event));
        assert_eq!(sent.len(), expected.len(), "seed {seed}");
        for ((at, event), (due, burst)) in sent.iter().zip(&expected) {
            let (first, last, has) = (burst[0], burst[burst.len() - 1], |op| burst.iter().any(|it| it.op == op));
            let op = [Op::Delete, Op::Insert, Op::Replace].into_iter().find(|op| has(*op)).unwrap_or(Op::Update);
            assert_eq!((at, event.id, event.op, &event.document), (due, last.id, op, &last.document), "seed {seed}");
            if first.op != Op::Insert {
                assert_eq!(event.before, first.before, "seed {seed}");
            }
            let applied = event.before.as_ref().zip(event.changes.as_ref()).map(|(old, new)| apply_changes(old, new));
            let expected = last.document.as_ref().filter(|_| op == Op::Update);
            assert_eq!(applied.as_ref().map(parsed), expected.map(parsed), "seed {seed}");
        }
    }
}

#[tokio::test]
async fn through_crashes_debounce_loses_no_delete_and_ends_on_the_newest_change() {
    for seed in 0..SEEDS {
        let events = history(&mut Rng::with_seed(seed), false);
        let sent = run(&debounce(), &events, Some(Rng::with_seed(seed))).await;
        for delete in events.iter().filter(|event| event.op == Op::Delete) {
            assert!(sent.iter().any(|(_, event)| (event.id, event.op) == (delete.id, Op::Delete)), "seed {seed}");
        }
        for id in 0..5 {
            let own = Vec::from_iter(sent.iter().map(|(_, event)| event).filter(|event| id_of(event) == id));
            let newest = events.iter().rfind(|event| id_of(event) == id).unwrap();
            assert_eq!(
                own.last().map(|last| (last.id, &last.document)),
                Some((newest.id, &newest.document)),
                "seed {seed}"
            );
            // Nothing arrives for the first time after a later change has.
            for (at, event) in own.iter().enumerate().filter(|(_, event)| event.op == Op::Delete) {
                let is_repeat = own[..at].iter().any(|earlier| earlier.id == event.id);
                assert!(is_repeat || own[..at].iter().all(|earlier| earlier.id < event.id), "seed {seed}");
            }
        }
    }
}

/// `(tick, document, due)` for each firing. With `is_dated` a timer counts from `at`, and else from the last change.
fn firings(events: &[Event], is_dated: bool, delay: i64) -> Vec<(i64, i64, i64)> {
    let (mut timers, mut fired, mut all) = (BTreeMap::new(), HashMap::new(), Vec::new());
    for now in 0..TICKS {
        for event in events.iter().filter(|event| event.time == now) {
            let id = id_of(event);
            timers.remove(&id);
            match &event.document {
                None => drop(fired.remove(&id)),
                Some(_) if event.excluded => {}
                Some(_) if !is_dated => drop(timers.insert(id, now + delay)),
                Some(document) => {
                    let due = document.get_datetime("at").unwrap().timestamp_millis() + delay;
                    timers.extend((fired.get(&id) != Some(&due)).then_some((id, due)));
                }
            }
        }
        for (id, due) in timers.extract_if(.., |_, due| *due <= now) {
            fired.insert(id, due);
            all.push((now, id, due));
        }
    }
    all
}

#[tokio::test]
async fn timers_fire_as_the_reference_does_and_a_repeat_is_the_same_event() {
    for (seed, is_dated) in (0..SEEDS).flat_map(|seed| [(seed, true), (seed, false)]) {
        let (step, delay) = if is_dated { ("timer: {at: at, offset: -2ms}", -2) } else { ("timer: {after: 5ms}", 5) };
        let events = history(&mut Rng::with_seed(seed), true);
        let (mut seen, mut fired) = (HashMap::new(), Vec::new());
        for (at, event) in run(step, &events, Some(Rng::with_seed(seed))).await {
            if let Some(first) = seen.insert(event.id, event.clone()) {
                assert_eq!(first, event, "seed {seed}");
                continue;
            }
            let then = events.iter().rfind(|change| change.key == event.key && change.time <= at).unwrap();
            assert_eq!((event.op, &event.document), (Op::Read, &then.document), "seed {seed}");
            let Some(Bson::DateTime(due)) = parsed(event.details.as_ref().unwrap()).remove("due") else { panic!() };
            fired.push((at, id_of(&event), due.timestamp_millis()));
        }
        fired.sort_unstable();
        assert_eq!(fired, firings(&events, is_dated, delay), "seed {seed}: {step}");
    }
}

/// A change of one open document with this date.
fn change(op: Op, version: u64, shard: i32, at: Bson) -> Event {
    let namespace = Arc::new(Namespace { source: "s".into(), db: "a".into(), collection: "b".into() });
    let key = Some(raw(&doc! {"shard": shard, "_id": 1}));
    let document = (op != Op::Delete).then(|| raw(&doc! {"_id": 1, "open": true, "at": at}));
    let id = EventId(u128::from(version) << 8 | shard as u128);
    Event { key, document, version, time: version as i64, ordinal: 1, ..Event::new(id, op, namespace) }
}

/// A new holder on the store, which fails after this many writes.
async fn reopen(store: &Crashing, step: &str, writes: usize) -> Holder<Crashing> {
    store.0.1.store(writes, Ordering::Relaxed);
    Holder::open(store.clone(), rule(&plan(step))).await.unwrap()
}

#[tokio::test]
async fn what_was_merged_into_a_released_event_is_not_sent_after_it() {
    let (store, step) = (Crashing::default(), debounce());
    let events = [(Op::Replace, 1), (Op::Delete, 2), (Op::Insert, 3)].map(|(op, at)| change(op, at, 0, Bson::Null));
    reopen(&store, &step, usize::MAX).await.take(&events[..1], 1).await.unwrap();
    assert!(reopen(&store, &step, 1).await.take(&events[1..], 2).await.is_err());
    let mut holder = reopen(&store, &step, usize::MAX).await;
    assert_eq!(holder.recover().await.unwrap().unwrap().events[0].op, Op::Delete);
    assert_eq!(holder.next_due(), None);
}

#[tokio::test]
async fn an_event_too_large_to_hold_is_repeated_though_a_later_one_is_held() {
    let insert = change(Op::Insert, 1, 0, "x".repeat(5 << 20).into());
    let with_large_pre_image = Event { before: insert.document.clone(), ..change(Op::Update, 1, 0, Bson::Null) };
    for large in [insert, with_large_pre_image] {
        let (store, events) = (Crashing::default(), [large, change(Op::Update, 2, 0, Bson::Null)]);
        for _ in 0..2 {
            let mut holder = reopen(&store, &debounce(), usize::MAX).await;
            let (_, output) = holder.take(&events, 2).await.unwrap();
            assert_eq!(Vec::from_iter(output.events.iter().map(|event| event.version)), [1], "{}", events[0].op);
            assert!(holder.next_due().is_some());
        }
    }
}

#[tokio::test]
async fn the_dead_letter_of_a_timer_that_is_due_comes_again_after_a_crash() {
    let (store, step) = (Crashing::default(), "timer: {at: at}");
    let mut holder = reopen(&store, step, usize::MAX).await;
    holder.take(&[change(Op::Insert, 1, 0, DateTime::from_millis(5).into())], 1).await.unwrap();
    store.0.0.documents.apply(&change(Op::Replace, 2, 0, "soon".into()));
    let first = holder.release(5, 5).await.unwrap().rejected;
    let again = reopen(&store, step, usize::MAX).await.recover().await.unwrap().unwrap();
    assert_eq!((first.len(), again.events.len(), again.rejected.len()), (1, 0, 1));
    assert_eq!(first[0].0.id, again.rejected[0].0.id);
}

#[tokio::test]
async fn a_move_between_shards_neither_cancels_a_timer_nor_fires_it_again() {
    let on = |shard, op, version| change(op, version, shard, DateTime::from_millis(20).into());
    for (deleted, inserted) in [(10, 10), (10, 11), (11, 10), (30, 30), (30, 31), (31, 30)] {
        let delete = Event { has_moved: true, ..on(1, Op::Delete, deleted) };
        let added = Event { has_moved: true, id: EventId(0), ordinal: 2, ..on(2, Op::Insert, deleted) };
        let events = [on(1, Op::Insert, 1), on(2, Op::Insert, inserted), delete, added];
        let store = Crashing::default();
        store.0.0.documents.apply(&events[0]);
        let (mut holder, mut fired) = (reopen(&store, "timer: {at: at}", usize::MAX).await, 0);
        for now in 0..40 {
            for event in events.iter().filter(|event| event.time == now) {
                holder.take(std::slice::from_ref(event), now).await.unwrap();
            }
            fired += holder.release(now, now).await.unwrap().events.len();
        }
        assert_eq!(fired, 1, "deleted at {deleted}, inserted at {inserted}");
    }
}

#[tokio::test]
async fn an_update_whose_document_was_not_found_leaves_the_timer() {
    let on = |op, version| change(op, version, 1, DateTime::from_millis(20).into());
    let mut holder = reopen(&Crashing::default(), "timer: {at: at}", usize::MAX).await;
    holder.take(&[on(Op::Insert, 1), Event { document: None, ..on(Op::Update, 2) }], 2).await.unwrap();
    assert_eq!(holder.next_due(), Some(20));
}
