//! The keys of sinks.

use super::{
    FILE, HEADERS, Key, MAX_MEMORY, SCRIPT_TIMEOUT, Section,
    Shape::{self, Choice, Count, Document, Duration, Flag, Named, OneOrList, Text},
    TEXTS, TLS, choice, optional, preset, required,
};

const NAME: Key = optional("name", Text, "The sink's name, by default its kind. Distinct within a route.");
const TIMEOUT: Key = preset("timeout", Duration, "30s", "For one request.");

pub static SINK: Section = Section {
    name: "sink",
    about: "One kind of sink. Its `name` may stand beside the kind or among its options.",
    keys: &[
        NAME,
        optional("rest", Shape::Section(&REST), "Call a webhook."),
        optional("elastic", Shape::Section(&ELASTIC), "Keep a search index equal to the route."),
        optional("stats", Shape::Section(&STATS), "Count in time buckets."),
        optional("log", Shape::Section(&LOG), "Write to the log."),
    ],
};

pub static REST: Section = Section {
    name: "rest",
    about: "Sends the payload, or else the event, as JSON. `url` or `target` is required.",
    keys: &[
        NAME,
        optional("url", Text, "A template. Values are percent-encoded, and cannot change the host or climb the path."),
        preset("method", Text, "POST", "GET and HEAD carry no body. With `target`, the default for `verb`."),
        optional("target", Shape::Section(&TARGET), "A script that chooses the requests."),
        HEADERS,
        choice("format", &["plain", "extended"], "`extended` is canonical Extended JSON, which loses nothing."),
        optional("batch", Shape::Section(&BATCH), "Send arrays of the events that share a URL."),
        preset("concurrency", Count(4096), "64", "Requests in flight. One document's changes are never concurrent."),
        TIMEOUT,
        optional("rate_limit", Text, "Requests per period, retries included: `100/s`, `30/m`, `5/10s`."),
        optional("secret", TEXTS, "A Standard Webhooks secret (`whsec_…`), or two during a rotation."),
        TLS,
    ],
};

pub static TARGET: Section = Section {
    name: "target",
    about: "Chooses none, one or several requests for each event.",
    keys: &[
        optional("script", Text, "`event => ({url, verb})`, a list of them, or null."),
        FILE,
        required("allow_hosts", TEXTS, "The only hosts that it may call: `host`, `host:port` or `*.domain`."),
        SCRIPT_TIMEOUT,
        MAX_MEMORY,
    ],
};

pub static BATCH: Section = Section {
    name: "batch",
    about: "A batch holds the events that are waiting; none is delayed to fill one.",
    keys: &[required("max_events", Count(100_000), "The most events in one request.")],
};

pub static TLS_FILES: Section = Section {
    name: "tls",
    about: "PEM files, read by the service that connects, relative to its working directory.",
    keys: &[
        optional("ca_file", Text, "A private authority to trust."),
        optional("cert_file", Text, "The client's certificate chain."),
        optional("key_file", Text, "The client's private key."),
    ],
};

pub static ELASTIC: Section = Section {
    name: "elastic",
    about: "Mirrors its route in Elasticsearch or OpenSearch. Unless `deletes` is `ignore`, `ops` must hold the defaults.",
    keys: &[
        NAME,
        required("url", TEXTS, "The nodes of one cluster."),
        preset("index", Text, "{db}.{collection}", "A template; the name is lower-cased."),
        optional("create", Document, "Settings and mappings for an index that is missing."),
        optional("id", Text, "A template. By default the document's `_id`."),
        optional("routing", Text, "A template."),
        optional("join", Shape::Section(&JOIN), "Parents and children in one index."),
        optional("pipeline", Text, "An ingest pipeline."),
        optional(
            "deletes",
            Choice(&["stateless", "stateful", "ignore"]),
            "By default `stateful` if a template, `_meta_monstache` or a plugin can make the location depend on the \
             document, and otherwise `stateless`.",
        ),
        optional("delete_index_pattern", Text, "Where a `stateless` delete searches for a document's location."),
        preset("delete_protection", Flag, "true", "A delete that searches acts only on a single hit."),
        choice("on_drop", &["keep", "delete"], "`delete` removes an index that the dropped collection alone feeds."),
        optional("patches", Shape::Section(&PATCHES), "Keep each document's history. `{}` takes the defaults."),
        optional("user", Text, "For basic authentication."),
        optional("password", Text, "For basic authentication."),
        optional("api_key", Text, "In place of a user and password."),
        TIMEOUT,
        TLS,
    ],
};

pub static JOIN: Section = Section {
    name: "join",
    about: "Fills a field of type `join`.",
    keys: &[
        required("field", Text, "The field in the mapping."),
        required("name", Text, "The relation that these documents have."),
        optional("parent", Text, "A template for the parent's id. Leave it out for parents."),
    ],
};

pub static PATCHES: Section = Section {
    name: "patches",
    about: "A history of RFC 7396 merge patches inside each indexed document.",
    keys: &[
        preset("attribute", Text, "json-merge-patches", "The field that holds it."),
        preset("keep", Count(1_000_000), "100", "The most entries."),
    ],
};

pub static STATS: Section = Section {
    name: "stats",
    about: "Counts in epoch-aligned time buckets.",
    keys: &[
        NAME,
        choice("count", &["events", "documents"], "Each insert, update and replace; or each document where it now is."),
        optional("time", Text, "A field with a date or epoch milliseconds. By default the event's time."),
        optional("dimensions", Named(&Text), "Up to six fields to group by, each under a name."),
        preset("sizes", OneOrList(&Duration), "[5m, 10m, 30m, 1h, 1d]", "Bucket sizes, in whole seconds."),
        optional("keep", TEXTS, "Fields to store for each document."),
    ],
};

pub static LOG: Section = Section {
    name: "log",
    about: "Logs the note and the event, and does nothing else.",
    keys: &[NAME, optional("note", Text, "Logged as written, with no variable resolved.")],
};
