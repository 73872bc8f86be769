//! Sends one request with the user's credentials, signature, rate limit and timeout, and says what its answer means.
//! It repeats nothing.

mod gateway;
mod pace;
mod reply;
mod response;
mod signature;
mod success;

use std::time::Duration;

use bytes::Bytes;
use hyper::{
    HeaderMap, Method,
    header::{CONTENT_TYPE, HeaderName, HeaderValue, RETRY_AFTER},
};
use opgate_config::{Body, Encoding, EndpointOptions, EnvString, Retry};
use opgate_event::hex_digits;
use opgate_fault::{Failure, Fault};
use opgate_script::Script;
pub use pace::useful_concurrency;
pub use reply::{Label, unreachable};
pub use success::judge;
use url::Url;

use self::{gateway::Gateways, pace::Pace, reply::Policy, response::Secrets, signature::Signer};
use crate::{Authenticator, Content, Credential, Header, Pool, Request, Response};

/// A response body is read mainly so that its connection can be reused. Beyond this size that is not worth it.
const MAX_IGNORED_BYTES: usize = 64 << 10;
/// What `success` can be given, unless the caller wants more.
const MAX_JUDGED_BYTES: usize = 4 << 20;
const MAX_CONNECT_TIME: Duration = Duration::from_secs(10);

const ID: HeaderName = HeaderName::from_static("webhook-id");
const TIMESTAMP: HeaderName = HeaderName::from_static("webhook-timestamp");
const SIGNATURE: HeaderName = HeaderName::from_static("webhook-signature");
const TRACEPARENT: HeaderName = HeaderName::from_static("traceparent");
const VERSION: HeaderName = HeaderName::from_static("opgate-version");
const REPLAY: HeaderName = HeaderName::from_static("opgate-replay");

pub struct Endpoint {
    pool: Pool,
    content: Content,
    auth: Option<Authenticator>,
    signer: Option<Signer>,
    pace: Option<Pace>,
    retry: Retry,
    success: Option<Script>,
    gateways: Gateways,
    secrets: Secrets,
    keeps_responses: bool,
    /// None when a script chooses the URLs.
    url: Option<EnvString>,
}

pub struct Message<'m> {
    pub method: &'m Method,
    pub url: &'m Url,
    /// They replace any fixed header of the same name.
    pub headers: &'m [Header],
    pub body: Option<Vec<u8>>,
    pub origin: Option<Origin>,
    /// Nothing is sent beside a collection event, so no other answer can show whether the endpoint works.
    pub is_collection_event: bool,
    /// Set if the caller needs the answer's body: the most bytes that it may have.
    pub answer_limit: Option<usize>,
}

/// What a request's headers say about its events.
pub struct Origin {
    /// A hash that is the same for every try of one request, and for no other request.
    pub id: u128,
    pub traceparent: String,
    pub replayed: bool,
    /// The highest of its events.
    pub version: u64,
}

pub struct Exchange {
    /// 0 if there was no answer.
    pub status: u16,
    /// The answer's body, which is whole if the message had an `answer_limit`.
    pub result: Result<Bytes, Failure>,
}

impl Endpoint {
    /// Does not connect.
    pub fn open(
        options: &EndpointOptions,
        url: Option<&EnvString>,
        body: Option<&Body>,
        encoding: Encoding,
    ) -> Result<Self, Fault> {
        // Shorter than `timeout`, so that an unreachable host counts as an outage, not as the event's fault.
        let connect_timeout = MAX_CONNECT_TIME.min(options.timeout * 3 / 4);
        Ok(Self {
            pool: Pool::open(&options.tls, options.timeout, connect_timeout)?,
            content: Content::open(&options.headers, body, encoding)?,
            auth: options
                .auth
                .as_ref()
                .map(|auth| Authenticator::open(auth, &options.tls, options.timeout))
                .transpose()?,
            signer: Signer::open(&options.secrets)?,
            pace: options.rate_limit.map(Pace::new),
            retry: options.retry.clone(),
            success: options.success.clone(),
            gateways: Gateways::default(),
            secrets: Secrets::new(options, url, body),
            keeps_responses: options.keep_response,
            url: url.cloned(),
        })
    }

    pub fn content(&self) -> &Content {
        &self.content
    }

    /// Checks that a credential can be had, if `auth` needs one.
    pub async fn check_auth(&self) -> Result<(), Fault> {
        self.credential().await.map(drop)
    }

