//! The fuzz target for frames and the batches in them.

use std::sync::Arc;

use bytes::Bytes;
use opgate_event::{DocBuilder, Event, EventId, Namespace, Op, Payload, Value, json};
use opgate_proto::bus::{Batch, Frame};
use prost::Message;

use super::{batch, frame};

/// Reads length-delimited frames, as a reader would get them from NATS one by one.
fn read(mut input: Bytes) -> Option<Vec<Event>> {
    let mut joiner = frame::Joiner::default();
    loop {
        if let Some(whole) = joiner.push(Frame::decode_length_delimited(&mut input).ok()?).ok()? {
            return batch::unpack(whole).ok();
        }
    }
}

fn write(frames: &[Frame]) -> Vec<u8> {
    frames.iter().flat_map(Frame::encode_length_delimited_to_vec).collect()
}

#[test]
fn fuzz_frames() {
    let namespace = Arc::new(Namespace { source: "s".into(), db: "db".into(), collection: "c".into() });
    let key = Some(DocBuilder::new().with("_id", Value::NULL).finish().into());
    let insert =
        Event { key: key.clone(), document: key.clone(), ..Event::new(EventId(u128::MAX), Op::Insert, namespace) };
    let (payload, recipients, location) = (key.clone().map(Payload), Some(Arc::default()), Some(Box::default()));
    let update = Event { op: Op::Update, changes: key, payload, recipients, location, ..insert.clone() };
    let plain = batch::pack(1, [insert, update]);
    let whole = frame::cut(&plain, usize::MAX).remove(0);
    let part = |part, data| Frame { part, parts: 2, data, ..whole.clone() };
    let halves = [part(0, whole.data.slice(..9)), part(1, whole.data.slice(9..))];
    opgate_fuzz::bytes(&[write(&halves), write(&[whole]), plain.encode_to_vec()], |input| {
        let input = Bytes::copy_from_slice(input);
        // Few edits survive decompression, so the input is also tried as a batch.
        let Some(events) = read(input.clone()).or_else(|| batch::unpack(Batch::decode(input).ok()?).ok()) else {
            return false;
        };
        events.iter().for_each(|event| json::event(&mut Vec::new(), event, json::Format::Plain));
        let packed = batch::pack(1, events);
        assert_eq!(batch::pack(1, read(write(&frame::cut(&packed, usize::MAX)).into()).unwrap()), packed);
        true
    });
}
