//! Reads a letter's event back.

use opgate_event::Event;
use opgate_proto::bus::{Batch, Frame, Letter};

use super::{DeadLetters, LetterStream};
use crate::{
    Fault,
    log::{batch, frame},
};

impl DeadLetters {
    /// None if the letter was discarded meanwhile.
    pub async fn event(&self, letter: &Letter) -> Result<Option<Event>, Fault> {
        let mut joiner = frame::Joiner::default();
        for frame in self.frames(letter).await? {
            if let Some(whole) = joiner.push::<Batch>(frame)? {
                return Ok(batch::unpack(whole)?.pop());
            }
        }
        Ok(None)
    }

    /// Empty if the letter was discarded meanwhile.
    async fn frames(&self, letter: &Letter) -> Result<Vec<Frame>, Fault> {
        if let Some(frame) = &letter.event {
            return Ok(vec![frame.clone()]);
        }
        // A listing leaves large events out.
        let stream = LetterStream::holding(letter)?;
        let Some(letter) = stream.get(&self.0, &letter.id).await? else { return Ok(Vec::new()) };
        let mut frames = Vec::from_iter(letter.event);
        for part in 0..letter.parts {
            let Some(frame) = stream.part(&self.0, &letter.id, part).await? else { return Ok(Vec::new()) };
            frames.push(frame);
        }
        Ok(frames)
    }
}
