//! What a queue's reader shares with a writer in its process.

use std::{
    collections::{HashMap, VecDeque},
    sync::{Arc, Mutex, MutexGuard, PoisonError},
};

use bytes::Bytes;
use opgate_event::Event;
use tokio::sync::Notify;

use crate::Queue;

/// The open readers of this process.
#[derive(Clone, Default)]
pub(crate) struct Links(Arc<Mutex<HashMap<Queue, Arc<Link>>>>);

#[derive(Default)]
pub(super) struct Link {
    state: Mutex<State>,
    to_reader: Notify,
    pub to_writer: Arc<Notify>,
}

#[derive(Default)]
pub(super) struct State {
    /// The sequence of the last stored message that the reader has passed on.
    pub read: u64,
    pub is_closed: bool,
    offered: VecDeque<Offered>,
    /// Messages that hold only events which the reader has taken from memory. Another writer's message may get the
    /// sequence, so they are known by their contents too.
    pub repeats: VecDeque<(u64, Bytes)>,
}

pub(crate) struct Offered {
    pub events: Vec<Event>,
    pub revision: u64,
    pub ticket: Arc<Ticket>,
    /// The stored message that it follows. It is not taken if another writer has stored one since.
    follows: u64,
}

/// How far an offered batch has come.
pub(crate) struct Ticket {
    stage: Mutex<Stage>,
    to_writer: Arc<Notify>,
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Stage {
    Offered,
    Withdrawn,
    Taken,
    /// Taken, and stored since. All events up to that sequence are in this batch or earlier ones.
    Stored(u64),
    Finished,
}

/// The reader's end, which closes the link when it is dropped.
pub(crate) struct ReaderLink {
    links: Links,
    queue: Queue,
    link: Arc<Link>,
}

impl Links {
    pub(in crate::log) fn open(&self, queue: &Queue, read: u64) -> ReaderLink {
        let link = Arc::new(Link::default());
        link.state().read = read;
        lock(&self.0).insert(queue.clone(), link.clone());
        ReaderLink { links: self.clone(), queue: queue.clone(), link }
    }

    pub(super) fn get(&self, queue: &Queue) -> Option<Arc<Link>> {
        lock(&self.0).get(queue).cloned()
    }
}

impl Link {
    pub fn state(&self) -> MutexGuard<'_, State> {
        lock(&self.state)
    }

    pub fn offer(&self, events: Vec<Event>, revision: u64, follows: u64) -> Arc<Ticket> {
        let ticket = Arc::new(Ticket { stage: Mutex::new(Stage::Offered), to_writer: self.to_writer.clone() });
        self.state().offered.push_back(Offered { events, revision, ticket: ticket.clone(), follows });
        self.to_reader.notify_one();
        ticket
    }
}

impl ReaderLink {
    pub fn take(&self) -> Option<Offered> {
        let mut state = self.link.state();
        loop {
            let offered = state.offered.pop_front()?;
            if offered.follows == state.read && offered.ticket.change(Stage::Offered, Stage::Taken) {
                self.link.to_writer.notify_one();
                return Some(offered);
            }
        }
    }

    /// Returns when `take` may have something.
    pub async fn offered(&self) {
        self.link.to_reader.notified().await;
    }

    /// Call this for every stored message, in order. True if its events were taken from memory already.
    pub fn note_read(&self, sequence: u64, message: &Bytes) -> bool {
        let mut state = self.link.state();
        state.read = sequence;
        self.link.to_writer.notify_one();
        let mut is_repeat = false;
        while let Some((at, repeat)) = state.repeats.pop_front_if(|(at, _)| *at <= sequence) {
            is_repeat |= at == sequence && repeat == message;
        }
        is_repeat
    }
}

impl Drop for ReaderLink {
    fn drop(&mut self) {
        let mut links = lock(&self.links.0);
        if links.get(&self.queue).is_some_and(|listed| Arc::ptr_eq(listed, &self.link)) {
            links.remove(&self.queue);
        }
        self.link.state().is_closed = true;
        self.link.to_writer.notify_one();
    }
}

impl Ticket {
    /// Call this once the batch's results are written and the reader's position is saved.
    pub fn finish(&self) {
        self.change(Stage::Taken, Stage::Finished);
        self.to_writer.notify_one();
    }

    /// The sequence that the reader's cursor may move to when it has finished the batch, or 0.
    pub fn sequence(&self) -> u64 {
        if let Stage::Stored(sequence) = self.stage() { sequence } else { 0 }
    }

    pub(super) fn stage(&self) -> Stage {
        *lock(&self.stage)
    }

    pub(super) fn change(&self, from: Stage, to: Stage) -> bool {
        let mut stage = lock(&self.stage);
        let changes = *stage == from;
        if changes {
            *stage = to;
        }
        changes
    }
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
