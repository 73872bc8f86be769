//! A letter is one message that holds its event. An event too large for that is stored beside it, in parts.

use opgate_event::Event;
use opgate_proto::bus::{Frame, Letter, Op};
use prost::Message;
use xxhash_rust::xxh3::xxh3_64;

use crate::{
    Fault, Queue,
    log::{batch, frame},
    now_ms,
};

/// About what NATS adds to a message: its subject and its header.
const OVERHEAD_BYTES: usize = 120;

pub(crate) struct NewLetter {
    pub letter: Letter,
    pub(super) parts: Vec<Frame>,
}

impl NewLetter {
    /// `max_data` is what one NATS message can hold.
    pub fn new(queue: &Queue, route: &str, event: &Event, fault: &Fault, max_data: usize) -> Self {
        // A script can throw an error of any length.
        let shortened = |text: &str| text[..text.floor_char_boundary(max_data / 4)].to_owned();
        let letter = Letter {
            id: Self::id(queue, route, event),
            queue: queue.id(),
            route: route.to_owned(),
            cause: shortened(fault.cause()),
            fix: shortened(fault.remedy()),
            time: now_ms(),
            response: shortened(fault.response()),
            event_id: event.id.to_string(),
            op: Op::from(event.op).into(),
            namespace: Some(batch::pack_namespace(&event.namespace)),
            key: event.key.clone().map(|key| key.into_bytes()).filter(|key| key.len() < 4096).unwrap_or_default(),
            ..Letter::default()
        };
        Self::with_frames(letter, frame::cut(&batch::pack(0, [event.clone()]), max_data), max_data)
    }

    /// A repeat of the event gets the same id, so it makes no second dead letter. A rerun or a replay of history may
    /// be for other sinks than the event's first letter, so it must not replace that one: its job is part of the id.
    pub(super) fn id(queue: &Queue, route: &str, event: &Event) -> String {
        let job = event.recipients.as_ref().filter(|_| event.replayed).map_or("", |to| &to.job);
        format!("{:016x}", xxh3_64(format!("{} {route} {}{job}", queue.id(), event.id).as_bytes()))
    }

    pub(super) fn with_frames(letter: Letter, frames: Vec<Frame>, max_data: usize) -> Self {
        let mut parts = frame::refit(frames, max_data);
        let fits = matches!(&parts[..], [frame] if letter.encoded_len() + frame.encoded_len() <= max_data);
        let event = if fits { parts.pop() } else { None };
        Self { letter: Letter { event, parts: parts.len() as u32, ..letter }, parts }
    }

    pub fn stored_bytes(&self) -> u64 {
        let messages = self.parts.iter().map(Frame::encoded_len).chain([self.letter.encoded_len()]);
        messages.map(|bytes| (bytes + OVERHEAD_BYTES) as u64).sum()
    }
}
