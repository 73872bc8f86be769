//! What joins a queue's owner to a step that holds events in the state database, and releases them later.
//!
//! The step is one task between the queue's reader and the window. It gets every message, and answers with the events that
//! go on. It stores each batch that it releases under a rising number, and the owner saves the number of the last finished
//! one with its cursor. So after a crash the step repeats exactly the batches that were not finished.

use std::time::Duration;

use bytes::Bytes;
use futures::future::BoxFuture;
use opgate_event::Event;
use opgate_proto::bus::Batch;
use prost::Message;
use tokio::sync::mpsc;

use crate::{
    Fault, Name, Queue,
    log::batch,
    owner::{Session, Waiting},
};

const POLL: Duration = Duration::from_millis(100);

/// Returns Ok only after [`HoldInput::Close`]. It may be dropped at any await.
pub type HoldTask =
    Box<dyn FnOnce(HoldLink, mpsc::UnboundedReceiver<HoldInput>) -> BoxFuture<'static, Result<(), Fault>> + Send>;

/// The owner limits how many bytes of these are unfinished.
pub enum HoldInput {
    Message(Vec<Event>),
    /// A dead letter's event, which must be answered by an output of its own.
    Replay(Vec<Event>),
    /// No more messages come. The step releases whatever must not be left behind, and returns.
    Close,
}

#[derive(Debug, Default)]
pub struct HoldOutput {
    /// Events about documents, or one other event.
    pub events: Vec<Event>,
    pub rejected: Vec<(Event, Fault)>,
    /// The number under which `events` are stored, or 0.
    pub batch: u64,
    /// How many more inputs are now wholly stored or passed on.
    pub inputs: usize,
}

pub struct HoldLink {
    pub(crate) session: Session,
    pub(crate) queue: Queue,
    pub(crate) outputs: mpsc::Sender<HoldOutput>,
}

impl HoldLink {
    /// Waits for room.
    pub async fn send(&self, output: HoldOutput) -> Result<(), Fault> {
        self.outputs.send(output).await.map_err(|_| Fault::new("the queue's owner has stopped"))
    }

    /// The number of the last batch that is finished and saved.
    pub async fn finished_batch(&self) -> Result<u64, Fault> {
        Ok(self.session.bus.position(&self.session.unit).await?.map_or(0, |position| position.released))
    }

    /// Whether the queue's backlog is of the newest config.
    pub fn is_newest(&self) -> bool {
        self.session.revision == self.session.deployed.revision()
    }

    /// For status. `next_due` is in epoch milliseconds.
    pub fn report(&self, waiting: u64, next_due: Option<i64>) {
        self.session
            .reporter
            .edit(|report| (report.waiting_documents, report.next_due) = (Some(waiting), next_due.unwrap_or(0)));
    }

    /// Shows as waiting until the guard is dropped.
    pub fn wait(&self, reason: &Fault) -> impl Send + Sync + use<> {
        let guard: Waiting = self.session.reporter.wait(reason);
        guard
    }

    /// Returns once the source's saved position `is_far_enough`, and all before it has come through this queue.
    pub async fn caught_up(&self, source: Name, is_far_enough: impl Fn(&str) -> bool) -> Result<(), Fault> {
        let bus = &self.session.bus;
        while !is_far_enough(&bus.source_position(source.clone()).await?) {
            tokio::time::sleep(POLL).await;
        }
        // Each stage saves its position only once its outputs are stored or finished, so no event is between two queues.
        for queue in [Queue::Changes(source), self.queue.clone()] {
            let mut depth = bus.depth(&queue).await?;
            let written = depth.written;
            while depth.settled < written.min(depth.written) {
                tokio::time::sleep(POLL).await;
                depth = bus.depth(&queue).await?;
            }
        }
        Ok(())
    }
}

/// Events in the form that queues store.
pub fn pack_events(events: impl IntoIterator<Item = Event>) -> Vec<u8> {
    batch::pack(0, events).encode_to_vec()
}

pub fn unpack_events(bytes: impl Into<Bytes>) -> Result<Vec<Event>, Fault> {
    batch::unpack(Batch::decode(bytes.into()).map_err(|error| Fault::damaged("a held event", error))?)
}
