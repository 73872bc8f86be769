//! Compresses a protobuf message of any size, and splits it into frames that each fit in a NATS message.

use bytes::Bytes;
use opgate_proto::bus::{Answer, Batch, Frame, Work};
use prost::Message;

use crate::Fault;

/// Only a message with a deferred event has this format, since a build that knows just format 1 would deliver the event.
const FORMAT: u32 = 2;

/// The most in a frame, however much the server allows.
const MAX_DATA: usize = 512 << 10;

/// A message that is sent as frames.
pub(crate) trait Framed: Message {
    fn batch(&self) -> Option<&Batch>;
}

impl Framed for Batch {
    fn batch(&self) -> Option<&Batch> {
        Some(self)
    }
}

impl Framed for Work {
    fn batch(&self) -> Option<&Batch> {
        self.batch.as_ref()
    }
}

impl Framed for Answer {
    fn batch(&self) -> Option<&Batch> {
        self.outputs.as_ref()
    }
}

/// `max_data` is what one NATS message can hold.
pub(crate) fn cut(message: &impl Framed, max_data: usize) -> Vec<Frame> {
    let has_deferred = message.batch().is_some_and(|batch| batch.events.iter().any(|event| event.deferred));
    let format = if has_deferred { FORMAT } else { 1 };
    split(format, lz4_flex::compress_prepend_size(&message.encode_to_vec()).into(), max_data)
}

/// The frames of one message, cut again if they were made for a higher `max_payload`.
pub(crate) fn refit(frames: Vec<Frame>, max_data: usize) -> Vec<Frame> {
    if frames.iter().all(|frame| frame.data.len() <= max_data) {
        return frames;
    }
    let data: Vec<&[u8]> = frames.iter().map(|frame| &frame.data[..]).collect();
    split(frames[0].format, data.concat().into(), max_data)
}

fn split(format: u32, block: Bytes, max_data: usize) -> Vec<Frame> {
    let size = max_data.min(MAX_DATA);
    let parts = block.len().div_ceil(size) as u32;
    let frame = |(part, data)| Frame { format, part, parts, data: block.slice_ref(data) };
    (0..).zip(block.chunks(size)).map(frame).collect()
}

pub(crate) fn read(payload: Bytes) -> Result<Frame, Fault> {
    Frame::decode(payload).map_err(damaged)
}

/// Puts consecutive frames back together.
#[derive(Default)]
pub(crate) struct Joiner {
    parts: Vec<Bytes>,
}

impl Joiner {
    /// Returns the message at its last frame. An unfinished message is dropped: its writer died before saving a
    /// position past it, so the whole message is sent again.
    pub fn push<M: Message + Default>(&mut self, frame: Frame) -> Result<Option<M>, Fault> {
        if frame.format > FORMAT {
            return Err(Fault::newer_format("a batch", frame.format, FORMAT));
        }
        if frame.part as usize != self.parts.len() {
            self.parts.clear();
            if frame.part != 0 {
                return Ok(None);
            }
        }
        self.parts.push(frame.data);
        if self.parts.len() < frame.parts as usize {
            return Ok(None);
        }
        let plain = match &std::mem::take(&mut self.parts)[..] {
            [whole] => decompress(whole),
            parts => decompress(&parts.concat()),
        };
        M::decode(Bytes::from(plain?)).map(Some).map_err(damaged)
    }
}

/// The block begins with its plain size, which is allocated at once. So refuse a size that LZ4 cannot reach.
fn decompress(block: &[u8]) -> Result<Vec<u8>, Fault> {
    let (size, data) = lz4_flex::block::uncompressed_size(block).map_err(damaged)?;
    if size > data.len().saturating_mul(255) {
        return Err(damaged(format!("{} bytes claim to hold {size}", data.len())));
    }
    lz4_flex::decompress(data, size).map_err(damaged)
}

fn damaged(cause: impl std::fmt::Display) -> Fault {
    Fault::damaged("a batch", cause)
}

#[cfg(test)]
mod tests {
    use super::*;

    impl Framed for Bytes {
        fn batch(&self) -> Option<&Batch> {
            None
        }
    }

    #[test]
    fn only_a_deferred_event_needs_the_second_format() {
        for (deferred, format) in [(false, 1), (true, 2)] {
            let events = vec![Default::default(), opgate_proto::bus::Event { deferred, ..Default::default() }];
            assert_eq!(cut(&Batch { events, ..Batch::default() }, MAX_DATA)[0].format, format);
        }
    }

    fn noise(len: usize) -> Bytes {
        let mut random = fastrand::Rng::with_seed(len as u64);
        std::iter::repeat_with(|| random.u8(..)).take(len).collect()
    }

    #[test]
    fn a_message_cut_short_by_a_crash_is_dropped_and_its_repeat_is_whole() {
        let message = noise(3 * MAX_DATA);
        let frames = cut(&message, usize::MAX);
        for sent in 0..frames.len() {
            let mut joiner = Joiner::default();
            let stream = frames[..sent].iter().chain(&frames).cloned();
            let joined: Vec<Bytes> = stream.filter_map(|frame| joiner.push(frame).unwrap()).collect();
            assert!(joined == [message.clone()], "after {sent} frames");
        }
    }

    #[test]
    fn frames_are_cut_again_for_a_lower_limit() {
        let (message, mut joiner) = (noise(600_000), Joiner::default());
        let frames = refit(cut(&message, usize::MAX), 100_000);
        assert!(frames == cut(&message, 100_000) && frames.iter().all(|frame| frame.data.len() <= 100_000));
        let joined: Vec<Bytes> = frames.into_iter().filter_map(|frame| joiner.push(frame).unwrap()).collect();
        assert!(joined == [message]);
    }

    #[test]
    fn a_size_is_refused_only_if_the_block_cannot_hold_it() {
        let zeros = Bytes::from(vec![0; 16 << 20]);
        let frame = cut(&zeros, MAX_DATA).remove(0);
        assert!(Joiner::default().push(frame.clone()).unwrap() == Some(zeros));
        let frame = Frame { data: Bytes::from_static(&[255, 255, 255, 255, 16, 0]), ..frame };
        let fault = Joiner::default().push::<Bytes>(frame).unwrap_err();
        assert!(fault.cause().contains("2 bytes claim to hold 4294967295"), "{fault}");
    }

    #[test]
    fn a_newer_format_stops_the_reader() {
        let frame = Frame { format: FORMAT + 1, ..cut(&noise(10), MAX_DATA).remove(0) };
        let fault = Joiner::default().push::<Bytes>(frame).unwrap_err();
        assert!(fault.cause().contains("format 3"), "{fault}");
    }
}
