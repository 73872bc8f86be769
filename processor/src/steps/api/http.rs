//! `http`: one request for each event, whose JSON answer becomes a field of the document.

use std::{
    collections::HashMap,
    sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError},
    time::Instant,
};

use futures::{StreamExt, stream};
use opgate_bus::{Failure, Fault};
use opgate_config::Route;
use opgate_event::{Event, Payload, Purpose, Template};
use opgate_http::{Endpoint, Header, Message, Method, Origin, Url, answer, has_body};
use opgate_script::Finder;
use sha2::{Digest, Sha256};
use tokio::sync::Semaphore;
use xxhash_rust::xxh3::xxh3_128;

use super::{
    cache::{Cache, RequestHash},
    evidence::Evidence,
};
use crate::{
    batch::Slot,
    steps::runtime::{Running, Runtime},
};

const MAX_ANSWER_BYTES: usize = 4 << 20;

pub struct Http {
    options: opgate_config::Http,
    /// The route's id and the step's `as`, which make its requests' ids its own.
    address: String,
    method: Method,
    url: Template,
    endpoint: Endpoint,
    in_flight: Semaphore,
    cache: Option<Mutex<Cache>>,
    /// A lock for each request that is on its way to the cache, so that an equal one waits for its answer.
    pending: Mutex<HashMap<RequestHash, Arc<tokio::sync::Mutex<()>>>>,
    evidence: Mutex<Evidence>,
}

struct Request {
    url: Url,
    headers: Vec<Header>,
    body: Option<Vec<u8>>,
}

impl Runtime for Http {
    fn applies_to(&self, _: &Route, event: &Event) -> bool {
        super::applies(&self.options.namespaces, event)
    }

    fn run<'a>(&'a self, step: &'a str, _: &'a Arc<dyn Finder>, slots: Vec<&'a mut Slot>) -> Running<'a> {
        Box::pin(self.enrich(step, slots))
    }
}

impl Http {
    pub fn new(route: &Route, options: &opgate_config::Http) -> Result<Self, Fault> {
        Ok(Self {
            address: format!("{}/{}", route.id, options.into),
            method: options.method.parse().map_err(Fault::new)?,
            url: opgate_http::url_template(&options.url)?,
            endpoint: Endpoint::open(
                &options.endpoint,
                Some(options.url.text()),
                options.body.as_ref(),
                options.encoding,
            )?,
            in_flight: Semaphore::new(options.concurrency),
            cache: options.cache.map(|life| Mutex::new(Cache::new(life))),
            pending: Mutex::default(),
            evidence: Mutex::default(),
            options: options.clone(),
        })
    }

    /// Documents go side by side, and each one's events in order.
    async fn enrich(&self, step: &str, slots: Vec<&mut Slot>) {
        let mut documents = HashMap::<_, Vec<_>>::new();
        for slot in slots {
            documents.entry(slot.event.document_hash()).or_default().push(slot);
        }
        let outage = OnceLock::new();
        let work: Vec<_> = documents.into_values().map(|slots| self.enrich_document(step, slots, &outage)).collect();
        stream::iter(work).buffer_unordered(self.options.concurrency).count().await;
    }

    async fn enrich_document(&self, step: &str, slots: Vec<&mut Slot>, outage: &OnceLock<Failure>) {
        let mut retried = None;
        for slot in slots {
            if let Some(failure) = retried.as_ref().or(outage.get()) {
                slot.failure = Some(Failure::clone(failure));
                continue;
            }
            match self.answer(&slot.event).await.map_err(|failure| super::named(step, failure)) {
                Ok(answer) => super::set_field(&mut slot.event, &self.options.into, answer.get()),
                // The request held only this event.
                Err(Failure::SplitBatch(fault) | Failure::DeadLetter(fault)) => {
                    slot.failure = Some(Failure::DeadLetter(fault))
                }
                Err(failure) => {
                    if let Failure::Outage(_) = failure {
                        outage.get_or_init(|| failure.clone());
                    }
                    (slot.failure, retried) = (Some(failure.clone()), Some(failure));
                }
            }
        }
    }

