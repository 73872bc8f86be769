//! Follows MongoDB and writes its changes to the bus.
//!
//! A tailer is the only writer of its source's queue, so all ordering is decided here: `follow` interleaves the
//! stream's batches with the chunks of `jobs`, and ships each with the `checkpoint` that comes after it.

mod checkpoint;
mod context;
mod follow;
mod gaps;
mod headroom;
mod jobs;
mod mirrors;
mod moves;
mod opening;
mod progress;
mod relate;
mod requests;
mod undecided;

use opgate_bus::{Bus, Fault, Feed, Producer, Serving};

use crate::{checkpoint::Checkpoint, progress::Progress};

pub fn serve(bus: Bus) -> Serving {
    Box::pin(async move { bus.produce(Tailer).await })
}

struct Tailer;

impl Producer for Tailer {
    async fn produce(&self, feed: &mut Feed) -> Result<(), Fault> {
        // Opening fails for as long as MongoDB is down. Status must show the stored scans and gaps meanwhile.
        if let Some(Ok(checkpoint)) = feed.checkpoint().map(Checkpoint::decode) {
            Progress::new(&feed.source().name).report(feed, &checkpoint);
        }
        let stopping = feed.stopping();
        let opened = tokio::select! {
            opened = opening::open(feed) => opened?,
            () = stopping => return Ok(()),
        };
        follow::Follower::new(feed, opened).run().await
    }
}

fn fault(error: opgate_mongo::Error) -> Fault {
    let fault = Fault::new(error.cause).fix(error.fix);
    if error.kind == opgate_mongo::ErrorKind::HistoryLost { fault.history_lost() } else { fault }
}
