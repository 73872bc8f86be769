//! Both sinks for the command line. A preview needs no secret to be set.

use opgate_bus::Fault;
use opgate_config::{Kafka, Nats, Pending, Preview, PreviewInput, SinkClient, SinkKind};
use opgate_event::Event;

use crate::{content::Content, kafka, nats};

pub fn client(kind: &SinkKind) -> Option<Box<dyn SinkClient<'_> + '_>> {
    match kind {
        SinkKind::Kafka(options) => Some(Box::new(KafkaClient(options))),
        SinkKind::Nats(options) => Some(Box::new(NatsClient(options))),
        _ => None,
    }
}

struct KafkaClient<'a>(&'a Kafka);

impl<'a> SinkClient<'a> for KafkaClient<'a> {
    fn preview(&self, input: PreviewInput<'a>) -> Pending<'a, Vec<Preview>> {
        Box::pin(std::future::ready(records(self.0, input.event)))
    }

    fn probe(&self) -> Option<Pending<'a, ()>> {
        Some(Box::pin(kafka::probe(self.0)))
    }
}

struct NatsClient<'a>(&'a Nats);

impl<'a> SinkClient<'a> for NatsClient<'a> {
    fn preview(&self, input: PreviewInput<'a>) -> Pending<'a, Vec<Preview>> {
        Box::pin(std::future::ready(messages(self.0, input.event)))
    }

    fn probe(&self) -> Option<Pending<'a, ()>> {
        Some(Box::pin(nats::probe(self.0)))
    }
}

/// A record with a null value shows as `removed`.
fn records(options: &Kafka, event: &Event) -> Result<Vec<Preview>, Fault> {
    let content = Content::for_preview(&options.message, &options.topic)?;
    let Some(message) = kafka::Message::of(event, options, &content)? else { return Ok(Vec::new()) };
    let preview = |value: Option<bytes::Bytes>| Preview {
        topic: Some(message.topic.clone()),
        key: message.key.as_ref().map(|key| String::from_utf8_lossy(key).into_owned()),
        headers: lower_case(&message.headers),
        removed: value.is_none(),
        body: value.map(Vec::from),
        ..Preview::default()
    };
    Ok(message.values().map(preview).collect())
}

fn messages(options: &Nats, event: &Event) -> Result<Vec<Preview>, Fault> {
    let content = Content::for_preview(&options.message, &options.subject)?;
    let preview = |message: nats::Message| Preview {
        subject: Some(message.subject),
        headers: lower_case(&message.headers),
        body: Some(message.payload.into()),
        ..Preview::default()
    };
    let message = nats::Message::of(event, &nats::Subject::new(&options.subject)?, &content)?;
    Ok(message.map(preview).into_iter().collect())
}

fn lower_case(headers: &[(String, String)]) -> Vec<(String, String)> {
    headers.iter().map(|(name, value)| (name.to_lowercase(), value.clone())).collect()
}
