//! Which batches of a queue must be stored even though its reader keeps up. No I/O.
//!
//! A crash loses a batch that is only in memory, and its writer makes it again. A document that it reads for that may
//! have changed, perhaps because of the first attempt. That loses an event if the first attempt has had an effect, such as
//! a receiver marking the document as handled, and some sink has not got the event yet.

use opgate_config::{Plan, Route, Sink, Step};
use opgate_event::{Event, Op};

use crate::Queue;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum MustStore {
    Nothing,
    /// The batches with a document that the tailer has read from its collection.
    Reads,
    Everything,
}

impl MustStore {
    pub fn of(queue: &Queue, plan: &Plan) -> Self {
        // A script or a step may read documents too, and its results do not show that.
        let may_read = |route: &Route| route.matcher.script.is_some() || !route.steps.is_empty();
        // These record an event before it is delivered, so after a crash they need the same event again.
        let records = |route: &Route| {
            route.matcher.has_transitions()
                || route.unwinds()
                || matches!(route.holding_step(), Some(Step::Debounce(_)))
        };
        match (queue.source_in(plan), queue.sink_in(plan)) {
            (Some(source), _) => {
                let routes = || plan.routes_of(&source.name);
                if routes().any(records) || routes().map(receivers).sum::<usize>() > 1 {
                    Self::Reads
                } else {
                    Self::Nothing
                }
            }
            (_, Some((route, _))) if may_read(route) && receivers(route) > 1 => Self::Everything,
            _ => Self::Nothing,
        }
    }

    pub fn includes(self, events: &[Event]) -> bool {
        let is_read = |event: &Event| {
            event.ordinal == 0 || event.has_moved || (event.op == Op::Update && event.document.is_some())
        };
        self == Self::Everything || (self == Self::Reads && events.iter().any(is_read))
    }
}

/// The steps and sinks that may act on an event. A mirror needs only the newest state, and `target` may choose several hosts.
fn receivers(route: &Route) -> usize {
    let hosts = |sink: &Sink| 1 + usize::from(sink.kind.host_script().is_some());
    let sinks: usize = route.sinks.iter().filter(|sink| !sink.mirrors()).map(hosts).sum();
    sinks + route.steps.iter().filter(|step| step.may_have_effects()).count()
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use opgate_config::ConfigSource;
    use opgate_event::EventId;

    use super::{MustStore::*, *};
    use crate::Name;

    #[test]
    fn only_a_lone_receiver_and_mirrors_get_reads_in_memory() {
        let (hook, index) = ("{rest: {url: 'http://h'}}", "{elastic: {url: 'http://h'}}");
        let (second, map) = ("{name: b, rest: {url: 'http://h'}}", "{map: {script: 'doc => doc'}}");
        for (conditions, steps, sinks, expected) in [
            ("", map, format!("{hook}, {index}"), [Nothing, Nothing]),
            ("", "", format!("{hook}, {second}"), [Reads, Nothing]),
            ("", map, format!("{hook}, {second}"), [Reads, Everything]),
            ("", "{http: {url: 'http://h', as: answer}}", hook.to_owned(), [Reads, Everything]),
            ("script: 'e => true'", "", format!("{hook}, {second}"), [Reads, Everything]),
            ("", "{unwind: {path: v, id: '{document.v}'}}", index.to_owned(), [Reads, Nothing]),
            ("", "{debounce: {period: 1s}}", hook.to_owned(), [Reads, Nothing]),
            ("query: {paid: true}, when: enter", "", hook.to_owned(), [Reads, Nothing]),
        ] {
            let route =
                format!("{{name: r, match: {{namespace: a.b, {conditions}}}, steps: [{steps}], sinks: [{sinks}]}}");
            let config = format!("{{sources: {{s: {{uri: 'mongodb://db'}}}}, routes: [{route}]}}");
            let plan = Plan::check(&ConfigSource::from_text("test", config)).unwrap();
            let first = &plan.routes[0];
            let queues = [Queue::Changes(Name::source_of(first)), Queue::sink(first, &first.sinks[0])];
            assert_eq!(queues.map(|queue| MustStore::of(&queue, &plan)), expected, "{route}");
        }
    }

    #[test]
    fn a_change_that_carries_its_own_document_is_no_read() {
        let event = |op, ordinal| Event {
            ordinal,
            document: Some(bson::rawdoc! {"_id": 1}.into()),
            ..Event::new(EventId(1), op, Arc::default())
        };
        assert!(!Reads.includes(&[event(Op::Insert, 1), event(Op::Replace, 2)]));
        assert!(Reads.includes(&[event(Op::Insert, 1), event(Op::Update, 1)]));
        assert!(Reads.includes(&[event(Op::Read, 0)]));
    }
}