    /// `on_start` is called when the request has waited for its turn, and is about to be sent.
    pub async fn send(&self, message: Message<'_>, on_start: impl FnOnce()) -> Exchange {
        let unanswered = |failure| Exchange { status: 0, result: Err(failure) };
        let credential = match self.credential().await {
            Ok(credential) => credential,
            Err(fault) => return unanswered(Failure::Outage(fault)),
        };
        // Before the pace, so that the wait for a connection neither bunches paced requests nor ages a signature.
        let connection = match self.pool.connection(message.url).await {
            Ok(connection) => connection,
            Err(fault) => return unanswered(Failure::Outage(fault)),
        };
        if let Some(pace) = &self.pace {
            pace.turn().await;
        }
        let Message { method, url, is_collection_event, answer_limit, .. } = message;
        let mut request = self.request(message);
        if let Some(Err(fault)) = credential.as_ref().map(|credential| credential.apply(&mut request)) {
            return unanswered(Failure::Retry(fault));
        }
        let label = Label { written: self.url.as_ref(), url };
        let policy = Policy { retry: &self.retry, is_collection_event, gateways: &self.gateways };
        on_start();
        let mut response = match connection.send(request).await {
            Ok(response) => response,
            Err(error) => return unanswered(reply::of_error(&label, &error, policy)),
        };
        let (status, headers) = (response.status, std::mem::take(&mut response.headers));
        let (body, mut verdict) = self.read(response, &headers, &label, method, policy, answer_limit).await;
        if let Some((auth, credential)) = self.auth.as_ref().zip(credential.as_ref()) {
            let usual = auth.usual_status(status, &headers, &body);
            verdict = usual.map_or(verdict, |usual| Err(reply::of_aws_refusal(&label, usual, policy)));
            Box::pin(auth.note_answer(credential, usual.unwrap_or(status))).await;
        }
        if let Err(failure) = &mut verdict
            && self.keeps_responses
        {
            self.secrets.keep(&body, credential.as_ref(), failure.fault_mut());
        }
        Exchange { status: status.as_u16(), result: verdict.map(|()| body) }
    }

    async fn credential(&self) -> Result<Option<Credential>, Fault> {
        match &self.auth {
            // Boxed, so that requests without `auth` do not carry its large future.
            Some(auth) => Box::pin(auth.credential()).await.map(Some),
            None => Ok(None),
        }
    }

    fn request<'m>(&self, Message { method, url, headers: own, body, origin, .. }: Message<'m>) -> Request<'m> {
        let fixed = self.content.fixed_headers();
        let mut headers = HeaderMap::with_capacity(fixed.len() + own.len() + 12);
        for (name, value) in fixed.iter().chain(own) {
            headers.insert(name.clone(), value.clone());
        }
        if body.is_some() {
            headers.entry(CONTENT_TYPE).or_insert(self.content.content_type());
        }
        let mut set = |name, value: Vec<u8>| {
            let value = HeaderValue::from_maybe_shared(Bytes::from(value)).expect("ids and signatures are ASCII");
            headers.insert::<HeaderName>(name, value);
        };
        if let Some(origin) = origin {
            let id = [b"msg_".as_slice(), &hex_digits(origin.id)].concat();
            if let Some(signer) = &self.signer {
                let timestamp = jiff::Timestamp::now().as_second().to_string();
                set(SIGNATURE, signer.sign(&id, &timestamp, body.as_deref().unwrap_or_default()).into());
                set(TIMESTAMP, timestamp.into());
            }
            set(ID, id);
            set(TRACEPARENT, origin.traceparent.into());
            set(VERSION, itoa::Buffer::new().format(origin.version).into());
            if origin.replayed {
                set(REPLAY, "true".into());
            }
        }
        Request { method: method.clone(), url, headers, body: body.unwrap_or_default().into() }
    }

    /// The answer's body, and whether the request has succeeded.
    async fn read(
        &self,
        response: Response,
        headers: &HeaderMap,
        label: &Label<'_>,
        method: &Method,
        policy: Policy<'_>,
        answer_limit: Option<usize>,
    ) -> (Bytes, Result<(), Failure>) {
        let status = response.status;
        let wait = headers.get(RETRY_AFTER).and_then(|value| value.to_str().ok());
        let wait = wait.and_then(|value| reply::retry_after(value, jiff::Timestamp::now()));
        let by_status = reply::of_status(label, method, status, wait, policy);
        let script = self.success.as_ref().filter(|_| success::is_asked(status));
        let limit = match answer_limit {
            Some(limit) if script.is_some() || by_status.is_ok() => limit,
            _ if script.is_some() => MAX_JUDGED_BYTES,
            // The status has decided, so a body that fails or never ends changes nothing.
            _ => return (response.body(MAX_IGNORED_BYTES).await.unwrap_or_default(), by_status),
        };
        let body = match response.body(limit + 1).await {
            Ok(body) => body,
            Err(error) => return (Bytes::new(), Err(reply::of_error(label, &error, policy))),
        };
        if body.len() > limit {
            let fault = Fault::new(format!("{label} answered {status} with more than {} MiB", limit >> 20));
            return (body, by_status.and(Err(Failure::SplitBatch(fault.fix("ask it for less")))));
        }
        let Some(script) = script else { return (body, by_status) };
        let verdict = match Box::pin(judge(script, &label.to_string(), status, headers, &body)).await {
            Err(Failure::Retry(fault)) => {
                Err(Failure::Retry(wait.into_iter().fold(fault, Fault::retry_after).retry_for(self.retry.limit)))
            }
            // An answer that is a failure anyway keeps its rules, so a gateway's 404 during a deploy is still an outage.
            Err(Failure::SplitBatch(_)) if by_status.is_err() => by_status,
            // What a script throws may quote the answer, and the answer may repeat a secret.
            Err(Failure::SplitBatch(fault)) => {
                Err(Failure::SplitBatch(Fault::new(self.secrets.conceal(fault.cause())).fix(fault.remedy())))
            }
            verdict => verdict,
        };
        (body, verdict)
    }
}
