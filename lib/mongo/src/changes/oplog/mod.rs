//! The oplog reader. It yields what a change stream would, for a tenth of the work in MongoDB.
//!
//! The format is MongoDB's own and may change, so anything unknown about a watched namespace stops the reader.

mod command;
mod entry;
#[cfg(test)]
mod fuzz_tests;
mod query;
mod update;

use bson::rawdoc;
use mongodb::options::RunCursorCommandOptions;
use opgate_event::Doc;

use self::entry::{Commit, Entry, as_time, unknown};
use super::{Position, read_ahead::ReadAhead, reader::Reader};
use crate::{
    Error, Result,
    deployment::{cluster_time, timestamp},
};

/// Reads until the cursor must be opened again, because its batches are of the wrong size.
pub(super) async fn read(reader: &mut Reader) -> Result<()> {
    let (first, size) = (reader.reply_size.first(), reader.reply_size.later());
    let cursor = reader.mongo.tail("local", query::command(&reader.watch, &reader.position, first), size, true).await;
    let mut replies = ReadAhead::new(cursor.map_err(|error| error.needing("the role `read` on `local`"))?);
    // MongoDB silently starts at the oldest entry left. Check once the cursor is open, so no rollover is missed.
    if reader.mongo.history_start(true).await? > reader.position.start() {
        return Err(Error::history_lost());
    }
    while let Some(reply) = replies.next().await? {
        let entries = reply.documents()?;
        for entry in &entries {
            if reader.is_full() {
                reader.flush().await;
            }
            read_entry(reader, entry).await?;
        }
        if let Some(seen) =
            reply.progress().filter(|_| entries.is_empty()).and_then(|token| token.get_timestamp("ts").ok())
        {
            reader.pass(Position::after(cluster_time(seen)));
        }
        reader.flush().await;
        reader.advance_history().await?;
        if reader.resize(entries.len(), &reply, replies.took) {
            break;
        }
    }
    Ok(())
}

async fn read_entry(reader: &mut Reader, raw: &Doc) -> Result<()> {
    let entry = Entry::of(raw.value());
    let time = entry.time().ok_or_else(|| unknown(reader.position.time(), "has no time"))?;
    if entry.is_uncommitted() {
        return Ok(());
    }
    let provenance = if reader.watch.provenance { entry.provenance() } else { None };
    let mut commit = Commit { time, wall_time: entry.wall_time(), count: 0, session: entry.session(), provenance };
    if let Some(previous) = entry.continues() {
        // To bound memory, hold only the times of a long transaction's entries, and fetch one entry at a time.
        for time in chain(reader, previous).await? {
            let earlier = fetch(reader, time, false).await?;
            Entry::of(earlier.value()).emit(reader, &earlier, &mut commit)?;
            reader.flush().await;
        }
    }
    entry.emit(reader, raw, &mut commit)?;
    reader.pass(Position::after(time));
    Ok(())
}

/// The times of a transaction's entries up to `last`, oldest first.
async fn chain(reader: &Reader, last: u64) -> Result<Vec<u64>> {
    let (mut times, mut next) = (Vec::new(), Some(last));
    while let Some(time) = next {
        times.push(time);
        let link = fetch(reader, time, true).await?;
        next = link.value().at("prevOpTime.ts").and_then(as_time).filter(|previous| (1..time).contains(previous));
    }
    times.reverse();
    Ok(times)
}

async fn fetch(reader: &Reader, time: u64, link_only: bool) -> Result<Doc> {
    let find = rawdoc! {
        "find": "oplog.rs",
        "filter": {"ts": timestamp(time)},
        "projection": if link_only { rawdoc! {"prevOpTime": 1} } else { rawdoc! {} },
        "limit": 1,
        "readConcern": {"level": "majority", "afterClusterTime": timestamp(time)},
    };
    let cursor = reader.mongo.open("local", find, RunCursorCommandOptions::default()).await?;
    cursor.collect(usize::MAX).await?.pop().ok_or_else(Error::history_lost)
}
