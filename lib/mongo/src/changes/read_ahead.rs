//! Fetching a tailing cursor's replies: one ahead of the reader, and sized for the distance.

use std::time::Duration;

use opgate_config::Read;
use tokio::{sync::mpsc, time::Instant};
use tokio_util::task::AbortOnDropHandle;

use crate::{BatchSize, Cursor, ReadScale, Result, cursor::Reply};

const MAX_COUNT: usize = 1000;
const SMALL_REPLY_BYTES: usize = 16 << 10;
/// From this scale on, even MongoDB's largest reply is within the factor of three that [`BatchSize`] accepts.
const ANY_REPLY_FITS: usize = 6;

/// A cursor whose next reply is already on its way while the last one is decoded.
pub(super) struct ReadAhead {
    replies: mpsc::Receiver<(Result<Option<Reply>>, Duration)>,
    /// How long MongoDB took over the last reply that was returned.
    pub(super) took: Duration,
    _task: AbortOnDropHandle<()>,
}

/// How many events or oplog entries a reply may hold.
pub(super) struct ReplySize {
    /// The count for a MongoDB that is near.
    near: BatchSize,
    pub(super) scale: ReadScale,
}

impl ReadAhead {
    pub(super) fn new(mut cursor: Cursor) -> Self {
        let (sender, replies) = mpsc::channel(1);
        let task = tokio::spawn(async move {
            while let Ok(room) = sender.reserve().await {
                let began = Instant::now();
                let reply = cursor.next_reply().await;
                let more = matches!(reply, Ok(Some(_)));
                let is_small = matches!(&reply, Ok(Some(reply)) if reply.0.as_bytes().len() < SMALL_REPLY_BYTES);
                room.send((reply, began.elapsed()));
                if !more {
                    break;
                }
                // The reader has caught up, so delivering these events is more urgent than asking for the next.
                if is_small {
                    tokio::task::yield_now().await;
                }
            }
        });
        Self { replies, took: Duration::ZERO, _task: AbortOnDropHandle::new(task) }
    }

    pub(super) async fn next(&mut self) -> Result<Option<Reply>> {
        let Some((reply, took)) = self.replies.recv().await else { return Ok(None) };
        self.took = took;
        reply
    }
}

impl ReplySize {
    pub(super) fn new(read: Read) -> Self {
        let first = match read {
            Read::ChangeStream => MAX_COUNT,
            // One entry may hold about 256 KiB of a bulk insert, so this many make a reply of 1 MiB.
            Read::Oplog => 4,
        };
        Self { near: BatchSize::new(first, MAX_COUNT), scale: ReadScale::NEAR }
    }

    /// For a cursor's first reply, which is small so that opening is quick.
    pub(super) fn first(&self) -> u32 {
        self.near.get() as u32
    }

    /// For its other replies. A new count needs a new cursor, which costs several round trips. So far away the count
    /// is fixed, and MongoDB's own limit on bytes sizes the replies.
    pub(super) fn later(&self) -> u32 {
        let scale = self.scale.get();
        (scale * if scale < ANY_REPLY_FITS { self.near.get() } else { MAX_COUNT }) as u32
    }

    /// Adjusts the size after a reply, and returns whether it changed.
    pub(super) fn observe(&mut self, count: usize, bytes: usize, took: Duration) -> bool {
        let (before, scale) = (self.later(), self.scale.get());
        if scale < ANY_REPLY_FITS {
            self.near.observe(count / scale, bytes / scale);
        }
        self.scale.observe(took, count >= before as usize);
        self.later() != before
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Reads a backlog over a link that carries `bytes_a_second`. Gives the settled reply in MiB, and the reopenings.
    fn settle(read: Read, round_trip_ms: u64, entry_bytes: usize, bytes_a_second: f64) -> (usize, usize) {
        let mut size = ReplySize { scale: ReadScale::of(Duration::from_millis(round_trip_ms)), ..ReplySize::new(read) };
        let (mut bytes, mut reopenings) = (0, 0);
        for _ in 0..20 {
            let count = (size.later() as usize).min((16 << 20) / entry_bytes);
            bytes = count * entry_bytes;
            let took = Duration::from_secs_f64(bytes as f64 / bytes_a_second);
            reopenings += usize::from(size.observe(count, bytes, took));
        }
        (bytes >> 20, reopenings)
    }

    #[test]
    fn replies_grow_with_the_distance_and_far_away_no_cursor_is_reopened() {
        assert_eq!(settle(Read::ChangeStream, 0, 1400, 1e9), (1, 0));
        assert_eq!(settle(Read::ChangeStream, 10, 1400, 1e9), (6, 0));
        assert_eq!(settle(Read::ChangeStream, 10, 64 << 10, 1e9), (4, 1));
        assert_eq!(settle(Read::ChangeStream, 30, 1400, 1e9), (15, 0));
        assert_eq!(settle(Read::Oplog, 0, 256 << 10, 1e9), (1, 0));
        assert_eq!(settle(Read::Oplog, 30, 256 << 10, 1e9), (16, 0));
        assert_eq!(settle(Read::Oplog, 30, 250, 1e9), (3, 0));
    }

    #[test]
    fn replies_shrink_on_a_slow_link_and_stay_so() {
        assert_eq!(settle(Read::ChangeStream, 30, 1400, 2e6), (5, 1));
        assert_eq!(settle(Read::ChangeStream, 30, 1400, 5e5), (1, 2));
    }
}
