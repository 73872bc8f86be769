//! `call_once`: one request that must succeed before any event goes on.
//!
//! A record on the bus says whether it has succeeded. The replica that makes the call claims the record and keeps
//! renewing it, so the call is made twice only if that replica dies between the endpoint's answer and the write.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use opgate_bus::{Bus, Failure, Fault};
use opgate_config::{Route, Step};
use opgate_event::{Event, Purpose};
use opgate_http::{
    Method, Pool, Request, Url,
    header::{CONTENT_TYPE, HeaderName},
};
use opgate_script::Finder;
use serde::{Deserialize, Serialize};
use tokio::sync::OnceCell;
use xxhash_rust::xxh3::xxh3_128;

use super::runtime::{Running, Runtime};
use crate::batch::{self, Slot};

const FORMAT: u32 = 1;
const TIMEOUT: Duration = Duration::from_secs(30);
const RENEWAL: Duration = Duration::from_secs(1);
/// If a claim is not renewed for this long, its holder is assumed dead.
const ABANDONED: Duration = Duration::from_secs(6);
const POLL: Duration = Duration::from_millis(100);

pub struct CallOnce {
    bus: Bus,
    record: String,
    options: opgate_config::CallOnce,
    pool: Pool,
    made: OnceCell<()>,
}

#[derive(Serialize, Deserialize)]
struct Stored {
    format: u32,
    /// A hash of the options as they are written, so it holds no variable's value.
    options: String,
    state: State,
}

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
enum State {
    Claimed,
    Failed,
    Made,
}

/// The key of the step's record. It counts only the route's `call_once` steps, so that adding another kind keeps it.
pub fn record(route: &Route, at: usize) -> String {
    let earlier = route.steps[..at].iter().filter(|step| matches!(step, Step::CallOnce(_)));
    format!("call-once.{}.{}", route.id, earlier.count())
}

impl Runtime for CallOnce {
    fn applies_to(&self, route: &Route, event: &Event) -> bool {
        // Every event that reaches a sink waits: even a delete can create the index that the call should set up.
        event.purpose() != Purpose::Verify && route.recipients(event).next().is_some()
    }

    fn takes_excluded(&self) -> bool {
        true
    }

    fn run<'a>(&'a self, step: &'a str, _: &'a Arc<dyn Finder>, slots: Vec<&'a mut Slot>) -> Running<'a> {
        Box::pin(self.gate(step, slots))
    }
}

impl CallOnce {
    pub fn new(bus: &Bus, record: String, options: &opgate_config::CallOnce) -> Result<Self, Fault> {
        let pool = Pool::open(&options.tls, TIMEOUT, TIMEOUT)?;
        Ok(Self { bus: bus.clone(), record, options: options.clone(), pool, made: OnceCell::new() })
    }

    async fn gate(&self, step: &str, mut slots: Vec<&mut Slot>) {
        if let Err(fault) = self.made.get_or_try_init(|| self.make()).await {
            batch::fail(&mut slots, &Failure::Outage(batch::step_fault(step, fault.cause(), fault.remedy())));
        }
    }

    async fn make(&self) -> Result<(), Fault> {
        let Some(mut revision) = self.claim().await? else { return Ok(()) };
        let mut call = std::pin::pin!(self.call());
        let result = loop {
            match tokio::time::timeout(RENEWAL, &mut call).await {
                Ok(result) => break result,
                Err(_) => revision = self.store(revision, State::Claimed).await.ok().flatten().unwrap_or(revision),
            }
        };
        // If the claim was lost meanwhile, its new holder records its own call.
        self.store(revision, if result.is_ok() { State::Made } else { State::Failed }).await?;
        result
    }

    /// The revision of this replica's claim, or None if the call has been made.
    async fn claim(&self) -> Result<Option<u64>, Fault> {
        let (began, mut watched) = (Instant::now(), (0, Instant::now()));
        while began.elapsed() < TIMEOUT + ABANDONED {
            let (revision, state) = self.load().await?;
            if watched.0 != revision {
                watched = (revision, Instant::now());
            }
            match state {
                Some(State::Made) => return Ok(None),
                Some(State::Claimed) if watched.1.elapsed() < ABANDONED => tokio::time::sleep(POLL).await,
                _ => {
                    if let Some(claim) = self.store(revision, State::Claimed).await? {
                        return Ok(Some(claim));
                    }
                }
            }
        }
        Err(Fault::new("another replica is still making the call").fix("see that replica's log"))
    }

    /// The record's revision, and its state if it is about these options.
    async fn load(&self) -> Result<(u64, Option<State>), Fault> {
        let Some(record) = self.bus.records().get(&self.record).await? else { return Ok((0, None)) };
        let stored = serde_json::from_slice::<Stored>(&record.value).ok().filter(|stored| stored.format <= FORMAT);
        let newer =
            || Fault::new("the record of the call has a format that this build cannot read").fix("upgrade Opgate");
        let stored = stored.ok_or_else(newer)?;
        Ok((record.revision, (stored.options == self.fingerprint()).then_some(stored.state)))
    }

    async fn store(&self, revision: u64, state: State) -> Result<Option<u64>, Fault> {
        let stored = Stored { format: FORMAT, options: self.fingerprint(), state };
        self.bus.records().swap(&self.record, revision, serde_json::to_vec(&stored).map_err(Fault::new)?).await
    }

    fn fingerprint(&self) -> String {
        let opgate_config::CallOnce { url, method, content_type, body, headers, tls: _, is_json: _ } = &self.options;
        let headers: Vec<_> = headers.iter().map(|(name, value)| (name, value.written())).collect();
        let body = body.as_ref().map(|body| body.written());
        let written = serde_json::json!([url.written(), method, content_type, body, headers]);
        format!("{:032x}", xxh3_128(written.to_string().as_bytes()))
    }

    async fn call(&self) -> Result<(), Fault> {
        let opgate_config::CallOnce { url, method, content_type, body, is_json, headers, .. } = &self.options;
        let resolve = |text: &opgate_config::EnvString| text.resolve().map_err(Fault::new);
        let invalid = |error| Fault::new(format!("{url} is not a valid URL: {error}")).fix("check its variables");
        let address = Url::parse(&resolve(url)?).map_err(invalid)?;
        let connection = self.pool.connection(&address).await?;
        let mut request = Request::new(method.parse::<Method>().map_err(Fault::new)?, &address);
        let mut add_header = |name: &str, value: String| {
            let header = HeaderName::try_from(name).ok().zip(value.try_into().ok());
            let (name, value) = header.ok_or_else(|| Fault::new(format!("the header `{name}` is not valid")))?;
            Ok::<_, Fault>(request.headers.append(name, value))
        };
        for (name, value) in headers {
            add_header(name, resolve(value)?)?;
        }
        if let Some(content_type) = content_type {
            add_header(CONTENT_TYPE.as_str(), content_type.clone())?;
        }
        if let Some(body) = body {
            request.body = if *is_json { body.resolve_json().map_err(Fault::new)? } else { resolve(body)? }.into();
        }
        let cause = match connection.send(request).await {
            Ok(response) if response.status.is_success() => {
                // This sends what is left of the request.
                drop(response.body(0).await);
                return Ok(());
            }
            Ok(response) => format!("was answered with {}", response.status),
            Err(error) => format!("failed: {}", url.conceal(&error.cause)),
        };
        Err(Fault::new(format!("{method} {url} {cause}"))
            .fix("the route waits until it succeeds: correct the endpoint, or change or remove the step"))
    }
}