    async fn answer(&self, event: &Event) -> Result<Payload, Failure> {
        let request = self.request(event).map_err(Failure::DeadLetter)?;
        let Some(cache) = &self.cache else { return self.call(event, request).await };
        let hash = request.hash();
        let turn = {
            let mut pending = locked(&self.pending);
            pending.retain(|_, turn| Arc::strong_count(turn) > 1);
            pending.entry(hash).or_default().clone()
        };
        // After a failure the waiting requests go together, so that they do not each wait for the other's timeout.
        let is_first = turn.try_lock().ok();
        if is_first.is_none() {
            drop(turn.lock().await);
        }
        let cached = locked(cache).get(&hash, Instant::now());
        if let Some(answer) = cached {
            return Ok(answer);
        }
        let answer = self.call(event, request).await?;
        locked(cache).put(hash, answer.clone(), Instant::now());
        Ok(answer)
    }

    fn request(&self, event: &Event) -> Result<Request, Fault> {
        let content = self.endpoint.content();
        Ok(Request {
            url: opgate_http::render_url(&self.url, event)?,
            headers: content.headers(event)?,
            body: has_body(&self.method).then(|| content.body(event)).transpose()?,
        })
    }

    async fn call(&self, event: &Event, Request { url, headers, body }: Request) -> Result<Payload, Failure> {
        if event.purpose() == Purpose::Verify && has_body(&self.method) {
            return Err(Failure::DeadLetter(Fault::new(
                "`verify` makes only GET requests, since others may change something",
            )));
        }
        let id = xxh3_128(&[self.address.as_bytes(), &event.id.0.to_le_bytes()].concat());
        let origin = Origin { id, traceparent: event.traceparent(), replayed: event.replayed, version: event.version };
        let message = Message {
            method: &self.method,
            url: &url,
            headers: &headers,
            body,
            origin: Some(origin),
            is_collection_event: false,
            answer_limit: Some(MAX_ANSWER_BYTES),
        };
        let began = Instant::now();
        let _permit = self.in_flight.acquire().await.map_err(Fault::new)?;
        let limit = self.options.endpoint.retry.limit;
        let body = self.endpoint.send(message, || {}).await.result;
        // A gateway may answer 200 with a page of its own, so that is tried again.
        match body.and_then(|body| read(&body).map_err(|fault| Failure::Retry(fault.retry_for(limit)))) {
            Ok(answer) => {
                locked(&self.evidence).note_accepted(id);
                Ok(answer)
            }
            Err(Failure::Retry(fault)) => {
                Err(Failure::Retry(match locked(&self.evidence).note_failed(id, Instant::now()) {
                    // More than the runner can have counted.
                    Some(so_far) => {
                        fault.retry_for(so_far + limit + began.elapsed() * 2 + self.options.endpoint.timeout)
                    }
                    None => fault,
                }))
            }
            Err(failure) => Err(failure),
        }
    }
}

/// An empty answer is null.
pub fn read(body: &[u8]) -> Result<Payload, Fault> {
    let json = if body.trim_ascii().is_empty() { Some(serde_json::Value::Null) } else { answer::parse(body) };
    json.map(answer::to_bson).and_then(answer::to_payload).ok_or_else(|| {
        Fault::new("the answer is not JSON that a document can hold").fix("check `url`, and the `Accept` header")
    })
}

impl Request {
    fn hash(&self) -> RequestHash {
        let headers = self.headers.iter().map(|(_, value)| value.as_bytes());
        let parts = [self.url.as_str().as_bytes()].into_iter().chain(headers).chain(self.body.as_deref());
        parts
            .fold(Sha256::new(), |hash, part| hash.chain_update(part.len().to_le_bytes()).chain_update(part))
            .finalize()
            .into()
    }
}

fn locked<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
