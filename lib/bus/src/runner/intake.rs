//! The messages that have been read and are not yet in the window. For a worker with several hosts, this is where each
//! event is split into one for each host.

use std::{collections::VecDeque, sync::Arc};

use futures::{StreamExt, future::BoxFuture, stream::FuturesOrdered};
use opgate_event::Event;

use crate::{Worker, backoff, owner::Reporter, trace::Traced};

/// Several messages are split at once, since a script may wait for MongoDB.
const MAX_SPLITTING: usize = 64;
const MAX_SPLITTING_BYTES: usize = 1 << 20;

type Message<M> = (Vec<Event>, M);

pub(super) struct Intake<W, M> {
    /// None if the worker does not split events.
    splitter: Option<Arc<Traced<W>>>,
    reporter: Reporter,
    splitting: FuturesOrdered<BoxFuture<'static, (Message<M>, usize)>>,
    splitting_bytes: usize,
    ready: VecDeque<Message<M>>,
}

impl<W: Worker, M: Send + 'static> Intake<W, M> {
    pub fn new(worker: &Arc<Traced<W>>, reporter: Reporter) -> Self {
        let splitter = worker.worker.concurrency_per_host().map(|_| worker.clone());
        Self { splitter, reporter, splitting: FuturesOrdered::new(), splitting_bytes: 0, ready: VecDeque::new() }
    }

    pub fn is_empty(&self) -> bool {
        self.ready.is_empty() && self.splitting.is_empty()
    }

    pub fn has_room(&self) -> bool {
        self.ready.is_empty() && self.splitting.len() < MAX_SPLITTING && self.splitting_bytes < MAX_SPLITTING_BYTES
    }

    pub fn push(&mut self, events: Vec<Event>, boundary: M) {
        let Some(splitter) = self.splitter.clone() else { return self.ready.push_back((events, boundary)) };
        let (reporter, bytes) = (self.reporter.clone(), events.iter().map(Event::size).sum());
        self.splitting_bytes += bytes;
        self.splitting.push_back(Box::pin(async move {
            let mut failures = 0;
            loop {
                match splitter.worker.split(&events).await {
                    Ok(split) => return ((split, boundary), bytes),
                    Err(fault) => reporter.fail(&fault),
                }
                failures += 1;
                tokio::time::sleep(backoff::after(failures, backoff::LONGEST)).await;
            }
        }));
    }

    /// Returns when one more message is ready. Safe to cancel.
    pub async fn split(&mut self) {
        let Some((message, bytes)) = self.splitting.next().await else { return std::future::pending().await };
        self.splitting_bytes -= bytes;
        self.ready.push_back(message);
    }

    /// Whether the next message holds an event that concerns no document. None if no message is ready.
    pub fn next_goes_alone(&self) -> Option<bool> {
        self.ready.front().map(|(events, _)| events.iter().any(|event| !event.op.is_document()))
    }

    /// Makes the first such message that is ready the next one. False if there is none.
    pub fn bring_forward(&mut self, is_wanted: impl Fn(&M) -> bool) -> bool {
        let found = self.ready.iter().position(|(_, boundary)| is_wanted(boundary));
        let Some(message) = found.and_then(|at| self.ready.remove(at)) else { return false };
        self.ready.push_front(message);
        true
    }

    pub fn pop(&mut self) -> Option<Message<M>> {
        self.ready.pop_front()
    }
}
