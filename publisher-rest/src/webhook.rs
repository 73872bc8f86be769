//! The `rest` sink: sends a call's requests in order, and gives each event its outcome.

use std::{collections::HashMap, sync::Arc};

use opgate_bus::{DeliveryLog, Failure, Fault, Limits, Outcome, Sending};
use opgate_config::{Format, Rest};
use opgate_debezium::{Encoder, has_record};
use opgate_event::Event;
use opgate_http::{Endpoint, Message, Origin, has_body};
use opgate_script::Finder;

use crate::{
    content,
    destination::{Address, Destination},
    hosts,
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
    pub endpoint: Endpoint,
    format: Format,
    debezium: Option<Encoder>,
    batched: bool,
    order_key: request::OrderKey,
    deliveries: DeliveryLog,
    limits: Limits,
    /// With `target`, the most requests in flight to one host.
    pub per_host: Option<usize>,
}

impl Webhook {
    pub fn open(address: String, options: &Rest, finder: Option<Arc<dyn Finder>>) -> Result<Self, Fault> {
        let has_hosts = matches!(options.destination, opgate_config::Destination::Target { .. });
        let useful = options.endpoint.rate_limit.map_or(usize::MAX, opgate_http::useful_concurrency);
        // Under a rate limit, one host that hangs must leave some calls for the others.
        let per_host = has_hosts.then(|| options.concurrency.min(useful.div_ceil(2)));
        let limits = Limits {
            max_events: options.batch.unwrap_or(1),
            max_bytes: MAX_BATCH_BYTES,
            concurrency: useful.min(options.concurrency * if has_hosts { BUSY_HOSTS } else { 1 }),
            // The rate limit is enforced within one process, so other replicas must not help.
            shareable: options.endpoint.rate_limit.is_none(),
        };
        let destination = Destination::open(options, finder)?;
        let url = if let opgate_config::Destination::Url(url) = &options.destination { Some(url.text()) } else { None };
        let endpoint = Endpoint::open(&options.endpoint, url, options.body.as_ref(), options.encoding)?;
        Ok(Self {
            address,
            destination,
            endpoint,
            format: options.encoding.json_format(),
            debezium: options.debezium.as_ref().map(|options| Encoder::new(options, None)),
            batched: options.batch.is_some(),
            order_key: if options.order_by.is_some() { |_| 0 } else { Event::document_hash },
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
        if self.debezium.is_some() && !events.iter().any(has_record) {
            return vec![Outcome::Skipped; events.len()];
        }
        let mut addresses = self.destination.addresses(events).await;
        let mut results = Outcomes {
            events,
            order_key: self.order_key,
            outcomes: Vec::with_capacity(events.len()),
            waiting: HashMap::new(),
        };
        for (at, addresses) in addresses.iter_mut().enumerate() {
            content::complete(self.endpoint.content(), &events[at], addresses);
            results.outcomes.push(Outcome::Done);
            if let Err(outcome) = addresses {
                results.record(at, outcome);
            }
        }
        let mut outage = None;
        for mut request in request::group(events, &addresses, self.batched, self.order_key) {
            request.parts.retain(|part| results.may_send(part.event));
            if request.parts.is_empty() {
                continue;
            }
            let outcome = match outage.take() {
                Some(known) => known,
                None => self.send(&request, events).await,
            };
            request.parts.iter().for_each(|part| results.record(part.event, &outcome));
            outage = matches!(outcome, Outcome::Failed(Failure::Outage(_))).then_some(outcome);
        }
        results.outcomes
    }

    async fn send(&self, request: &Request<'_>, events: &[Event]) -> Outcome {
        let mut sending = Sending::begin();
        let exchange = self.endpoint.send(self.message(request, events), || sending = Sending::begin()).await;
        sending.status = exchange.status;
        let outcome = exchange.result.map_or_else(Outcome::Failed, |_| Outcome::Done);
        self.deliveries.record(sending, &outcome, request.parts.iter().map(|part| (part.ordinal, &events[part.event])));
        outcome
    }

    fn message<'r>(&self, request: &Request<'r>, events: &[Event]) -> Message<'r> {
        let held = request.parts.iter().map(|Part { event, .. }| &events[*event]);
        let traced = held.clone().find(|event| event.span != 0).unwrap_or(&events[request.parts[0].event]);
        let origin = Origin {
            id: request.id(&self.address, events),
            traceparent: traced.traceparent(),
            replayed: held.clone().any(|event| event.replayed),
            version: held.map(|event| event.version).max().unwrap_or_default(),
        };
        let Address { method, url, headers, .. } = request.address;
        Message {
            method,
            url,
            headers,
            body: has_body(method)
                .then(|| request::body(&request.parts, events, self.format, self.debezium.as_ref(), self.batched)),
            origin: Some(origin),
            is_collection_event: !events[0].op.is_document(),
            answer_limit: None,
        }
    }
}

/// The outcomes of a call so far.
struct Outcomes<'e> {
    events: &'e [Event],
    order_key: request::OrderKey,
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
            let first = self.waiting.entry((self.order_key)(&self.events[at])).or_insert(at);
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
        match self.waiting.get(&(self.order_key)(&self.events[at])) {
            Some(&first) if first < at => {
                self.outcomes[at] = self.outcomes[first].clone();
                false
            }
            // If one URL refuses an event, it is still sent to its other URLs.
            _ => !matches!(self.outcomes[at], Outcome::Failed(Failure::Outage(_)) | Outcome::Failed(Failure::Retry(_))),
        }
    }
}
