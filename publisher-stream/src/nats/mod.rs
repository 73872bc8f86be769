//! The `nats` sink.
//!
//! JetStream may refuse one message and store the next, and would then drop the next one's repeat as a duplicate. So a
//! message is sent only after the ack of each earlier one that it must follow. All others are sent together, as a round.

mod connection;
mod message;
mod repeats;

use futures::{StreamExt, stream};
pub use message::{Message, Subject};
use opgate_bus::{Failure, Fault, Outcome};
use opgate_config::{Nats, Plan, Route, Sink, SinkKind};
use opgate_event::Event;
use tokio::sync::Mutex;

use self::{
    connection::{Ack, Connection},
    repeats::Repeats,
};
use crate::{content::Content, rounds::rounds};

/// The most messages that wait for their acks.
const IN_FLIGHT: usize = 512;

pub struct NatsSink {
    options: Nats,
    subject: Subject,
    content: Content,
    id_suffix: String,
    connection: Mutex<Option<Connection>>,
    repeats: Mutex<Repeats>,
}

/// A message, and the index of its event.
type Numbered = (usize, Message);

impl NatsSink {
    pub fn open(options: &Nats, id_suffix: String) -> Result<Self, Fault> {
        options.url.resolve().map_err(Fault::new)?;
        let (subject, content) = (Subject::new(&options.subject)?, Content::open(&options.message, &options.subject)?);
        Ok(Self {
            options: options.clone(),
            subject,
            content,
            id_suffix,
            connection: Mutex::default(),
            repeats: Mutex::default(),
        })
    }

    pub async fn deliver(&self, events: &[Event]) -> Vec<Outcome> {
        // None until the event has its outcome.
        let (mut outcomes, mut messages) = (vec![None; events.len()], Vec::new());
        for (at, event) in events.iter().enumerate() {
            match Message::of(event, &self.subject, &self.content) {
                Ok(Some(message)) => messages.push((at, message)),
                Ok(None) => outcomes[at] = Some(Outcome::Skipped),
                Err(fault) => outcomes[at] = Some(Failure::DeadLetter(fault).into()),
            }
        }
        let sent = if messages.is_empty() { Ok(()) } else { self.send(events, &messages, &mut outcomes).await };
        let rest = sent.map_or_else(Outcome::Failed, |()| Outcome::Done);
        outcomes.into_iter().map(|outcome| outcome.unwrap_or_else(|| rest.clone())).collect()
    }

    /// The result is that of each event that is left without an outcome. The connection is kept only after a success.
    async fn send(
        &self,
        events: &[Event],
        messages: &[Numbered],
        outcomes: &mut [Option<Outcome>],
    ) -> Result<(), Failure> {
        let mut kept = self.connection.lock().await;
        let (connection, is_new) = match kept.take().filter(Connection::is_usable) {
            Some(connection) => (connection, false),
            None => (Connection::open(&self.options).await?, true),
        };
        if self.options.jetstream {
            self.repeats.lock().await.begin_call();
            // Each message is a channel of its own.
            let rounds =
                rounds(messages.iter().map(|(at, _)| (&events[*at], *at)), self.options.message.order_by.as_ref());
            for round in rounds {
                connection.guard(self.store(&connection, events, messages, round, outcomes)).await??;
            }
        } else {
            // NATS does not say which message it refused, so all since the last confirmation are sent again. After a
            // failure they begin one at a time, so that subscribers do not get the others again with each retry.
            let (mut rest, mut count) = (messages, if is_new { 1 } else { messages.len() });
            while !rest.is_empty() {
                let (next, later) = rest.split_at(count.min(rest.len()));
                connection.guard(self.publish(&connection, events, next, outcomes)).await??;
                (rest, count) = (later, count * 2);
            }
        }
        *kept = Some(connection);
        Ok(())
    }

