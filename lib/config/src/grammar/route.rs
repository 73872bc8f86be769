//! The keys of routes and their match.

use opgate_event::Transition;

use super::{
    FILE, MAX_MEMORY, SCRIPT_TIMEOUT, Section,
    Shape::{self, Any, Choice, Flag, List, OneKey, OneOrList, Text},
    TEXTS, optional, preset, required,
};
use crate::{SinkKind, Step};

pub const OPS: &[&str] = &[
    "all",
    "insert",
    "update",
    "replace",
    "delete",
    "read",
    "create",
    "drop",
    "rename",
    "drop_database",
    "create_indexes",
    "drop_indexes",
    "modify",
];

pub static ROUTE: Section = Section {
    name: "route",
    about: "Selects events, passes them through steps, and gives them to sinks.",
    keys: &[
        required("name", Text, "Up to 64 letters, digits, `-` and `_`, as are the names of sources and sinks."),
        optional("source", Text, "Optional with one source."),
        optional("match", Shape::Section(&MATCH), "Which events it takes. Required without `schedule`."),
        optional(
            "schedule",
            Shape::Section(&SCHEDULE),
            "Read the matching documents at these times, and take no changes.",
        ),
        preset("stop", Flag, "false", "An event that matches goes to no later route."),
        preset("backfill", Flag, "false", "Send each new sink the existing documents. `ops` must have `read`."),
        optional("steps", List(&OneKey(&STEP)), "Run in order."),
        required("sinks", List(&OneKey(&SINK)), "Each gets every event, from a queue of its own."),
    ],
};

pub static MATCH: Section = Section {
    name: "match",
    about: "All that is given must hold. `namespace` or `namespace_regex` is required.",
    keys: &[
        optional("namespace", TEXTS, "`db.collection`, where `*` is a wildcard. A database alone means all of it."),
        optional("namespace_regex", Text, "An unanchored regular expression over `db.collection`."),
        optional("exclude_regex", Text, "Namespaces to leave out."),
        preset(
            "ops",
            OneOrList(&Choice(OPS)),
            "[insert, update, replace, delete, read]",
            "The kinds of event. `all` adds the collection events.",
        ),
        optional(
            "query",
            Shape::Query,
            "A MongoDB query on the document, in Extended JSON, or as a string in mongosh's syntax.",
        ),
        optional(
            "ids",
            OneOrList(&Any),
            "These documents; with a query, either is enough. 24 hex digits match an ObjectId too.",
        ),
        preset("follow", Flag, "false", "Once a document has matched, keep delivering its updates and its delete."),
        optional(
            "when",
            OneOrList(&Choice(&Transition::NAMES)),
            "Only when a document starts to match, changes and still matches, or stops matching or is deleted.",
        ),
        optional("changed", TEXTS, "Updates must touch one of these paths, a parent or a child."),
        optional("script", Text, "`event => boolean`"),
        FILE,
        SCRIPT_TIMEOUT,
        MAX_MEMORY,
    ],
};

pub static SCHEDULE: Section = Section {
    name: "schedule",
    about: "When a route runs. With no `match`, each run is one event.",
    keys: &[
        required("cron", Text, "Minute, hour, day, month and weekday, as in `0 9 * * MON`. Seconds may come first."),
        preset("timezone", Text, "UTC", "A name such as `Europe/Berlin`."),
    ],
};

pub static STEP: Section = Section { name: "step", about: "One of these.", keys: Step::KEYS };

pub static SINK: Section = Section {
    name: "sink",
    about: "One kind of sink. `name`, `max_queue_size` and `when_full` may stand beside the kind or among its options.",
    keys: SinkKind::KEYS,
};
