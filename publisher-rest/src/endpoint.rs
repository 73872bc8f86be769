//! Sends one request, with the sink's headers, signature, rate limit and timeout.

use std::time::Duration;

use opgate_bus::{Failure, Fault, Outcome, Sending};
use opgate_config::{EnvString, Rest};
use opgate_http::{
    Pool, Request,
    header::{CONTENT_TYPE, HeaderMap, HeaderName, HeaderValue, RETRY_AFTER},
};

use crate::{
    destination::Address,
    pace::Pace,
    reply::{self, Label, Policy},
    response::ResponseKeeper,
    signature::Signer,
};

/// A response body is read mainly so that its connection can be reused. Beyond this size that is not worth it.
const MAX_ANSWER_BYTES: usize = 64 << 10;
const MAX_CONNECT_TIME: Duration = Duration::from_secs(10);

pub struct Endpoint {
    pool: Pool,
    headers: HeaderMap,
    signer: Option<Signer>,
    pace: Option<Pace>,
    responses: Option<ResponseKeeper>,
    /// None when a script chooses the URLs.
    url: Option<EnvString>,
}

pub struct Message {
    pub id: String,
    pub traceparent: String,
    pub replayed: bool,
    /// The highest of its events.
    pub version: u64,
    pub body: Option<Vec<u8>>,
}

impl Endpoint {
    pub fn open(options: &Rest) -> Result<Self, Fault> {
        // Shorter than `timeout`, so that an unreachable host counts as an outage, not as the event's fault.
        let connect_timeout = MAX_CONNECT_TIME.min(options.timeout * 3 / 4);
        let pool = Pool::open(&options.tls, options.timeout, connect_timeout)?;
        let url = match &options.destination {
            opgate_config::Destination::Url(url) => Some(url.text().clone()),
            opgate_config::Destination::Target { .. } => None,
        };
        let (headers, signer) = (headers(&options.headers)?, Signer::open(&options.secrets)?);
        Ok(Self {
            pool,
            headers,
            signer,
            pace: options.rate_limit.map(Pace::new),
            responses: ResponseKeeper::new(options),
            url,
        })
    }

    pub async fn send(&self, address: &Address, message: Message, policy: Policy<'_>) -> (Outcome, Sending) {
        // First, so that the wait for a connection neither bunches paced requests nor ages a signature.
        let connection = match self.pool.connection(&address.url).await {
            Ok(connection) => connection,
            Err(fault) => return (Failure::Outage(fault).into(), Sending::begin()),
        };
        if let Some(pace) = &self.pace {
            pace.turn().await;
        }
        let mut headers = HeaderMap::with_capacity(self.headers.len() + 12);
        headers.extend(self.headers.iter().map(|(name, value)| (name.clone(), value.clone())));
        if message.body.is_some() {
            headers.entry(CONTENT_TYPE).or_insert(HeaderValue::from_static("application/json"));
        }
        let mut set = |name, value: String| {
            headers.insert(HeaderName::from_static(name), value.try_into().expect("ids and signatures are ASCII"));
        };
        if let Some(signer) = &self.signer {
            let timestamp = jiff::Timestamp::now().as_second().to_string();
            set("webhook-signature", signer.sign(&message.id, &timestamp, message.body.as_deref().unwrap_or_default()));
            set("webhook-timestamp", timestamp);
        }
        set("webhook-id", message.id);
        set("traceparent", message.traceparent);
        set("opgate-version", message.version.to_string());
        if message.replayed {
            set("opgate-replay", "true".to_owned());
        }
        let body = message.body.unwrap_or_default().into();
        let request = Request { method: address.method.clone(), url: &address.url, headers, body };

        let label = Label { written: self.url.as_ref(), url: &address.url };
        let mut sending = Sending::begin();
        let outcome = match connection.send(request).await {
            Ok(answer) => {
                sending.status = answer.status.as_u16();
                let wait = answer.headers.get(RETRY_AFTER).and_then(|value| value.to_str().ok());
                let wait = wait.and_then(|value| reply::retry_after(value, jiff::Timestamp::now()));
                let mut outcome = reply::of_status(&label, &address.method, answer.status, wait, policy);
                // The status has decided the outcome, so a body that fails or never ends changes nothing.
                let body = answer.body(MAX_ANSWER_BYTES).await.unwrap_or_default();
                if let (Outcome::Failed(failure), Some(responses)) = (&mut outcome, &self.responses) {
                    responses.keep(&body, failure.fault_mut());
                }
                outcome
            }
            Err(error) => reply::of_error(&label, &error, policy),
        };
        (outcome, sending)
    }
}

fn headers(configured: &[(String, EnvString)]) -> Result<HeaderMap, Fault> {
    let mut headers = HeaderMap::new();
    for (name, value) in configured {
        let invalid =
            || Fault::new(format!("the header `{name}` is not valid")).fix("remove line breaks from its variables");
        let value = value.resolve().map_err(Fault::new)?;
        let mut value = HeaderValue::from_bytes(value.trim().as_bytes()).map_err(|_| invalid())?;
        value.set_sensitive(true);
        headers.insert(HeaderName::try_from(name).map_err(|_| invalid())?, value);
    }
    Ok(headers)
}
