//! The JetStream calls that the bus makes, with their errors turned into faults.

use std::{fmt, sync::Arc, time::Duration};

use async_nats::{
    Client, HeaderMap, Request,
    connection::State,
    header::{NATS_EXPECTED_LAST_SEQUENCE, NATS_EXPECTED_LAST_SUBJECT_SEQUENCE},
    jetstream::{
        self, ErrorCode,
        message::StreamMessage,
        publish::PublishAck,
        response::Response,
        stream::{self, RawMessage},
    },
};
use bytes::Bytes;
use serde_json::{Value, json};
use tokio::sync::watch;

use crate::{
    Fault, Prefix, Shortage,
    account::Allowances,
    created::{self, CreatedStreams},
    refusals::{LastDenial, refused},
    store::KnownPointers,
};

const TIMEOUT: Duration = Duration::from_secs(4);
/// Of a message's `max_payload`, this is kept for its headers and for the fields around its data.
const WRAPPING_BYTES: usize = 256;
/// More than NATS adds to a message that it stores: its subject, its headers and a record around them.
pub(crate) const OVERHEAD_BYTES: u64 = 384;
pub(crate) const CHECK_SERVER: &str =
    "check that NATS is up, with JetStream on. If its disk is full or has been, make room and then restart nats-server";

#[derive(Clone)]
pub(crate) struct Nats {
    pub client: Client,
    pub prefix: Prefix,
    /// Changes whenever the connection is lost or made.
    pub connection: watch::Receiver<()>,
    pub shortage: watch::Sender<Option<(Shortage, Fault)>>,
    pub allowances: Arc<Allowances>,
    pub pointers: Arc<KnownPointers>,
    created: Arc<CreatedStreams>,
    denial: LastDenial,
}

/// What must hold for a message to be stored.
#[derive(Clone, Copy)]
pub(crate) enum Expect {
    Anything,
    /// The stream's last sequence.
    Stream(u64),
    /// The subject's last sequence, or 0 if it has no message.
    Subject(u64),
}

pub(crate) enum Published {
    At(u64),
    /// Someone else wrote first.
    Conflict,
    Full,
}

impl Nats {
    pub fn new(client: Client, prefix: Prefix, connection: watch::Receiver<()>, denial: LastDenial) -> Self {
        Self {
            client,
            prefix,
            connection,
            shortage: watch::Sender::new(None),
            allowances: Arc::default(),
            pointers: Arc::default(),
            created: Arc::default(),
            denial,
        }
    }

    /// The most data for one message, by the `max_payload` of the server, the account or the user. It can change.
    pub fn max_data(&self) -> usize {
        self.client.max_payload().saturating_sub(WRAPPING_BYTES).max(WRAPPING_BYTES)
    }

    /// After an error the message may or may not be stored.
    pub async fn publish(&self, subject: String, payload: Bytes, expect: Expect) -> Result<Published, Fault> {
        let mut request = Request::new().payload(payload);
        let expected = match expect {
            Expect::Anything => None,
            Expect::Stream(last) => Some((NATS_EXPECTED_LAST_SEQUENCE, last)),
            Expect::Subject(last) => Some((NATS_EXPECTED_LAST_SUBJECT_SEQUENCE, last)),
        };
        if let Some((header, last)) = expected {
            request = request.headers(HeaderMap::from_iter([(header, last.into())]));
        }
        match serde_json::from_slice(&self.request(subject, request).await?).map_err(failed)? {
            Response::<PublishAck>::Ok(ack) => Ok(Published::At(ack.sequence)),
            Response::Err { error } => match error.error_code() {
                ErrorCode::STREAM_WRONG_LAST_SEQUENCE => Ok(Published::Conflict),
                ErrorCode::STREAM_STORE_FAILED if error.to_string().contains("maximum") => Ok(Published::Full),
                _ => Err(refused(error)),
            },
        }
    }

    /// Calls the JetStream API. None if the stream, consumer or message does not exist.
    pub async fn call(&self, method: String, body: Value) -> Result<Option<Value>, Fault> {
        let error = match self.ask(method, body).await? {
            Ok(reply) => return Ok(Some(reply)),
            Err(error) => error,
        };
        match error.error_code() {
            ErrorCode::STREAM_NOT_FOUND
            | ErrorCode::CONSUMER_NOT_FOUND
            | ErrorCode::NO_MESSAGE_FOUND
            | ErrorCode::SEQUENCE_NOT_FOUND
            | ErrorCode::STREAM_MESSAGE_DELETE_FAILED => Ok(None),
            _ => Err(refused(error)),
        }
    }

    /// Replaces a stream's config with an edited one that was asked for at `read_at`. NATS has no compare-and-set for
    /// it, and deletes messages to fit a smaller size. So a process that was paused must not send what it read before.
    pub async fn update_stream(
        &self,
        config: Value,
        read_at: std::time::Instant,
    ) -> Result<Result<Value, jetstream::Error>, Fault> {
        let stream = config["name"].as_str().unwrap_or_default().to_owned();
        if read_at.elapsed() > crate::LEASE {
            return Err(Fault::new(format!("reading the NATS stream {stream} took too long")).fix("try again"));
        }
        self.ask(format!("STREAM.UPDATE.{stream}"), config).await
    }

