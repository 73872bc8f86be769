//! The keys of the top level, of sources and of tests.

use super::{
    FILE, MAX_MEMORY, SCRIPT_TIMEOUT, Section,
    Shape::{self, Any, Choice, Count, Document, Flag, List, Named, Size, Text},
    choice, optional, preset, required,
    route::{OPS, ROUTE},
};

pub static CONFIG: Section = Section {
    name: "config",
    about: "The top level of an Opgate config.",
    keys: &[
        required("sources", Named(&Shape::Section(&SOURCE)), "The MongoDB deployments to follow, by name."),
        required("routes", List(&Shape::Section(&ROUTE)), "What to do with their changes, tried in order."),
        optional("state", Shape::Section(&STATE), "Where per-document state is kept."),
        optional("bus", Shape::Section(&BUS), "The queues between the stages."),
        optional("tests", List(&Shape::Section(&TEST)), "Examples that `opgate test` runs, with no server."),
        optional("undecided", List(&Text), "What an import left to you. The config is invalid while it has any."),
    ],
};

pub static SOURCE: Section = Section {
    name: "source",
    about: "A replica set or a sharded cluster.",
    keys: &[
        required("uri", Text, "The connection string, with any credentials and TLS options."),
        choice(
            "read",
            &["change_stream", "oplog"],
            "`oplog` reads a replica set's oplog directly, without `before`, `documents: exact` or a stream pipeline.",
        ),
        choice(
            "documents",
            &["lookup", "exact", "none"],
            "An update's document: a post-image if there is one and else a look-up, always a post-image, or null.",
        ),
        preset("before", Flag, "false", "Include pre-images. The collection must have them turned on."),
        preset("start", Text, "now", "Where the first run begins: `now`, `earliest` or an RFC 3339 time."),
        choice("on_history_lost", &["stop", "backfill"], "What to do when the oplog no longer holds the position."),
        optional("pipeline", Shape::Section(&PIPELINE), "Aggregation stages that MongoDB runs."),
        optional("relate", List(&Shape::Section(&RELATION)), "Documents to read again when others change."),
    ],
};

pub static PIPELINE: Section = Section {
    name: "pipeline",
    about: "Either lists of stages, or a script that returns them.",
    keys: &[
        optional("stream", List(&Document), "Stages over change events, where fields are under `fullDocument`."),
        optional("read", List(&Document), "Stages over the documents of a backfill or another read."),
        optional("script", Text, "`(ns, changeStream) => stages`"),
        FILE,
        SCRIPT_TIMEOUT,
        MAX_MEMORY,
    ],
};

pub static RELATION: Section = Section {
    name: "relation",
    about: "When `from` changes, the documents of `to` whose `to_field` equals its `from_field` become `read` events.",
    keys: &[
        required("from", Text, "The collection that changes, as `db.collection`."),
        preset("from_field", Text, "_id", "A path in the changed document."),
        required("to", Text, "The collection or view to read again. Relations must not form a cycle."),
        preset("to_field", Text, "_id", "A path in the documents of `to`. It should have an index."),
        optional("to_type", Choice(&["string", "number"]), "Converts the value, if `to_field` holds it as this type."),
    ],
};

pub static STATE: Section = Section {
    name: "state",
    about: "The database for stored index locations, followed ids and statistics. Other routes never open it.",
    keys: &[
        optional("uri", Text, "A connection string. Without one, each route's own source."),
        preset("database", Text, "opgate", "Its changes are never captured."),
    ],
};

pub static BUS: Section = Section {
    name: "bus",
    about: "The queues in NATS JetStream.",
    keys: &[
        preset("replicas", Count(5), "1", "Copies of each queue in a NATS cluster."),
        preset("max_queue_size", Size, "256MiB", "At least 1MiB. When a queue is full, the stage before it waits."),
        preset(
            "max_dead_letter_size",
            Size,
            "256MiB",
            "For each route, at least 1MiB. A route that has reached it waits.",
        ),
    ],
};

