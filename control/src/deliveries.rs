//! Lists a route's recent attempts to deliver events.

use bson::{Bson, RawDocumentBuf, doc, oid::ObjectId};
use opgate_bus::Queue;
use opgate_event::{
    Doc, Op, date_text,
    json::{self, Format},
};
use opgate_proto::{
    bus::{Attempt, AttemptsQuery},
    v1::{DeliveriesRequest, DeliveriesResponse, Delivery},
};
use tonic::Status;

use crate::{Control, arguments, unavailable};

const DEFAULT_LIMIT: u32 = 100;
const MAX_LIMIT: u32 = 1000;
/// The ids go to the publishers in one NATS message.
const MAX_ID_BYTES: usize = 64 << 10;

impl Control {
    pub(crate) async fn deliveries(&self, request: DeliveriesRequest) -> Result<DeliveriesResponse, Status> {
        if request.limit > MAX_LIMIT {
            return Err(Status::invalid_argument(format!("--limit is at most {MAX_LIMIT}; narrow it with --id")));
        }
        let deployed = self.deployed().await?;
        let (route, sinks) = arguments::route_and_sinks(&deployed, &request.route)?;
        let query = AttemptsQuery {
            queues: sinks.iter().map(|sink| Queue::sink(route, sink).id()).collect(),
            keys: document_keys(&request.ids)?.into_iter().map(Doc::into_bytes).collect(),
            events: request.ids.iter().filter(|id| id.len() == 32).cloned().collect(),
            limit: if request.limit == 0 { DEFAULT_LIMIT } else { request.limit },
        };
        let (mut attempts, silent) = self.bus.attempts(&query).await.map_err(unavailable)?;
        attempts.retain(|attempt| !request.failed || !attempt.cause.is_empty());
        attempts.drain(..attempts.len().saturating_sub(query.limit as usize));
        let describe = |attempt: Attempt| {
            let sink = query.queues.iter().position(|queue| *queue == attempt.queue);
            delivery(sink.map_or("", |at| &sinks[at].name), attempt)
        };
        let deliveries = attempts.into_iter().map(describe).collect();
        Ok(DeliveriesResponse { deliveries, warnings: silent.iter().map(|process| unanswered(process)).collect() })
    }
}

pub(crate) fn unanswered(process: &str) -> String {
    format!("the publisher {process} did not answer, so its attempts are missing")
}

/// `{_id: …}` for all that these ids may mean. As in a route's `ids`, 24 hex digits mean the ObjectId too.
pub(crate) fn document_keys(texts: &[String]) -> Result<Vec<Doc>, Status> {
    if texts.iter().map(String::len).sum::<usize>() > MAX_ID_BYTES {
        return Err(Status::invalid_argument("the ids are over 64 KiB; give fewer"));
    }
    let mut ids = arguments::ids(texts)?;
    ids.extend(Vec::from_iter(ids.iter().filter_map(|id| ObjectId::parse_str(id.as_str()?).ok()).map(Bson::from)));
    let key = |id: Bson| RawDocumentBuf::try_from(doc! {"_id": id}).map(Doc::from);
    let keys: Result<_, _> = ids.into_iter().map(key).collect();
    keys.map_err(|error| Status::invalid_argument(format!("invalid id: {error}")))
}

fn delivery(sink: &str, attempt: Attempt) -> Delivery {
    Delivery {
        time: date_text(attempt.time / 1000),
        sink: sink.to_owned(),
        op: Op::from(attempt.op()).to_string(),
        event_id: attempt.event_id,
        namespace: attempt.namespace,
        key: Doc::new(attempt.key).map_or("null".to_owned(), |key| json::to_string(key.value(), Format::Plain)),
        failed: !attempt.cause.is_empty(),
        status: attempt.status,
        duration_ms: attempt.micros as f64 / 1000.0,
        attempt: attempt.number,
        cause: attempt.cause,
        response: attempt.response,
    }
}
