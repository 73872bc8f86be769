//! The connection to the user's NATS, and what its answers mean.

use std::time::Duration;

use async_nats::{
    Client, ConnectErrorKind, ConnectOptions, Event, HeaderMap, PublishErrorKind, Request, RequestErrorKind,
    ServerAddr, connection::State,
};
use bytes::Bytes;
use opgate_bus::{Failure, Fault};
use opgate_config::Nats;
use serde_json::{Value, json};
use tokio::sync::watch;

use super::Message;

/// JetStream's codes for a message, and for its headers, that are larger than the stream allows.
const TOO_LARGE: [u64; 2] = [10_054, 10_097];
const CHECK_SERVER: &str = "check `url`, and that the server is up";

pub struct Connection {
    client: Client,
    /// The first failure that the server reported or the connection had. NATS does not say which message it concerns.
    trouble: watch::Receiver<Option<Fault>>,
    /// Changes each time that the client reports a full subscription.
    overflows: watch::Receiver<()>,
    timeout: Duration,
}

pub struct Ack {
    pub stream: String,
    /// For a duplicate, that of the message that the stream has, or 0 if it has only the id.
    pub sequence: u64,
    pub is_duplicate: bool,
}

impl Connection {
    pub async fn open(options: &Nats) -> Result<Self, Failure> {
        let urls = options.url.resolve().map_err(Fault::new)?;
        let servers: Result<Vec<ServerAddr>, _> = urls.split(',').map(|url| url.trim().parse()).collect();
        let servers = servers.map_err(|_| Fault::new("`url` is not a NATS URL").fix("write it as nats://host:4222"))?;
        let (report, trouble) = watch::channel(None);
        let (overflow, overflows) = watch::channel(());
        // A client that went on reconnecting could send what it had buffered after its successor's later messages.
        let connect = with_credentials(ConnectOptions::new(), &servers[0], options)?
            .name("opgate")
            .max_reconnects(servers.len())
            .subscription_capacity(1)
            .event_callback(move |event| {
                if matches!(event, Event::SlowConsumer(_)) {
                    overflow.send_replace(());
                }
                if let Some(fault) = trouble_in(&event) {
                    report.send_modify(|first| _ = first.get_or_insert(fault));
                }
                std::future::ready(())
            });
        let client = connect.connect(servers).await.map_err(|error| {
            let cause = options.url.conceal(&error.to_string());
            let fault = Fault::new(format!("cannot connect to NATS at {}: {cause}", options.url.origin()));
            match error.kind() {
                ConnectErrorKind::Authentication | ConnectErrorKind::AuthorizationViolation => {
                    Failure::Denied(fault.fix("check the login in `url`, or `credentials_file`"))
                }
                ConnectErrorKind::Tls => Failure::Denied(fault.fix("check `tls`")),
                _ => Failure::Outage(fault.fix(CHECK_SERVER)),
            }
        })?;
        Ok(Self { client, trouble, overflows, timeout: options.timeout })
    }

    pub fn is_usable(&self) -> bool {
        self.trouble.borrow().is_none() && self.client.connection_state() == State::Connected
    }

    /// Runs the work until it ends, or the connection has trouble, or `timeout` has passed.
    pub async fn guard<T>(&self, work: impl Future<Output = T>) -> Result<T, Fault> {
        let mut trouble = self.trouble.clone();
        let trouble = async move { trouble.wait_for(Option::is_some).await.ok().and_then(|fault| fault.clone()) };
        tokio::select! {
            biased;
            fault = trouble => Err(fault.unwrap_or_else(lost)),
            done = work => Ok(done),
            () = tokio::time::sleep(self.timeout) => Err(Fault::new(format!("NATS gave no ack in {:?}", self.timeout))
                .fix("check that the server is up, and that a stream has the subject")),
        }
    }

    /// Returns once a stream has stored the message, now or before.
    pub async fn store(&self, message: &Message, id: String) -> Result<Ack, Failure> {
        let request = Request::new().headers(headers(message, id)).payload(message.payload.clone()).timeout(None);
        let no_stream = || {
            Fault::new(format!("no JetStream stream has the subject `{}`", message.subject))
                .fix("create a stream for it, or set `jetstream: false`")
        };
        let reply =
            self.client.send_request(message.subject.clone(), request).await.map_err(|error| match error.kind() {
                RequestErrorKind::NoResponders => no_stream().into(),
                RequestErrorKind::MaxPayloadExceeded => self.too_large(),
                _ => Fault::new(format!("NATS: {error}")).fix(CHECK_SERVER).into(),
            })?;
        let ack: Value = serde_json::from_slice(&reply.payload).unwrap_or_default();
        let Some(code) = ack["error"]["err_code"].as_u64() else {
            // A subscriber may have answered.
            let stored = ack["stream"].as_str().zip(ack["seq"].as_u64()).filter(|_| ack["error"].is_null());
            let (stream, sequence) = stored.ok_or_else(no_stream)?;
            return Ok(Ack { stream: stream.to_owned(), sequence, is_duplicate: ack["duplicate"] == true });
        };
        let description = ack["error"]["description"].as_str().unwrap_or_default();
        let fault = Fault::new(format!("the stream for `{}` refused a message: {description}", message.subject));
        if TOO_LARGE.contains(&code) {
            return Err(Failure::DeadLetter(
                fault.fix("raise its `max_msg_size`, or make the event smaller with a step"),
            ));
        }
        Err(Failure::Outage(fault.fix("check the stream's limits, and the server's log")))
    }