pub static TEST: Section = Section {
    name: "test",
    about: "Events, and what the sinks must make of them.",
    keys: &[
        required("name", Text, "Shown in the report."),
        optional("event", Shape::Section(&EVENT), "The change to try."),
        optional("events", List(&Shape::Section(&EVENTS)), "In place of `event`: changes and waits, in order."),
        optional(
            "expect",
            Named(&Shape::OneOrList(&Shape::Section(&RESULT))),
            "Results by `route/sink`. A sink that is left out must get nothing.",
        ),
        crate::request::ANSWERS,
    ],
};

pub static EVENT: Section = Section {
    name: "event",
    about: "A test's event. Documents take Extended JSON.",
    keys: &[
        required("op", Choice(OPS.split_at(1).1), "The kind of change."),
        optional("source", Text, "Optional with one source."),
        required("db", Text, "The database."),
        optional("collection", Text, "Required unless `op` is `drop_database`."),
        optional("key", Document, "By default the `_id` of `document` or `before`."),
        optional("document", Document, "The document after the change."),
        optional("before", Document, "The document before it."),
        optional("changes", Shape::Section(&CHANGES), "What an update changed."),
        optional("details", Document, "A collection event's particulars."),
        preset("time", Text, "1970-01-01T00:00:00Z", "An RFC 3339 time."),
        optional("id", Text, "Up to 32 hex digits."),
        optional("version", Text, "The cluster time, as a whole number."),
    ],
};

pub static WAIT: Section =
    Section { name: "wait", about: "", keys: &[optional("wait", Shape::Duration, "Alone: lets this much time pass.")] };

/// Describes an item that is read as either [`EVENT`] or [`WAIT`].
pub static EVENTS: Section = Section {
    name: "events",
    about: "An item of a test's `events`: a `wait`, or the keys of an event. `time` is by default the test's clock.",
    keys: &{
        let (mut keys, mut at) = (super::joined::<{ WAIT.keys.len() + EVENT.keys.len() }>(WAIT.keys, EVENT.keys), 0);
        while at < keys.len() {
            (keys[at].required, keys[at].default) = (false, None);
            at += 1;
        }
        keys
    },
};

pub static CHANGES: Section = Section {
    name: "changes",
    about: "What the update of a test changed.",
    keys: &[
        optional("updated", Document, "New values by dotted path."),
        optional("removed", List(&Text), "Dotted paths."),
        optional("truncated", List(&Document), "Arrays that were cut short, each as `{field, newSize}`."),
    ],
};

pub static RESULT: Section = Section {
    name: "result",
    about: "One request or write that a test expects. Only the keys that are given are compared.",
    keys: &[
        optional("body", Any, "The JSON that is sent or indexed. A form or text is a string."),
        optional("url", Text, "A request's URL."),
        optional("method", Text, "A request's method."),
        optional("headers", Named(&Text), "Some of a request's headers, with variables as `${NAME}`."),
        optional("index", Text, "The index or the collection that is written."),
        optional("id", Text, "The document's id in the index."),
        optional("topic", Text, "A Kafka record's topic."),
        optional("key", Text, "A Kafka record's key."),
        optional("subject", Text, "A NATS message's subject."),
        optional("removed", Flag, "Whether the document is removed, or the record is a tombstone."),
        optional("dead_letter", Any, "`true`, or text that the dead letter's cause contains."),
    ],
};

/// Every section once, each after the first section that refers to it.
pub(super) fn sections() -> Vec<&'static Section> {
    let (mut found, mut pending) = (Vec::<&Section>::new(), vec![&CONFIG]);
    while let Some(section) = pending.pop() {
        if let Some(known) = found.iter().find(|known| known.name == section.name) {
            // The schema and the reference refer to a section by its name.
            debug_assert_eq!(known.about, section.about, "two sections are named {}", section.name);
        } else {
            found.push(section);
            pending.extend(section.keys.iter().rev().filter_map(|key| key.shape.section()));
        }
    }
    found
}
