//! The least that a tool must do to send one request an event: read a change stream, and post each document as JSON.
//!
//! It keeps no order and no position, retries nothing, and adds no envelope and no ids. What it costs belongs to
//! MongoDB, its driver, HTTP and the receiver, so it shows how near any such tool can come to a target.

use std::process::Command;

use anyhow::{Context, Result, ensure};
use bson::{Document, Timestamp, doc};
use bytes::Bytes;
use http_body_util::Full;
use hyper::client::conn::http1;
use hyper::header::{CONTENT_TYPE, HOST, HeaderValue};
use hyper::{Request, Uri};
use hyper_util::rt::TokioIo;
use opgate_event::json::{self, Format};
use opgate_tests::Process;
use tokio::net::TcpStream;
use tokio::sync::mpsc;
use tokio::task::JoinSet;

use super::Rig;
use super::backlog::Backlog;
use super::receiver::Receiver;

/// The `rest` sink's default `concurrency`.
const CONNECTIONS: usize = 64;
const REPLY_EVENTS: u32 = 1000;
/// For each connection. Together they hold two replies, so that requests go on while MongoDB prepares the next.
const WAITING_BODIES: usize = 32;

#[derive(clap::Args)]
pub struct Options {
    uri: String,
    database: String,
    /// In epoch seconds
    start: u32,
    /// The receiver's host and port
    address: String,
}

/// A process of its own, like the tools that it is compared with.
pub(super) fn spawn(rig: &Rig, backlog: &Backlog, receiver: &Receiver) -> Result<Process> {
    let mut command = Command::new(std::env::current_exe()?);
    command.args(["relay", rig.mongo.uri(), backlog.database.name(), &backlog.start.to_string()]);
    command.arg(receiver.url.trim_start_matches("http://"));
    Ok(Process::spawn("the relay", command))
}

/// Runs until something fails.
pub async fn run(options: Options) -> Result<()> {
    let (mut tasks, mut connections) = (JoinSet::new(), Vec::new());
    for _ in 0..CONNECTIONS {
        let (sender, bodies) = mpsc::channel(WAITING_BODIES);
        tasks.spawn(post(options.address.clone(), bodies));
        connections.push(sender);
    }
    tasks.spawn(read(options, connections));
    tasks.join_next().await.expect("there are tasks")?
}

async fn read(Options { uri, database, start, .. }: Options, connections: Vec<mpsc::Sender<Bytes>>) -> Result<()> {
    let orders = mongodb::Client::with_uri_str(uri).await?.database(&database).collection::<Document>("orders");
    let stage = doc! {"$changeStream": {"startAtOperationTime": Timestamp { time: start, increment: 0 }}};
    let mut changes = orders.aggregate([stage]).batch_size(REPLY_EVENTS).await?;
    for connection in connections.iter().cycle() {
        ensure!(changes.advance().await?, "the change stream has ended");
        let document = changes.current().get_document("fullDocument")?;
        let mut body = Vec::with_capacity(document.as_bytes().len() * 5 / 4);
        json::document(&mut body, document, Format::Plain);
        connection.send(body.into()).await?;
    }
    Ok(())
}

async fn post(address: String, mut bodies: mpsc::Receiver<Bytes>) -> Result<()> {
    let socket = TcpStream::connect(&address).await?;
    socket.set_nodelay(true)?;
    let (mut sender, connection) = http1::handshake(TokioIo::new(socket)).await?;
    let (host, path) = (HeaderValue::try_from(address)?, Uri::from_static("/orders"));
    let send_all = async {
        while let Some(body) = bodies.recv().await {
            let request = Request::post(path.clone()).header(HOST, host.clone());
            let request = request.header(CONTENT_TYPE, HeaderValue::from_static("application/json"));
            sender.ready().await?;
            let status = sender.send_request(request.body(Full::new(body))?).await?.status();
            ensure!(status.is_success(), "the receiver answered {status}");
        }
        Ok(())
    };
    // One task does both, which is cheaper than a task for the connection.
    tokio::select! { biased; ended = connection => ended.context("the connection failed"), ended = send_all => ended }
}
