//! Random changes, reads, moves and crashes. In the end each sink must hold exactly the items that the parents have.

use std::{
    collections::{BTreeMap, HashSet},
    sync::{Arc, Mutex},
};

use bson::{RawArrayBuf, RawDocumentBuf, rawdoc};
use fastrand::Rng;
use opgate_config::{Route, Step};
use opgate_event::{Event, EventId, Op, Recipients, Value, text};

use super::{
    Unwind,
    store::{Memory, Store},
    tests::{UNWIND, event, plan},
};
use crate::{
    batch::{self, Slot},
    empty_finder,
    steps::Runtime,
};

const PARENTS: i32 = 4;
const ITEMS: u8 = 6;

#[derive(Clone)]
struct Product {
    is_listed: bool,
    skus: Vec<u8>,
    /// Tells the states of all products apart.
    stamp: i64,
}

struct Model {
    random: Rng,
    route: Route,
    /// Whether an update gets its document as it is when the event is read, or as it was.
    looks_up: bool,
    /// Whether that look-up is a step before `unwind`, so that a repeat may find another document.
    looks_up_again: bool,
    products: BTreeMap<i32, Product>,
    oplog: Vec<Event>,
    /// How much of the oplog is in the queue.
    tailed: usize,
    queue: Vec<Event>,
    /// How much of the queue has been run, and how much of that a crash would not repeat.
    done: usize,
    saved: usize,
    /// The results that a crash would lose.
    unsent: Vec<Event>,
    memory: Arc<Mutex<Memory>>,
    run: u64,
    /// For the webhook and the index, each item's stamp.
    sinks: [BTreeMap<String, i64>; 2],
    /// Where documents are exact, the webhook skips the ids that it has seen.
    seen: HashSet<EventId>,
}

#[tokio::test]
async fn sinks_converge_through_moves_reads_and_crashes() {
    let route = plan(UNWIND).unwrap().routes.remove(0);
    for seed in 0..200 {
        let mut model = Model::new(&route, seed);
        for _ in 0..4 {
            for _ in 0..30 {
                model.step().await;
            }
            model.settle().await;
            model.check(seed);
        }
    }
}

impl Model {
    fn new(route: &Route, seed: u64) -> Self {
        Self {
            random: Rng::with_seed(seed),
            route: route.clone(),
            looks_up: seed.is_multiple_of(2),
            looks_up_again: seed.is_multiple_of(4),
            products: BTreeMap::new(),
            oplog: Vec::new(),
            tailed: 0,
            queue: Vec::new(),
            done: 0,
            saved: 0,
            unsent: Vec::new(),
            memory: Arc::default(),
            run: 0,
            sinks: Default::default(),
            seen: HashSet::new(),
        }
    }

    async fn step(&mut self) {
        match self.random.u8(..20) {
            0..7 => self.write(),
            7..11 => self.tail(),
            11..15 => self.process().await,
            15 => self.send(),
            16 => self.reread(),
            17 => {
                let sinks = [&["r/rest", "r/elastic"][..], &["r/rest"], &["r/elastic"]][self.random.usize(..3)];
                let to =
                    Recipients { sinks: sinks.iter().map(|sink| (*sink).to_owned()).collect(), ..Default::default() };
                let id = self.random.i32(0..PARENTS);
                self.read(id, to);
            }
            18 => {
                self.send();
                self.saved = self.random.usize(self.saved..=self.done);
            }
            _ => {
                self.unsent.clear();
                (self.done, self.run) = (self.saved, self.run + 1);
            }
        }
    }

    fn write(&mut self) {
        let (id, count) = (self.random.i32(0..PARENTS), self.oplog.len());
        let op = if !self.products.contains_key(&id) { Op::Insert } else { Op::Update };
        let new = Product { is_listed: true, skus: Vec::new(), stamp: 0 };
        let (product, sku) = (self.products.entry(id).or_insert(new), self.random.u8(..ITEMS));
        product.stamp = count as i64;
        let choice = self.random.u8(..10);
        match choice {
            0 => product.is_listed = !product.is_listed,
            1 => {}
            _ if product.skus.contains(&sku) => product.skus.retain(|own| *own != sku),
            _ => product.skus.push(sku),
        }
        let op = if choice == 1 && op == Op::Update { Op::Delete } else { op };
        if op == Op::Delete {
            self.products.remove(&id);
        }
        // Some changes share a transaction.
        let last = self.oplog[self.tailed..].last().filter(|_| self.random.u8(..4) == 0);
        let (version, ordinal) = last.map_or((count as u64 + 1, 1), |last| (last.version, last.ordinal + 1));
        self.oplog.push(Event { id: EventId(count as u128), version, ordinal, ..self.current(op, id) });
    }