    /// Only queues the message. See [`Self::confirm`].
    pub async fn publish(&self, message: &Message, id: String) -> Result<(), Failure> {
        let published =
            self.client.publish_with_headers(message.subject.clone(), headers(message, id), message.payload.clone());
        published.await.map_err(|error| match error.kind() {
            PublishErrorKind::MaxPayloadExceeded => self.too_large(),
            _ => Fault::new(format!("NATS: {error}")).fix(CHECK_SERVER).into(),
        })
    }

    /// Returns once the server has read all that was published, and has refused none of it.
    ///
    /// The client reports a refusal or a lost connection as an event, from a task of its own, so the reply to a request can
    /// overtake it. Only another event cannot. So this causes one, by sending two messages to a subscription that holds one.
    pub async fn confirm(&self) -> Result<(), Fault> {
        let (inbox, mut overflows) = (self.client.new_inbox(), self.overflows.clone());
        overflows.mark_unchanged();
        let _unread = self.client.subscribe(inbox.clone()).await.map_err(|_| lost())?;
        for _ in 0..2 {
            self.client.publish(inbox.clone(), Bytes::new()).await.map_err(|_| lost())?;
        }
        overflows.changed().await.map_err(|_| lost())?;
        self.trouble.borrow().clone().map_or(Ok(()), Err)
    }

    /// Whether some stream has a subject that the pattern matches. None if the user may not ask.
    pub async fn has_stream(&self, pattern: &str) -> Option<bool> {
        let request = self.client.request("$JS.API.STREAM.NAMES", json!({"subject": pattern}).to_string().into());
        match self.guard(request).await.ok()? {
            Ok(reply) => Some(serde_json::from_slice::<Value>(&reply.payload).ok()?["streams"][0].is_string()),
            Err(error) => (error.kind() == RequestErrorKind::NoResponders).then_some(false),
        }
    }

    fn too_large(&self) -> Failure {
        let cause =
            format!("the message is larger than the NATS server's limit of {} bytes", self.client.max_payload());
        Failure::DeadLetter(Fault::new(cause).fix("raise its `max_payload`, or make the event smaller with a step"))
    }
}

fn with_credentials(mut connect: ConnectOptions, server: &ServerAddr, options: &Nats) -> Result<ConnectOptions, Fault> {
    let decode = |text: &str| percent_encoding::percent_decode_str(text).decode_utf8_lossy().into_owned();
    connect = match (server.username(), server.password()) {
        (Some(user), Some(password)) => connect.user_and_password(decode(user), decode(password)),
        (Some(token), None) => connect.token(decode(token)),
        (None, _) => connect,
    };
    if let Some(path) = &options.credentials_file {
        let unusable = |error: std::io::Error| {
            Fault::new(format!("cannot read `credentials_file`: {}", error.kind()))
                .fix("give the path of a `.creds` file on the machine of the service that connects")
        };
        let text =
            opgate_config::read_pem(std::path::Path::new(&path.resolve().map_err(Fault::new)?)).map_err(unusable)?;
        connect = connect.credentials(&text).map_err(unusable)?;
    }
    // A server may require TLS even if the config does not. A plain one needs no authorities on this machine.
    let tls = crate::tls_config(&options.tls.clone().unwrap_or_default());
    Ok(match &options.tls {
        Some(_) => connect.tls_client_config(tls?).require_tls(true),
        None => match tls {
            Ok(tls) => connect.tls_client_config(tls).tls_optional(),
            Err(_) => connect,
        },
    })
}

fn headers(message: &Message, id: String) -> HeaderMap {
    let mut headers = HeaderMap::new();
    headers.insert(async_nats::header::NATS_MESSAGE_ID, id);
    for (name, value) in &message.headers {
        headers.insert(name.as_str(), value.as_str());
    }
    headers
}

fn trouble_in(event: &Event) -> Option<Fault> {
    match event {
        Event::Disconnected | Event::Closed => Some(lost()),
        Event::ServerError(error) => Some(
            Fault::new(format!("NATS answered: {error}"))
                .fix("allow the user to publish to the subject, and to use `_INBOX.>`"),
        ),
        _ => None,
    }
}

fn lost() -> Fault {
    Fault::new("the connection to NATS was lost").fix(CHECK_SERVER)
}
