//! Stands before the real search server, to add what it lacks and to make it misbehave.

use std::sync::{Arc, Mutex, MutexGuard};

use axum::{
    body::Bytes,
    extract::{DefaultBodyLimit, State},
    http::{HeaderMap, Method, StatusCode, Uri},
};
use opgate_tests::{Authority, Search, http, until};
use serde_json::{Value, json};
use tokio::{
    net::{TcpListener, TcpStream},
    sync::watch,
};

pub struct Proxy {
    address: String,
    shared: Arc<Shared>,
}

struct Shared {
    server: String,
    client: reqwest::Client,
    rules: Mutex<Rules>,
    /// How many more bulk requests may pass.
    allowed: watch::Sender<usize>,
}

#[derive(Default)]
pub struct Rules {
    /// If there are any, a request needs one of them as its `Authorization`.
    pub credentials: Vec<&'static str>,
    /// A request whose path ends so gets 403.
    pub forbidden: Option<&'static str>,
    /// A request whose path ends so gets 404, as from a proxy that has lost its route.
    pub unrouted: Option<&'static str>,
    /// A larger request gets 413.
    pub max_bytes: Option<usize>,
    /// The first write to this id in a bulk request gets 429 and is not passed on, this many more times.
    pub busy: (&'static str, usize),
    /// The first bulk request that holds this text waits, with all after it, until more are allowed.
    pub stop_at: Option<&'static str>,
    /// How many bulk requests have arrived.
    pub bulks: usize,
}

impl Proxy {
    pub async fn before(search: &Search) -> Self {
        let (server, allowed) = (search.url().to_owned(), watch::Sender::new(usize::MAX));
        let shared = Arc::new(Shared { server, client: http(), rules: Mutex::default(), allowed });
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let address = listener.local_addr().unwrap().to_string();
        let app = axum::Router::new().fallback(relay).layer(DefaultBodyLimit::disable()).with_state(shared.clone());
        tokio::spawn(axum::serve(listener, app).into_future());
        Self { address, shared }
    }

    pub fn url(&self) -> String {
        format!("http://{}", self.address)
    }

    /// Opens a second port, with a certificate from this authority.
    pub async fn secure_url(&self, authority: &Authority) -> String {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let url = format!("https://{}", listener.local_addr().unwrap());
        let (tls, plain) = (authority.acceptor(false), self.address.clone());
        tokio::spawn(async move {
            while let Ok((client, _)) = listener.accept().await {
                let (handshake, plain) = (tls.accept(client), TcpStream::connect(plain.clone()));
                tokio::spawn(async { tokio::io::copy_bidirectional(&mut handshake.await?, &mut plain.await?).await });
            }
        });
        url
    }

    pub fn rules(&self) -> MutexGuard<'_, Rules> {
        self.shared.rules.lock().unwrap()
    }

    /// Lets this many more bulk requests pass. The others wait.
    pub fn allow(&self, bulks: usize) {
        self.shared.allowed.send_replace(bulks);
    }

    /// Lets this many pass, and waits until they have.
    pub async fn pass(&self, bulks: usize) {
        self.allow(bulks);
        until("bulk requests", async || *self.shared.allowed.borrow() == 0).await;
    }
}

async fn relay(
    State(shared): State<Arc<Shared>>,
    method: Method,
    uri: Uri,
    headers: HeaderMap,
    body: Bytes,
) -> (StatusCode, Vec<u8>) {
    let (mut body, mut refused) = (String::from_utf8(body.into()).unwrap(), None);
    let is_bulk = uri.path() == "/_bulk";
    {
        let mut rules = shared.rules.lock().unwrap();
        let given = headers.get("authorization").map_or("", |value| value.to_str().unwrap());
        if !rules.credentials.is_empty() && !rules.credentials.contains(&given) {
            return (StatusCode::UNAUTHORIZED, Vec::new());
        }
        if rules.forbidden.is_some_and(|end| uri.path().ends_with(end)) {
            return (StatusCode::FORBIDDEN, r#"{"error": {"type": "security_exception", "reason": "no"}}"#.into());
        }
        if rules.unrouted.is_some_and(|end| uri.path().ends_with(end)) {
            return (StatusCode::NOT_FOUND, r#"{"error": "no route", "status": 404}"#.into());
        }
        if rules.max_bytes.is_some_and(|limit| body.len() > limit) {
            return (StatusCode::PAYLOAD_TOO_LARGE, Vec::new());
        }
        rules.bulks += usize::from(is_bulk);
        if rules.stop_at.take_if(|text| is_bulk && body.contains(*text)).is_some() {
            shared.allowed.send_replace(0);
        }
        if is_bulk && rules.busy.1 > 0 {
            refused = take_write(&mut body, rules.busy.0);
            rules.busy.1 -= usize::from(refused.is_some());
        }
    }
    let take_turn = |allowed: &mut usize| std::mem::replace(allowed, allowed.saturating_sub(1)) > 0;
    while is_bulk && !shared.allowed.send_if_modified(take_turn) {
        shared.allowed.subscribe().wait_for(|allowed| *allowed > 0).await.ok();
    }
    let (status, answer) = if is_bulk && body.is_empty() {
        (StatusCode::OK, r#"{"items": []}"#.into())
    } else {
        let request = shared.client.request(method, format!("{}{uri}", shared.server));
        let kind = if is_bulk { "application/x-ndjson" } else { "application/json" };
        let exchange = async {
            let reply = request.header("content-type", kind).body(body).send().await?;
            reqwest::Result::Ok((reply.status(), reply.bytes().await?))
        };
        exchange.await.unwrap_or((StatusCode::BAD_GATEWAY, Bytes::new()))
    };
    let Some(position) = refused else { return (status, answer.into()) };
    let mut answer: Value = serde_json::from_slice(&answer).unwrap();
    let item = json!({"index": {"status": 429, "error": {"type": "es_rejected_execution_exception"}}});
    answer["items"].as_array_mut().unwrap().insert(position, item);
    (status, answer.to_string().into())
}

/// Removes the first action on `id` from a request that holds no deletes, and says which it was.
fn take_write(body: &mut String, id: &str) -> Option<usize> {
    let mut lines: Vec<_> = body.split_inclusive('\n').collect();
    let position = lines.chunks(2).position(|action| action[0].parse::<Value>().unwrap()["index"]["_id"] == id)?;
    lines.drain(position * 2..position * 2 + 2);
    *body = lines.concat();
    Some(position)
}
