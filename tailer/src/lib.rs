//! Follows MongoDB and writes its changes to the bus.
//!
//! A tailer is the only writer of its source's queue, so all ordering is decided here: `follow` interleaves the
//! stream's batches with the chunks of `jobs`, and sends each with the `checkpoint` that comes after it.

mod checkpoint;
mod context;
mod follow;
mod gaps;
mod jobs;
mod joins;
mod links;
mod members;
mod mirrors;
mod moves;
mod open_streams;
mod opening;
mod oplog_window;
mod own_writes;
mod progress;
mod relate;
mod reloads;
mod repeats;
mod requests;
mod schedules;
mod shard_moves;
mod starts;
mod state_mark;
mod undecided;

use opgate_bus::{Bus, Fault, Serving, SourceReader, SourceWriter};

use crate::{checkpoint::Checkpoint, open_streams::OpenStreams, progress::Progress};

pub fn serve(bus: Bus) -> Serving {
    Box::pin(async move { bus.read_sources(Tailer::default()).await })
}

#[derive(Default)]
struct Tailer {
    streams: OpenStreams,
}

impl SourceReader for Tailer {
    async fn read(&self, writer: &mut SourceWriter) -> Result<(), Fault> {
        // Opening fails for as long as MongoDB is down. Status must show the stored scans and gaps meanwhile.
        if let Some(Ok(checkpoint)) = writer.checkpoint().map(Checkpoint::decode) {
            Progress::new(&writer.source().name).report(writer, &checkpoint);
        }
        let (stopping, kept) = (writer.stopping(), self.streams.take(&writer.source().id));
        let opened = tokio::select! {
            opened = opening::open(writer, kept) => opened?,
            () = stopping => return Ok(()),
        };
        let changes = follow::Follower::new(writer, opened).run().await?;
        if let Some(changes) = changes.filter(|_| !writer.bus().shutdown().is_cancelled()) {
            self.streams.keep(&writer.source().id, changes);
        }
        Ok(())
    }
}
