//! The webhook of the benchmark. It checks every document that it is sent, at little cost and in any envelope.

use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Instant;

use anyhow::{Result, ensure};
use axum::extract::{DefaultBodyLimit, State};
use axum::routing::post;
use axum::serve::ListenerExt;
use bytes::Bytes;
use tokio::net::TcpListener;
use tokio::task::JoinSet;

use super::backlog::{MARK, PROBES, text};
use super::kafka::Broker;

pub struct Receiver {
    pub url: String,
    kafka: Option<Broker>,
    pub tally: SharedTally,
    _server: JoinSet<std::io::Result<()>>,
}

#[derive(Clone)]
pub struct SharedTally(Arc<Mutex<Tally>>);

#[derive(Default)]
pub struct Tally {
    /// When each id first came.
    pub arrivals: Vec<Option<Instant>>,
    pub distinct: u32,
    pub newest: Option<Instant>,
    pub probes: u32,
    pub trace_exports: u32,
    damaged: u32,
}

impl Receiver {
    /// Expects the ids below `count` at `/orders`, and takes OTLP exports too.
    pub async fn start(count: u32) -> Result<Self> {
        let tally = Tally { arrivals: vec![None; count as usize], ..Tally::default() };
        let tally = SharedTally(Arc::new(Mutex::new(tally)));
        let app = axum::Router::new()
            .route("/orders", post(async |State(tally): State<SharedTally>, body: Bytes| tally.scan(&body)))
            .route(
                "/v1/traces",
                post(async |State(tally): State<SharedTally>, _: Bytes| tally.get().trace_exports += 1),
            )
            .layer(DefaultBodyLimit::disable())
            .with_state(tally.clone());
        let listener = TcpListener::bind("127.0.0.1:0").await?;
        let url = format!("http://{}", listener.local_addr()?);
        let listener = listener.tap_io(|connection| connection.set_nodelay(true).unwrap_or(()));
        let mut server = JoinSet::new();
        server.spawn(axum::serve(listener, app).into_future());
        Ok(Self { url, kafka: None, tally, _server: server })
    }

    /// Starts a mock Kafka, and a consumer that brings its records here.
    pub async fn start_kafka(&mut self) -> Result<()> {
        self.kafka = Some(Broker::start(&format!("{}/orders", self.url)).await?);
        Ok(())
    }

    /// Empty unless Kafka was started.
    pub fn brokers(&self) -> &str {
        self.kafka.as_ref().map_or("", |broker| &broker.address)
    }

    pub fn check(&self) -> Result<()> {
        let damaged = self.tally.get().damaged;
        ensure!(damaged == 0, "{damaged} documents arrived damaged, or were never written");
        Ok(())
    }
}

impl SharedTally {
    pub fn get(&self) -> MutexGuard<'_, Tally> {
        self.0.lock().unwrap()
    }

    /// Counts each order in a body, whose note must be whole.
    pub fn scan(&self, body: &[u8]) {
        let now = Instant::now();
        let mut tally = self.get();
        for mark in memchr::memchr_iter(MARK, body) {
            match id_of_note(&body[mark + 1..]) {
                Some(PROBES..) => tally.probes += 1,
                Some(id) if (id as usize) < tally.arrivals.len() => {
                    if tally.arrivals[id as usize].is_none() {
                        tally.arrivals[id as usize] = Some(now);
                        tally.distinct += 1;
                        tally.newest = Some(now);
                    }
                }
                _ => tally.damaged += 1,
            }
        }
    }
}

fn id_of_note(note: &[u8]) -> Option<u32> {
    let (digits, rest) = note.split_at_checked(8)?;
    let id = str::from_utf8(digits).ok()?.parse().ok()?;
    rest.starts_with(text(id).as_bytes()).then_some(id)
}
