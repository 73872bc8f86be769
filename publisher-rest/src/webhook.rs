//! The `rest` sink: sends a call's requests in order, and gives each event its outcome.

use std::{collections::HashMap, sync::Arc};

use opgate_bus::{DeliveryLog, Failure, Fault, Limits, Outcome};
use opgate_config::{Format, Rest, Retry};
use opgate_event::Event;
use opgate_script::Finder;

use crate::{
    destination::Destination,
    endpoint::{Endpoint, Message},
    gateway::Gateways,
    hosts, pace,
    reply::Policy,
    request::{self, Part, Request},
};

/// The size limit of a batch, counted as BSON. A larger event is sent alone.
const MAX_BATCH_BYTES: usize = 4 << 20;
/// With `target`, this many hosts can each have all their `concurrency` in flight.
const BUSY_HOSTS: usize = 16;

pub struct Webhook {
    /// `route/sink` by their ids, so that a rename changes no `webhook-id`.
    address: String,
    destination: Destination,
    endpoint: Endpoint,
    format: Format,
    batched: bool,
    retry: Retry,
    gateways: Gateways,
    deliveries: DeliveryLog,
    limits: Limits,
    /// With `target`, the most requests in flight to one host.
    pub per_host: Option<usize>,
}

impl Webhook {
    pub fn open(address: String, options: &Rest, finder: Option<Arc<dyn Finder>>) -> Result<Self, Fault> {
        let has_hosts = matches!(options.destination, opgate_config::Destination::Target { .. });
        let useful = options.rate_limit.map_or(usize::MAX, pace::useful_concurrency);
        // Under a rate limit, one host that hangs must leave some calls for the others.
        let per_host = has_hosts.then(|| options.concurrency.min(useful.div_ceil(2)));
        let limits = Limits {
            max_events: options.batch.unwrap_or(1),
            max_bytes: MAX_BATCH_BYTES,
            concurrency: useful.min(options.concurrency * if has_hosts { BUSY_HOSTS } else { 1 }),
            // The rate limit is enforced within one process, so other replicas must not help.
            shareable: options.rate_limit.is_none(),
        };
        let (destination, endpoint) = (Destination::open(options, finder)?, Endpoint::open(options)?);
        Ok(Self {
            address,
            destination,
            endpoint,
            format: options.format,
            batched: options.batch.is_some(),
            retry: options.retry.clone(),
            gateways: Gateways::default(),
            deliveries: DeliveryLog::default(),
            limits,
            per_host,
        })
    }

    pub fn recording_in(self, deliveries: DeliveryLog) -> Self {
        Self { deliveries, ..self }
    }

    pub fn limits(&self) -> Limits {
        self.limits
    }

    pub async fn split(&self, events: &[Event]) -> Result<Vec<Event>, Fault> {
        hosts::split(&self.destination, events).await
    }

    /// One request at a time, so that `concurrency` calls make that many requests.
    pub async fn deliver(&self, events: &[Event]) -> Vec<Outcome> {
        let addresses = self.destination.addresses(events).await;
        let mut results = Outcomes { events, outcomes: Vec::with_capacity(events.len()), waiting: HashMap::new() };
        for (at, addresses) in addresses.iter().enumerate() {
            results.outcomes.push(Outcome::Done);
            if let Err(outcome) = addresses {
                results.record(at, outcome);
            }
        }
        let policy =
            Policy { retry: &self.retry, is_collection_event: !events[0].op.is_document(), gateways: &self.gateways };
        let mut outage = None;
        for mut request in request::group(events, &addresses, self.batched) {
            request.parts.retain(|part| results.may_send(part.event));
            if request.parts.is_empty() {
                continue;
            }
            let outcome = match outage.take() {
                Some(known) => known,
                None => self.send(&request, events, policy).await,
            };
            request.parts.iter().for_each(|part| results.record(part.event, &outcome));
            outage = matches!(outcome, Outcome::Failed(Failure::Outage(_))).then_some(outcome);
        }
        results.outcomes
    }

    async fn send(&self, request: &Request<'_>, events: &[Event], policy: Policy<'_>) -> Outcome {
        let (outcome, sending) = self.endpoint.send(request.address, self.message(request, events), policy).await;
        self.deliveries.record(sending, &outcome, request.parts.iter().map(|part| (part.ordinal, &events[part.event])));
        outcome
    }

    fn message(&self, request: &Request, events: &[Event]) -> Message {
        let held = request.parts.iter().map(|Part { event, .. }| &events[*event]);
        let traced = held.clone().find(|event| event.span != 0).unwrap_or(&events[request.parts[0].event]);
        Message {
            id: request.id(&self.address, events),
            traceparent: traced.traceparent(),
            replayed: held.clone().any(|event| event.replayed),
            version: held.clone().map(|event| event.version).max().unwrap_or_default(),
            body: request::has_body(&request.address.method).then(|| request::body(held, self.format, self.batched)),
        }
    }
}

/// The outcomes of a call so far.
struct Outcomes<'e> {
    events: &'e [Event],
    outcomes: Vec<Outcome>,
    /// For each document, its first event that will be retried. The document's later events must wait for it.
    waiting: HashMap<u64, usize>,
}

impl Outcomes<'_> {
    fn record(&mut self, at: usize, outcome: &Outcome) {
        let repeats = match outcome {
            Outcome::Done => return,
            Outcome::Skipped | Outcome::Failed(Failure::DeadLetter(_)) | Outcome::Forward(_) => false,
            Outcome::Failed(_) | Outcome::FailedAfterMatch { .. } => true,
        };
        if repeats {
            let first = self.waiting.entry(self.events[at].document_hash()).or_insert(at);
            *first = at.min(*first);
        }
        // If an event has several requests, a failure that needs a retry overrides the other outcomes.
        if repeats || self.outcomes[at] == Outcome::Done {
            self.outcomes[at] = outcome.clone();
        }
    }

    /// Whether the event may be sent. One that is held back gets the outcome of the event that it waits for.
    fn may_send(&mut self, at: usize) -> bool {
        if self.waiting.is_empty() {
            return true;
        }
        match self.waiting.get(&self.events[at].document_hash()) {
            Some(&first) if first < at => {
                self.outcomes[at] = self.outcomes[first].clone();
                false
            }
            // If one URL refuses an event, it is still sent to its other URLs.
            _ => !matches!(self.outcomes[at], Outcome::Failed(Failure::Outage(_)) | Outcome::Failed(Failure::Retry(_))),
        }
    }
}
