//! The user's endpoint: it records what it is sent, and answers as the test says.

use std::net::SocketAddr;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use axum::body::Body;
use axum::extract::State;
use axum::http::HeaderMap;
use axum::response::Response;
use axum::serve::Listener;
use bytes::Bytes;
use serde_json::Value;
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::{oneshot, watch};
use tokio_rustls::TlsAcceptor;
use tokio_rustls::server::TlsStream;

use crate::wait::{patience, poll};
use crate::{Authority, free_port};

pub struct Webhook {
    address: SocketAddr,
    tls: Option<TlsAcceptor>,
    shared: Arc<Shared>,
    /// Dropping it closes the port.
    open: Mutex<Option<oneshot::Sender<()>>>,
}

type Script = Box<dyn FnMut(&Request) -> Reply + Send>;

struct Shared {
    script: Mutex<Script>,
    held: watch::Sender<bool>,
    recording: AtomicBool,
    arrived: Mutex<Vec<Request>>,
    accepted: Mutex<Vec<Request>>,
}

#[derive(Clone, Debug)]
pub struct Request {
    pub method: String,
    /// With the query, not decoded.
    pub path: String,
    pub headers: HeaderMap,
    pub body: Bytes,
    pub at: Instant,
}

#[derive(Clone, Debug)]
pub struct Reply {
    status: u16,
    delay: Duration,
    headers: Vec<(String, String)>,
    body: String,
}

impl Webhook {
    /// Answers 200 until told otherwise.
    pub async fn start() -> Self {
        Self::listen(None).await
    }

    /// HTTPS. With `mutual` it demands the authority's client certificate.
    pub async fn with_tls(authority: &Authority, mutual: bool) -> Self {
        Self::listen(Some(authority.acceptor(mutual))).await
    }

    async fn listen(tls: Option<TlsAcceptor>) -> Self {
        let shared = Arc::new(Shared {
            script: Mutex::new(Box::new(|_| Reply::ok())),
            held: watch::Sender::new(false),
            recording: AtomicBool::new(true),
            arrived: Mutex::default(),
            accepted: Mutex::default(),
        });
        let webhook = Self { address: ([127, 0, 0, 1], free_port()).into(), tls, shared, open: Mutex::default() };
        webhook.reopen().await;
        webhook
    }

    /// Without a trailing slash.
    pub fn url(&self) -> String {
        format!("{}://{}", if self.tls.is_some() { "https" } else { "http" }, self.address)
    }

    /// Decides the reply to each request from now on.
    pub fn reply_with(&self, script: impl FnMut(&Request) -> Reply + Send + 'static) {
        *self.shared.script.lock().unwrap() = Box::new(script);
    }

    /// Keeps no more requests, for a long run whose script looks at each.
    pub fn stop_recording(&self) {
        self.shared.recording.store(false, Ordering::Relaxed);
    }

    /// Takes requests and answers none until [`Self::release`].
    pub fn hold(&self) {
        self.shared.held.send_replace(true);
    }

    pub fn release(&self) {
        self.shared.held.send_replace(false);
    }

    /// Refuses connections until [`Self::reopen`].
    pub fn close(&self) {
        self.open.lock().unwrap().take();
    }

    pub async fn reopen(&self) {
        let tcp = crate::eventually("the webhook's port", async || TcpListener::bind(self.address).await.ok()).await;
        let (open, closed) = oneshot::channel();
        *self.open.lock().unwrap() = Some(open);
        let closed = async move { closed.await.unwrap_or(()) };
        let app = axum::Router::new().fallback(receive).with_state(self.shared.clone());
        match self.tls.clone() {
            None => tokio::spawn(axum::serve(tcp, app).with_graceful_shutdown(closed).into_future()),
            Some(tls) => {
                tokio::spawn(axum::serve(Https { tcp, tls }, app).with_graceful_shutdown(closed).into_future())
            }
        };
    }

    /// Every request, in order of arrival, whatever the reply.
    pub fn requests(&self) -> Vec<Request> {
        self.shared.arrived.lock().unwrap().clone()
    }

    /// The requests answered with 2xx, in the order of their answers.
    pub fn accepted(&self) -> Vec<Request> {
        self.shared.accepted.lock().unwrap().clone()
    }