    fn current(&self, op: Op, id: i32) -> Event {
        let product = self.products.get(&id);
        let document = |product: &Product| -> RawDocumentBuf {
            let variants: RawArrayBuf = product.skus.iter().map(|sku| rawdoc! {"sku": i32::from(*sku)}).collect();
            rawdoc! {"_id": id, "stamp": product.stamp, "variants": variants}
        };
        Event { excluded: product.is_some_and(|it| !it.is_listed), ..event(0, op, id, product.map(document)) }
    }

    fn tail(&mut self) {
        let Some(change) = self.oplog.get(self.tailed) else { return };
        self.queue.push(self.with_document(change, self.looks_up));
        self.tailed += 1;
    }

    fn with_document(&self, change: &Event, looks_up: bool) -> Event {
        if !looks_up || change.op != Op::Update {
            return change.clone();
        }
        let now = self.current(Op::Update, change.document_id().and_then(Value::as_i64).unwrap() as i32);
        Event { document: now.document, excluded: now.excluded, ..change.clone() }
    }

    /// The document as it is now, which may be ahead of the stream.
    fn read(&mut self, id: i32, to: Recipients) {
        let op = if self.products.contains_key(&id) { Op::Read } else { Op::Delete };
        let version = self.oplog[..self.tailed].last().map_or(0, |last| last.version);
        let (own, recipients) = (EventId(self.random.u128(..)), Some(Arc::new(to)));
        self.queue.push(Event { id: own, version, ordinal: 0, recipients, ..self.current(op, id) });
    }

    fn reread(&mut self) {
        let mut rereads = std::mem::take(&mut self.memory.lock().unwrap().rereads);
        rereads.sort_by_key(|(key, to)| (key.clone().into_bytes(), to.note.clone(), to.sinks.clone()));
        for (key, to) in rereads {
            self.read(key.parts().unwrap().2.get_i32("_id").unwrap(), to);
        }
    }

    async fn process(&mut self) {
        let Step::Unwind(options) = &self.route.steps[0] else { unreachable!() };
        let store = Store::Memory(self.memory.clone());
        let unwind = Unwind { store, run: self.run, ..Unwind::new(options, &self.route, 0, None).unwrap() };
        let end = self.queue.len().min(self.done + self.random.usize(1..5));
        let slot = |event| Slot::new(0, self.with_document(event, self.looks_up_again));
        let mut slots: Vec<_> = self.queue[self.done..end].iter().map(slot).collect();
        unwind.run("unwind", &empty_finder(), slots.iter_mut().collect()).await;
        batch::expand(&mut slots);
        // Two parents may share an item for long enough to be reported, but nothing else may fail.
        let mut failures = slots.iter().flat_map(|slot| &slot.failure);
        assert!(failures.all(|failure| failure.fault().cause().contains("another document's item")));
        self.unsent.extend(slots.into_iter().filter(|slot| !slot.is_replaced()).map(|slot| slot.event));
        self.done = end;
    }

    fn send(&mut self) {
        for event in std::mem::take(&mut self.unsent) {
            let id = text(event.document_id().unwrap());
            for sink in self.route.recipients(&event) {
                if sink == 0 && !self.seen.insert(event.id) && !self.looks_up {
                    continue;
                }
                match &event.document {
                    Some(document) => self.sinks[sink].insert(id.clone(), document.get_i64("stamp").unwrap()),
                    None => self.sinks[sink].remove(&id),
                };
            }
        }
    }

    async fn settle(&mut self) {
        for _ in 0..1000 {
            self.tail();
            self.reread();
            if self.done == self.queue.len() {
                return self.send();
            }
            self.process().await;
        }
        panic!("the parents read each other without end");
    }

    fn check(&self, seed: u64) {
        for sku in 0..ITEMS {
            let owners = self.products.values().filter(|product| product.is_listed && product.skus.contains(&sku));
            let stamps: Vec<i64> = owners.map(|product| product.stamp).collect();
            for (at, sink) in self.sinks.iter().enumerate() {
                let held = sink.get(&sku.to_string());
                let is_right = held.map_or(stamps.is_empty(), |stamp| stamps.contains(stamp));
                assert!(
                    is_right,
                    "seed {seed}: sink {at} has {held:?} for item {sku}, whose parents are at {stamps:?}"
                );
            }
        }
    }
}
