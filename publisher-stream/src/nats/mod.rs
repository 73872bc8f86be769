//! The `nats` sink.
//!
//! JetStream may refuse one message and store the next, and would then drop the next one's repeat as a duplicate. So a
//! message is sent only after the ack of each earlier one that it must follow. All others are sent together, as a round.

mod connection;
mod message;
mod repeats;

use std::collections::HashMap;

use futures::{StreamExt, stream};
pub use message::{Message, Subject};
use opgate_bus::{Failure, Fault, Outcome};
use opgate_config::{Nats, OrderBy, Plan, Route, Sink, SinkKind};
use opgate_event::Event;
use tokio::sync::Mutex;

use self::{connection::Connection, repeats::Repeats};
use crate::content::Content;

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
        let sent = if messages.is_empty() { Ok(()) } else { self.send(events, messages, &mut outcomes).await };
        let rest = sent.map_or_else(Outcome::Failed, |()| Outcome::Done);
        outcomes.into_iter().map(|outcome| outcome.unwrap_or_else(|| rest.clone())).collect()
    }

    /// The result is that of each event that is left without an outcome. The connection is kept only after a success.
    async fn send(
        &self,
        events: &[Event],
        messages: Vec<Numbered>,
        outcomes: &mut [Option<Outcome>],
    ) -> Result<(), Failure> {
        let mut kept = self.connection.lock().await;
        let connection = match kept.take().filter(Connection::is_usable) {
            Some(connection) => connection,
            None => Connection::open(&self.options).await?,
        };
        if self.options.jetstream {
            self.repeats.lock().await.begin_call();
            for round in rounds(events, messages, self.options.message.order_by.as_ref()) {
                connection.guard(self.store(&connection, events, round, outcomes)).await??;
            }
        } else {
            connection.guard(self.publish(&connection, events, messages, outcomes)).await??;
        }
        *kept = Some(connection);
        Ok(())
    }

    async fn store(
        &self,
        connection: &Connection,
        events: &[Event],
        round: Vec<Numbered>,
        outcomes: &mut [Option<Outcome>],
    ) -> Result<(), Failure> {
        let store =
            |(at, message): Numbered| async move { (at, self.store_one(connection, &events[at], &message).await) };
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
        let ack = connection.store(message, self.id(event)).await?;
        let overtaken_at = self.repeats.lock().await.overtaken_at(event, ack);
        if let Some(sequence) = overtaken_at {
            connection.store(message, format!("{}:after:{sequence}", self.id(event))).await?;
        }
        Ok(())
    }

    /// One connection keeps its messages in order, so without JetStream they need no rounds.
    async fn publish(
        &self,
        connection: &Connection,
        events: &[Event],
        messages: Vec<Numbered>,
        outcomes: &mut [Option<Outcome>],
    ) -> Result<(), Failure> {
        for (at, message) in messages {
            match connection.publish(&message, self.id(&events[at])).await {
                Err(failure @ Failure::DeadLetter(_)) => outcomes[at] = Some(failure.into()),
                other => other?,
            }
        }
        Ok(connection.confirm().await?)
    }

    fn id(&self, event: &Event) -> String {
        format!("{}{}", event.id, self.id_suffix)
    }
}

/// Puts each message in the round after the last one that holds its document or its value of `order_by`.
fn rounds<M>(events: &[Event], messages: Vec<(usize, M)>, order_by: Option<&OrderBy>) -> Vec<Vec<(usize, M)>> {
    let (mut rounds, mut documents, mut values) = (Vec::new(), HashMap::new(), HashMap::new());
    for (at, message) in messages {
        let of_document = documents.entry(events[at].document_hash()).or_insert(0);
        let of_value =
            order_by.and_then(|order_by| order_by.value(&events[at])).map(|value| values.entry(value).or_insert(0));
        let round: usize = (*of_document).max(of_value.as_deref().copied().unwrap_or(0));
        *of_document = round + 1;
        if let Some(of_value) = of_value {
            *of_value = round + 1;
        }
        rounds.resize_with(rounds.len().max(round + 1), Vec::new);
        rounds[round].push((at, message));
    }
    rounds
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

#[cfg(test)]
mod tests {
    use bson::rawdoc;
    use opgate_event::{EventId, Op, Template};

    use super::*;

    #[test]
    fn a_message_goes_in_the_first_round_after_those_of_its_document_and_its_value() {
        let (mut random, order_by) = (fastrand::Rng::with_seed(1), OrderBy(Template::parse("{document.v}").unwrap()));
        let changes = Vec::from_iter((0..300).map(|_| (random.i32(0..40), random.i32(0..20))));
        let event = |&(id, v): &(i32, i32)| Event {
            key: Some(rawdoc! {"_id": id}.into()),
            document: Some(rawdoc! {"v": v}.into()),
            ..Event::new(EventId(1), Op::Replace, Default::default())
        };
        let events = Vec::from_iter(changes.iter().map(event));
        let mut round_of = vec![usize::MAX; events.len()];
        for (round, messages) in
            rounds(&events, (0..300).map(|at| (at, ())).collect(), Some(&order_by)).iter().enumerate()
        {
            messages.iter().for_each(|(at, ())| round_of[*at] = round);
        }
        for (at, (id, v)) in changes.iter().enumerate() {
            let earlier = (0..at).filter(|other| changes[*other].0 == *id || changes[*other].1 == *v);
            assert_eq!(round_of[at], earlier.map(|other| round_of[other] + 1).max().unwrap_or(0));
        }
    }
}