    /// Like [`Self::call`], but returns the server's error for the caller to inspect.
    pub async fn ask(&self, method: String, body: Value) -> Result<Result<Value, jetstream::Error>, Fault> {
        if let Some(stream) = created::stream_used_by(&method, &body)
            && let Err(error) = self.until_created(stream).await?
        {
            return Ok(Err(error));
        }
        if let Some(stream) = method.strip_prefix("STREAM.DELETE.") {
            self.created.forget(stream);
        }
        self.ask_now(&method, body).await
    }

    /// Waits for a stream that is being created. Returns the server's error if there is no such stream.
    async fn until_created(&self, stream: &str) -> Result<Result<(), jetstream::Error>, Fault> {
        if self.created.has(stream) {
            return Ok(Ok(()));
        }
        for _ in 0..100 {
            match self.ask_now(&format!("STREAM.INFO.{stream}"), Value::Null).await? {
                Ok(info) if self.created.record(stream, &info) => return Ok(Ok(())),
                Ok(_) => tokio::time::sleep(TIMEOUT / 100).await,
                Err(error) => return Ok(Err(error)),
            }
        }
        Err(failed(format!("the stream {stream} is still being created")))
    }

    async fn ask_now(&self, method: &str, body: Value) -> Result<Result<Value, jetstream::Error>, Fault> {
        let request = Request::new().payload(if body.is_null() { Bytes::new() } else { body.to_string().into() });
        let reply = self.request(format!("$JS.API.{method}"), request).await?;
        Ok(match serde_json::from_slice(&reply).map_err(failed)? {
            Response::Ok(reply) => Ok(reply),
            Response::Err { error } => Err(error),
        })
    }

    /// Reads from the stream's leader. A direct get is faster, but a follower may answer with an old value.
    pub async fn message(&self, stream: &str, query: Value) -> Result<Option<StreamMessage>, Fault> {
        let Some(mut reply) = self.call(format!("STREAM.MSG.GET.{stream}"), query).await? else { return Ok(None) };
        let raw: RawMessage = serde_json::from_value(reply["message"].take()).map_err(failed)?;
        raw.try_into().map(Some).map_err(failed)
    }

    /// Deletes exactly that message, if it is still there.
    pub async fn delete(&self, stream: &str, sequence: u64) -> Result<(), Fault> {
        self.call(format!("STREAM.MSG.DELETE.{stream}"), json!({"seq": sequence, "no_erase": true})).await.map(drop)
    }

    /// Deletes the messages that match the filter, oldest first, up to the sequence `last`. Later writes stay.
    ///
    /// `STREAM.PURGE` must never be used for this. When a node of a NATS 2.9 cluster restarts, it repeats a recent purge
    /// without its filter, and so loses every earlier message of the stream (nats-server issue 4196).
    pub async fn delete_matching(&self, stream: &str, filter: &str, last: u64) -> Result<(), Fault> {
        let next = |from: u64| self.message(stream, json!({"seq": from, "next_by_subj": filter}));
        let Some(first) = next(1).await? else { return Ok(()) };
        let last = self.state(stream).await?.map_or(0, |state| state.last_sequence.min(last));
        let mut found = Some(first);
        while let Some(sequence) = found.map(|message| message.sequence).filter(|&sequence| sequence <= last) {
            ((), found) = tokio::try_join!(self.delete(stream, sequence), next(sequence + 1))?;
        }
        Ok(())
    }

    pub async fn state(&self, stream: &str) -> Result<Option<stream::State>, Fault> {
        let info = self.call(format!("STREAM.INFO.{stream}"), Value::Null).await?;
        info.map(|mut info| serde_json::from_value(info["state"].take()).map_err(failed)).transpose()
    }

    /// Creates a queue's stream, or brings its size and replicas up to date.
    pub async fn provide(&self, config: stream::Config) -> Result<(), Fault> {
        let (name, wanted, read_at) = (&config.name, json!(config), std::time::Instant::now());
        match self.call(format!("STREAM.INFO.{name}"), Value::Null).await? {
            None => self.call(format!("STREAM.CREATE.{name}"), wanted).await.map(drop),
            Some(info) if ["max_bytes", "num_replicas"].iter().all(|key| info["config"][key] == wanted[key]) => Ok(()),
            Some(_) => self.update_stream(wanted, read_at).await?.map(drop).map_err(refused),
        }
    }

    /// Fails at once if the connection is or goes down, since the reply will then never come.
    async fn request(&self, subject: String, request: Request) -> Result<Bytes, Fault> {
        let mut connection = self.connection.clone();
        connection.mark_unchanged();
        self.has_room_for(&subject)?;
        self.connected()?;
        tokio::select! {
            reply = self.client.send_request(subject, request.timeout(Some(TIMEOUT))) => {
                reply.map(|reply| reply.payload).map_err(|error| self.denial.recent().unwrap_or_else(|| failed(error)))
            }
            _ = connection.changed() => Err(failed("the connection was lost")),
        }
    }

    pub fn connected(&self) -> Result<(), Fault> {
        self.has_room_for("")?;
        if self.client.connection_state() == State::Connected { Ok(()) } else { Err(failed("not connected")) }
    }

    fn has_room_for(&self, subject: &str) -> Result<(), Fault> {
        match &*self.shortage.borrow() {
            Some((shortage, fault)) if shortage.holds(self.prefix.strip_subject(subject)) => Err(fault.clone()),
            _ => Ok(()),
        }
    }
}

/// On a full disk NATS hangs or turns JetStream off, and tells its clients nothing, so each such fault names the disk.
pub(crate) fn failed(cause: impl fmt::Display) -> Fault {
    Fault::new(format!("NATS: {cause}")).fix(CHECK_SERVER)
}
