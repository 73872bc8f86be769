//! Moves letters out of the bucket in which the first release kept those of all routes.
//!
//! There a letter is `head.<queue>.<route>.<id>`, and its event is `part.<id>.<n>`. It is stored in its stream before it
//! is removed, so the move can be repeated, and several processes can make it at once.

use futures::future::try_join_all;
use opgate_proto::bus::{Frame, Letter};

use super::{DeadLetters, LetterStream, NewLetter, PIPELINED};
use crate::{
    Fault,
    nats::Expect,
    store::bucket::{self, Entry},
};

/// Stands for the queue and the id in the key of a route's marker.
const MOVED: &str = "moved";
/// A letter has at least one frame in memory while it is moved.
const MOVED_AT_ONCE: usize = 16;

impl DeadLetters {
    /// One call to NATS if there is nothing to move.
    pub async fn migrate(&self) -> Result<(), Fault> {
        let bucket = self.0.dead();
        let mut keys = bucket.keys("head.>").await?;
        keys.retain(|key| !key.ends_with(MOVED));
        let mut heads = Vec::new();
        for keys in keys.chunks(PIPELINED) {
            heads.extend(try_join_all(keys.iter().map(|key| bucket.get::<Letter>(key))).await?.into_iter().flatten());
        }
        heads.sort_by_key(|head| (head.value.route.clone(), head.value.queue.clone(), head.revision));
        let mut start = 0;
        while let Some(first) = heads.get(start) {
            let is_alike =
                |head: &&Entry<Letter>| head.value.route == first.value.route && head.value.queue == first.value.queue;
            let end = start + heads[start..].iter().take(MOVED_AT_ONCE).take_while(is_alike).count();
            self.move_heads(&heads[start..end]).await?;
            start = end;
        }
        Ok(())
    }

    /// The letters are of one route and one queue.
    async fn move_heads(&self, heads: &[Entry<Letter>]) -> Result<(), Fault> {
        let (mut letters, mut head_revisions, mut part_revisions) = (Vec::new(), Vec::new(), Vec::new());
        let parts = try_join_all(heads.iter().map(|head| self.old_parts(&head.value))).await?;
        for (head, parts) in heads.iter().zip(parts) {
            let Some(parts) = parts else { continue };
            head_revisions.push(head.revision);
            part_revisions.extend(parts.iter().map(|part| part.revision));
            let frames: Vec<_> = parts.into_iter().map(|part| part.value).collect();
            letters.push(NewLetter::with_frames(head.value.clone(), frames, self.0.nats.max_data()));
        }
        LetterStream::holding(&heads[0].value)?.store(&self.0, letters).await?;
        for revisions in [head_revisions, part_revisions] {
            try_join_all(revisions.into_iter().map(|revision| self.0.dead().remove(revision))).await?;
        }
        Ok(())
    }

    /// None if the letter was moved or discarded meanwhile.
    async fn old_parts(&self, letter: &Letter) -> Result<Option<Vec<Entry<Frame>>>, Fault> {
        let mut parts = Vec::new();
        for part in 0..letter.parts {
            let Some(part) = self.0.dead().get(&format!("part.{}.{part}", letter.id)).await? else { return Ok(None) };
            parts.push(part);
        }
        Ok(Some(parts))
    }

    /// Makes the first release refuse to list the route's letters. It would otherwise find none, and say so.
    pub(super) async fn mark_moved(&self, route: &str) -> Result<(), Fault> {
        if self.0.nats.prefix.is_set() {
            return Ok(());
        }
        // Written without reserving room, because a full bucket must not keep its letters from being moved out.
        let key = format!("head.{MOVED}.{route}.{MOVED}");
        self.0.dead().write(&key, bucket::wrap(2, &Letter::default()), Expect::Anything).await.map(drop)
    }
}
