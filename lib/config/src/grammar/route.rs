//! The keys of routes, their match and their steps.

use super::{
    FILE, HEADERS, Key, MAX_MEMORY, SCRIPT_TIMEOUT, Section,
    Shape::{self, Any, Choice, Duration, Flag, List, OneKey, OneOrList, Text},
    TEXTS, TLS, optional, preset, required,
    sink::SINK,
};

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
        required("match", Shape::Section(&MATCH), "Which events it takes."),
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
        optional("changed", TEXTS, "Updates must touch one of these paths, a parent or a child."),
        optional("script", Text, "`event => boolean`"),
        FILE,
        SCRIPT_TIMEOUT,
        MAX_MEMORY,
    ],
};

pub static STEP: Section = Section {
    name: "step",
    about: "One of these.",
    keys: &[
        optional("transform", Shape::Section(&TRANSFORM), "Make the payload."),
        optional("map", Shape::Section(&MAP), "Replace or drop the document."),
        optional("filter", Shape::Section(&FILTER), "Keep or drop the document."),
        optional("full_document", Shape::Section(&FULL_DOCUMENT), "Look up an update's document."),
        optional("lookup", Shape::Section(&LOOKUP), "Join another collection."),
        optional("call_once", Shape::Section(&CALL_ONCE), "Make one request before the first event."),
        optional("plugin", Shape::Section(&PLUGIN), "Ask your own gRPC server."),
    ],
};

const ONLY_FOR: Key = optional("namespace", TEXTS, "Run only for these namespaces.");

pub static TRANSFORM: Section = Section {
    name: "transform",
    about: "Runs for every event. Later steps see its result as `event.payload`, and sinks send it.",
    keys: &[
        optional("script", Text, "`event => payload`"),
        FILE,
        preset("ignore_null", Flag, "false", "Null ends the chain, and is not a dead letter."),
        SCRIPT_TIMEOUT,
        MAX_MEMORY,
    ],
};

pub static MAP: Section = Section {
    name: "map",
    about: "Runs for events that have a document. An object replaces it, `true` keeps it, `false` or null drops it.",
    keys: &[optional("script", Text, "`(doc, ns, updateDesc) => doc`"), FILE, ONLY_FOR, SCRIPT_TIMEOUT, MAX_MEMORY],
};

pub static FILTER: Section = Section {
    name: "filter",
    about: "Runs for events that have a document.",
    keys: &[optional("script", Text, "`(doc, ns, updateDesc) => boolean`"), FILE, ONLY_FOR, SCRIPT_TIMEOUT, MAX_MEMORY],
};

pub static FULL_DOCUMENT: Section = Section {
    name: "full_document",
    about: "Looks up an update's document, for sources with `documents: none`. It has no options.",
    keys: &[],
};

pub static LOOKUP: Section = Section {
    name: "lookup",
    about: "A join, with one query per batch.",
    keys: &[
        required("from", Text, "`db.collection`, or a collection with no dot in the event's database."),
        required("local_field", Text, "A path in the event's document."),
        preset("foreign_field", Text, "_id", "A path in the documents of `from`."),
        required("as", Text, "The field that takes the result."),
        preset("many", Flag, "false", "An array of every match, in place of one document or null."),
    ],
};

pub static CALL_ONCE: Section = Section {
    name: "call_once",
    about: "One request, tried until it succeeds and then remembered until its options change.",
    keys: &[
        required("url", Text, "Where to send it."),
        preset("method", Text, "PUT", "The HTTP method."),
        optional("content_type", Text, "`application/json` by default if `body` is a mapping or a list."),
        optional("body", Any, "Text, or a mapping or a list to send as JSON."),
        HEADERS,
        TLS,
    ],
};

pub static PLUGIN: Section = Section {
    name: "plugin",
    about: "Sends batches to a server that implements `opgate.v1.Plugin`.",
    keys: &[
        required("url", Text, "The server, such as `http://localhost:50051`."),
        preset("timeout", Duration, "30s", "For one batch."),
        TLS,
    ],
};
