//! The messages between a process and its workers. Both ends are the same build, and nothing here is stored.
//!
//! A worker sends [`Reply::Ready`] once. For each [`Turn`] it then sends any number of logs and searches, and the
//! answers. It waits for a [`SearchResult`] after each search.

use std::{
    io::{self, Read},
    time::Duration,
};

use bytes::Bytes;
use prost::Message;
use serde::{Serialize, de::DeserializeOwned};
use tokio::io::{AsyncRead, AsyncReadExt};

use crate::limits::Limits;

/// Where a program cannot run its own image again, an upgrade may have replaced its file.
pub const VERSION: &str = env!("CARGO_PKG_VERSION");

/// Calls of one script. The worker answers the first, and as many more as it has time for.
#[derive(Message)]
pub struct Turn {
    #[prost(uint64, tag = "1")]
    pub script: u64,
    /// Left out if the worker has it already.
    #[prost(message, optional, tag = "2")]
    pub source: Option<Source>,
    #[prost(enumeration = "Wanted", tag = "3")]
    pub wanted: i32,
    #[prost(message, repeated, tag = "4")]
    pub calls: Vec<Arguments>,
    /// Scripts that will not be called again.
    #[prost(uint64, repeated, tag = "5")]
    pub forget: Vec<u64>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, prost::Enumeration)]
pub enum Wanted {
    /// One answer, which says whether the script loads.
    Check = 0,
    Truth = 1,
    Value = 2,
    /// See `Script::evaluate_query`.
    Query = 3,
}

#[derive(Clone, PartialEq, Eq, Message)]
pub struct Source {
    #[prost(string, tag = "1")]
    pub text: String,
    #[prost(uint64, tag = "2")]
    timeout_nanos: u64,
    #[prost(uint64, tag = "3")]
    max_memory: u64,
}

#[derive(Clone, Message)]
pub struct Arguments {
    #[prost(enumeration = "Signature", tag = "1")]
    pub signature: i32,
    /// `db.collection`
    #[prost(bytes = "bytes", tag = "2")]
    pub namespace: Bytes,
    /// The event or the document. This and `changes` are BSON, or empty where there is none.
    #[prost(bytes = "bytes", tag = "3")]
    pub subject: Bytes,
    #[prost(bytes = "bytes", tag = "4")]
    pub changes: Bytes,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, prost::Enumeration)]
pub enum Signature {
    Event = 0,
    Document = 1,
    StreamPipeline = 2,
    ReadPipeline = 3,
}

#[derive(Message)]
pub struct Envelope {
    #[prost(oneof = "Reply", tags = "1, 2, 3, 4")]
    pub reply: Option<Reply>,
}

#[derive(prost::Oneof)]
pub enum Reply {
    /// The worker's [`VERSION`].
    #[prost(string, tag = "1")]
    Ready(String),
    #[prost(string, tag = "2")]
    Log(String),
    #[prost(message, tag = "3")]
    Search(SearchRequest),
    #[prost(message, tag = "4")]
    Answers(Answers),
}

#[derive(Message)]
pub struct SearchRequest {
    #[prost(string, tag = "1")]
    pub db: String,
    #[prost(string, tag = "2")]
    pub collection: String,
    #[prost(bytes = "vec", repeated, tag = "3")]
    pub pipeline: Vec<Vec<u8>>,
    #[prost(uint64, tag = "4")]
    pub max_bytes: u64,
}

#[derive(Message)]
pub struct SearchResult {
    #[prost(bytes = "bytes", repeated, tag = "1")]
    pub documents: Vec<Bytes>,
    /// A `FindError`.
    #[prost(string, optional, tag = "2")]
    pub error: Option<String>,
}

#[derive(Message)]
pub struct Answers {
    #[prost(message, repeated, tag = "1")]
    pub answers: Vec<Answer>,
    /// The worker ends after this message.
    #[prost(bool, tag = "2")]
    pub is_last: bool,
}

#[derive(Message)]
pub struct Answer {
    #[prost(bool, tag = "1")]
    pub truth: bool,
    /// The BSON of a `Payload`.
    #[prost(bytes = "bytes", tag = "2")]
    pub value: Bytes,
    /// A `ScriptError`.
    #[prost(string, optional, tag = "3")]
    pub error: Option<String>,
}

impl Source {
    pub fn new(text: String, limits: Limits) -> Self {
        let timeout_nanos = limits.timeout.as_nanos().try_into().unwrap_or(u64::MAX);
        Self { text, timeout_nanos, max_memory: limits.max_memory as u64 }
    }

    pub fn limits(&self) -> Limits {
        Limits { timeout: Duration::from_nanos(self.timeout_nanos), max_memory: self.max_memory as usize }
    }
}

/// Errors are rare, so they travel as JSON and need no messages of their own.
pub fn pack_error(error: &impl Serialize) -> Option<String> {
    Some(serde_json::json!(error).to_string())
}

pub fn unpack_error<E: DeserializeOwned>(error: Option<&str>) -> io::Result<Option<E>> {
    Ok(error.map(serde_json::from_str).transpose()?)
}

/// The message after its length.
pub fn frame(message: &impl Message) -> Vec<u8> {
    let length = message.encoded_len();
    let mut frame = Vec::with_capacity(size_of::<usize>() + length);
    frame.extend_from_slice(&length.to_ne_bytes());
    message.encode(&mut frame).expect("a Vec has room for any message");
    frame
}

pub fn read_blocking<M: Message + Default>(mut socket: impl Read) -> io::Result<M> {
    let mut length = [0; size_of::<usize>()];
    socket.read_exact(&mut length)?;
    let mut body = vec![0; usize::from_ne_bytes(length)];
    socket.read_exact(&mut body)?;
    M::decode(Bytes::from(body)).map_err(io::Error::other)
}

pub async fn read<M: Message + Default>(socket: &mut (impl AsyncRead + Unpin)) -> io::Result<M> {
    let mut length = [0; size_of::<usize>()];
    socket.read_exact(&mut length).await?;
    let mut body = vec![0; usize::from_ne_bytes(length)];
    socket.read_exact(&mut body).await?;
    M::decode(Bytes::from(body)).map_err(io::Error::other)
}