    async fn store(
        &self,
        connection: &Connection,
        events: &[Event],
        messages: &[Numbered],
        round: Vec<usize>,
        outcomes: &mut [Option<Outcome>],
    ) -> Result<(), Failure> {
        let store = |index: usize| async move {
            let (at, message) = &messages[index];
            (*at, self.store_one(connection, &events[*at], message).await)
        };
        let (mut acks, mut result) = (stream::iter(round).map(store).buffer_unordered(IN_FLIGHT), Ok(()));
        while let Some((at, ack)) = acks.next().await {
            match ack {
                Ok(()) => outcomes[at] = Some(Outcome::Done),
                Err(failure @ Failure::DeadLetter(_)) => outcomes[at] = Some(failure.into()),
                Err(failure) => result = result.and(Err(failure)),
            }
        }
        result
    }

    async fn store_one(&self, connection: &Connection, event: &Event, message: &Message) -> Result<(), Failure> {
        let ack = store_as(connection, message, self.id(event)).await?;
        let value = self.options.message.order_by.as_ref().and_then(|order_by| order_by.value(event));
        let overtaken_at = self.repeats.lock().await.overtaken_at(event, value, ack);
        if let Some(sequence) = overtaken_at {
            store_as(connection, message, format!("{}:after:{sequence}", self.id(event))).await?;
        }
        Ok(())
    }

    /// One connection keeps its messages in order, so without JetStream they need no rounds.
    async fn publish(
        &self,
        connection: &Connection,
        events: &[Event],
        messages: &[Numbered],
        outcomes: &mut [Option<Outcome>],
    ) -> Result<(), Failure> {
        for (at, message) in messages {
            match connection.publish(message, self.id(&events[*at])).await {
                Err(failure @ Failure::DeadLetter(_)) => outcomes[*at] = Some(failure.into()),
                other => other?,
            }
        }
        connection.confirm().await?;
        for (at, _) in messages {
            outcomes[*at].get_or_insert(Outcome::Done);
        }
        Ok(())
    }

    fn id(&self, event: &Event) -> String {
        format!("{}{}", event.id, self.id_suffix)
    }
}

/// A replicated stream on NATS 2.10 remembers an id before it has stored the message, and even if it then refuses it. It
/// calls each retry a duplicate of sequence 0, so only another id gets the message stored.
async fn store_as(connection: &Connection, message: &Message, id: String) -> Result<Ack, Failure> {
    let mut ack = connection.store(message, id.clone()).await?;
    if ack.sequence == 0 {
        ack = connection.store(message, format!("{id}:retry:{}", opgate_bus::now_ms())).await?;
    }
    if ack.sequence == 0 {
        let fault = Fault::new(format!("the stream `{}` answered without storing the message", ack.stream));
        return Err(fault.fix("see the server's log").into());
    }
    Ok(ack)
}

/// What follows the event's id in `Nats-Msg-Id`. A stream drops a message whose id it has seen, whatever its subject.
/// So where two sinks may publish one event, each adds its own name.
pub fn id_suffix(plan: &Plan, route: &Route, sink: &Sink) -> String {
    let overlapping = plan.routes_of(&route.source).filter(|other| other.id == route.id || other.may_overlap(route));
    let sinks = overlapping.flat_map(|route| &route.sinks).filter(|sink| matches!(sink.kind, SinkKind::Nats(_)));
    if sinks.count() > 1 { format!(":{}", route.address(sink)) } else { String::new() }
}

/// Logs in, and looks for a stream that has the subject.
pub async fn probe(options: &Nats) -> Result<(), Fault> {
    let pattern = NatsSink::open(options, String::new())?.subject.pattern();
    let connection = Connection::open(options).await.map_err(|failure| failure.fault().clone())?;
    if options.jetstream && connection.has_stream(&pattern).await == Some(false) {
        let cause = format!("no JetStream stream has the subject `{pattern}`");
        return Err(Fault::new(cause).fix("create a stream for it, or set `jetstream: false`"));
    }
    Ok(())
}