    /// Gives the accepted requests, and forgets every request so far.
    pub fn take(&self) -> Vec<Request> {
        self.shared.arrived.lock().unwrap().clear();
        std::mem::take(&mut self.shared.accepted.lock().unwrap())
    }

    /// The JSON bodies of the accepted requests, with batches flattened.
    pub fn events(&self) -> Vec<Value> {
        self.accepted().iter().flat_map(Request::events).collect()
    }

    /// Waits for at least `count` of [`Self::events`], and gives them all.
    pub async fn wait_events(&self, count: usize) -> Vec<Value> {
        let enough = poll(patience(), async || Some(self.events()).filter(|events| events.len() >= count)).await;
        enough.unwrap_or_else(|| {
            let events = self.events();
            panic!("expected {count} events, and got {}: {:.2000}", events.len(), Value::from(events).to_string())
        })
    }

    /// Waits for at least `count` of [`Self::accepted`], and gives them all.
    pub async fn wait_accepted(&self, count: usize) -> Vec<Request> {
        let enough = poll(patience(), async || Some(self.accepted()).filter(|all| all.len() >= count)).await;
        enough.unwrap_or_else(|| panic!("expected {count} requests, and got {}", self.accepted().len()))
    }
}

async fn receive(State(shared): State<Arc<Shared>>, request: axum::extract::Request) -> Response {
    let (head, body) = request.into_parts();
    let Ok(body) = axum::body::to_bytes(body, usize::MAX).await else {
        return Response::builder().status(400).body(Body::empty()).unwrap();
    };
    let path = head.uri.path_and_query().map(ToString::to_string).unwrap_or_default();
    let request = Request { method: head.method.to_string(), path, headers: head.headers, body, at: Instant::now() };
    let recording = shared.recording.load(Ordering::Relaxed);
    if recording {
        shared.arrived.lock().unwrap().push(request.clone());
    }
    shared.held.subscribe().wait_for(|held| !held).await.ok();
    let reply = (shared.script.lock().unwrap())(&request);
    if !reply.delay.is_zero() {
        tokio::time::sleep(reply.delay).await;
    }
    if recording && (200..300).contains(&reply.status) {
        shared.accepted.lock().unwrap().push(request);
    }
    let head = reply.headers.into_iter().fold(Response::builder(), |head, (name, value)| head.header(name, value));
    head.status(reply.status).body(reply.body.into()).unwrap()
}

impl Request {
    pub fn header(&self, name: &str) -> Option<&str> {
        self.headers.get(name)?.to_str().ok()
    }

    pub fn text(&self) -> &str {
        std::str::from_utf8(&self.body).expect("a UTF-8 body")
    }

    pub fn json(&self) -> Value {
        serde_json::from_slice(&self.body).unwrap_or_else(|error| panic!("{error}: {:.2000}", self.text()))
    }

    /// The items of a batch, or the one body. None without a body.
    pub fn events(&self) -> Vec<Value> {
        match (!self.body.is_empty()).then(|| self.json()) {
            Some(Value::Array(batch)) => batch,
            single => single.into_iter().collect(),
        }
    }
}

impl Reply {
    pub fn ok() -> Self {
        Self::status(200)
    }

    pub fn status(status: u16) -> Self {
        Self { status, delay: Duration::ZERO, headers: Vec::new(), body: String::new() }
    }

    pub fn after(self, delay: Duration) -> Self {
        Self { delay, ..self }
    }

    pub fn header(mut self, name: &str, value: &str) -> Self {
        self.headers.push((name.to_owned(), value.to_owned()));
        self
    }

    pub fn body(self, body: impl Into<String>) -> Self {
        Self { body: body.into(), ..self }
    }
}

struct Https {
    tcp: TcpListener,
    tls: TlsAcceptor,
}

impl Listener for Https {
    type Io = TlsStream<TcpStream>;
    type Addr = SocketAddr;

    async fn accept(&mut self) -> (Self::Io, SocketAddr) {
        loop {
            let (connection, peer) = Listener::accept(&mut self.tcp).await;
            if let Ok(Ok(secured)) = tokio::time::timeout(Duration::from_secs(5), self.tls.accept(connection)).await {
                return (secured, peer);
            }
        }
    }

    fn local_addr(&self) -> std::io::Result<SocketAddr> {
        self.tcp.local_addr()
    }
}
