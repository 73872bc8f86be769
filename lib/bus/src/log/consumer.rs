//! The JetStream consumer behind a reader. A queue has one at a time.
//!
//! A NATS 2.9 node that was down while a consumer was deleted brings it back as a stale consumer. The cluster neither
//! lists it nor deletes it, and refuses the queue any other consumer. Only creating one of the same name makes it
//! visible again, so names come from a short list. Successive readers use different names, so that a former owner's
//! last pull takes no messages from its successor.

use std::time::Duration;

use async_nats::jetstream::{self, ErrorCode};
use serde_json::{Value, json};

use crate::{Bus, Fault, Queue, nats::Nats, refusals::refused};

const NAMES: [&str; 4] = ["reader-a", "reader-b", "reader-c", "reader-d"];
/// Long enough never to expire: messages are redelivered only by creating a new consumer.
const ACK_WAIT: Duration = Duration::from_secs(30 * 24 * 3600);

impl Bus {
    /// Only for the holder of the queue's lease.
    pub(crate) async fn delete_consumers(&self, queue: &Queue) -> Result<(), Fault> {
        ConsumerSlot::delete_consumers(&self.nats, &queue.stream(&self.nats.prefix)).await.map(drop)
    }
}

/// A queue whose consumers were deleted.
pub(super) struct ConsumerSlot<'n> {
    nats: &'n Nats,
    stream: &'n str,
    former: Vec<String>,
}

impl<'n> ConsumerSlot<'n> {
    pub async fn delete_consumers(nats: &'n Nats, stream: &'n str) -> Result<Self, Fault> {
        let listed = nats.call(format!("CONSUMER.NAMES.{stream}"), Value::Null).await?.unwrap_or_default();
        let former = listed["consumers"].as_array().into_iter().flatten().filter_map(Value::as_str);
        let former: Vec<_> = former.map(str::to_owned).collect();
        for name in &former {
            nats.call(format!("CONSUMER.DELETE.{stream}.{name}"), Value::Null).await?;
        }
        Ok(Self { nats, stream, former })
    }

    /// Creates a consumer that has delivered nothing, and returns its name.
    pub async fn create_consumer(self) -> Result<&'static str, Fault> {
        let mut names = NAMES;
        fastrand::shuffle(&mut names);
        names.sort_by_key(|name| self.former.iter().any(|former| former == name));
        for (refusals, name) in names.into_iter().enumerate() {
            match self.create(name).await? {
                Ok(info) if refusals == 0 && info["delivered"]["consumer_seq"] == 0 => return Ok(name),
                // A stale consumer, which may have delivered already. Now that it is listed, the next reader deletes
                // it.
                Ok(_) => break,
                Err(error) if error.error_code() == ErrorCode::CONSUMER_WQ_MULTIPLE_UNFILTERED => {}
                Err(error) => return Err(refused(error)),
            }
        }
        Err(Fault::new("NATS still has an earlier consumer of the queue")
            .fix("it is being replaced; if this lasts, look for a consumer that Opgate did not make"))
    }

    async fn create(&self, name: &str) -> Result<Result<Value, jetstream::Error>, Fault> {
        let config = json!({
            "durable_name": name,
            "ack_policy": "explicit",
            "deliver_policy": "all",
            "ack_wait": ACK_WAIT.as_nanos() as u64,
            "max_ack_pending": -1,
        });
        let method = format!("CONSUMER.DURABLE.CREATE.{}.{name}", self.stream);
        self.nats.ask(method, json!({"stream_name": self.stream, "config": config})).await
    }
}
