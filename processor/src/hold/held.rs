//! One document's record, and its stored form.

use bson::{Binary, raw::cstr, rawdoc, spec::BinarySubtype};
use opgate_bus::{pack_events, unpack_events};
use opgate_event::Event;
use opgate_mongo::state::{Key, Record, Write};

/// Times are epoch milliseconds.
#[derive(Clone, Debug, PartialEq)]
pub struct Held {
    /// For `debounce`, the merged event. For `timer`, the last that changed the record, without its documents.
    pub event: Event,
    /// For `debounce`, when it is due. For `timer`, the time that it counts from. None if nothing waits.
    pub time: Option<i64>,
    /// For `debounce`, when the first of its changes arrived.
    pub since: Option<i64>,
    /// For `timer`, the last `time` that it fired for, and the last that it skipped as overdue.
    pub fired: Option<i64>,
    pub skipped: Option<i64>,
    /// Only a repeat of earlier events could still need the record, so it may expire.
    pub is_retired: bool,
}

impl Held {
    pub fn new(event: Event, time: Option<i64>) -> Self {
        Self { event, time, since: None, fired: None, skipped: None, is_retired: false }
    }

    /// Whether the record has this event's effect already, as it may after a crash.
    pub fn includes(&self, event: &Event) -> bool {
        let last = &self.event;
        // Two shards count the operations of one transaction separately.
        let is_earlier_operation = event.key == last.key && (1..last.ordinal).contains(&event.ordinal);
        let is_earlier = event.version < last.version || (event.version == last.version && is_earlier_operation);
        event.id == last.id || (is_earlier && event.namespace.source == last.namespace.source)
    }

    pub fn to_write(&self, key: Key, version: u64) -> Write {
        let packed = Binary { subtype: BinarySubtype::Generic, bytes: pack_events([self.event.clone()]) };
        let mut value = rawdoc! {
            "ns": self.event.namespace.to_string(),
            "bytes": self.event.size() as i64,
            "event": packed,
        };
        let times = [
            (cstr!("time"), self.time),
            (cstr!("since"), self.since),
            (cstr!("fired"), self.fired),
            (cstr!("skipped"), self.skipped),
        ];
        for (name, time) in times {
            if let Some(time) = time {
                value.append(name, time);
            }
        }
        if self.is_retired { Write::Retire { key, version, value } } else { Write::Put { key, version, value } }
    }

    /// None if the record is damaged.
    pub fn from_record(Record { value, retired, .. }: &Record) -> Option<Self> {
        let event = unpack_events(value.get_binary("event").ok()?.bytes.to_vec()).ok()?.pop()?;
        let [time, since, fired, skipped] = ["time", "since", "fired", "skipped"].map(|name| value.get_i64(name).ok());
        Some(Self { event, time, since, fired, skipped, is_retired: *retired })
    }
}
