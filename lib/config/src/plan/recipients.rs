//! Which of a route's sinks get an event that has come through its match, or through its steps.

use opgate_event::{Event, Op};

use super::{Route, Sink};

impl Route {
    /// The indexes in `sinks` of the sinks that get this event.
    pub fn recipients<'a>(&'a self, event: &'a Event) -> impl Iterator<Item = usize> + 'a {
        let gets = |sink: &Sink| sink.gets(event.op, event.excluded) && event.is_for(&self.id, &sink.id);
        self.sinks.iter().enumerate().filter(move |(_, sink)| gets(sink)).map(|(index, _)| index)
    }
}

impl Sink {
    /// Whether the sink gets this kind of event. `excluded` means that the route's match or steps excluded it.
    pub fn gets(&self, op: Op, excluded: bool) -> bool {
        match op {
            Op::ScanStarted | Op::ScanFinished => self.needs.scan_markers,
            _ if !excluded => true,
            // A new document is in no mirror yet.
            Op::Insert => false,
            _ if op.is_document() => self.mirrors(),
            _ => op.is_removal() && (self.mirrors() || self.needs.drops),
        }
    }
}
