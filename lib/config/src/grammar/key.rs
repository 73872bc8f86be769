//! How a key is described, and the keys that several sections share.

pub struct Section {
    pub name: &'static str,
    pub about: &'static str,
    pub keys: &'static [Key],
}

#[derive(Clone, Copy)]
pub struct Key {
    pub name: &'static str,
    pub shape: Shape,
    pub required: bool,
    /// A YAML scalar, or a list of them in brackets.
    pub default: Option<&'static str>,
    pub about: &'static str,
}

#[derive(Clone, Copy)]
pub enum Shape {
    Text,
    Flag,
    /// A whole number from 1 up to this.
    Count(usize),
    Duration,
    Size,
    Choice(&'static [&'static str]),
    /// A mapping with the user's own keys and values.
    Document,
    /// A mapping, a list of `$match` stages, or either in a string.
    Query,
    Any,
    Section(&'static Section),
    List(&'static Shape),
    OneOrList(&'static Shape),
    /// A mapping from the user's names to values of one shape.
    Named(&'static Shape),
    /// One key of the section, which may be written bare when it needs no options.
    OneKey(&'static Section),
}

pub const fn optional(name: &'static str, shape: Shape, about: &'static str) -> Key {
    Key { name, shape, required: false, default: None, about }
}

pub const fn required(name: &'static str, shape: Shape, about: &'static str) -> Key {
    Key { required: true, ..optional(name, shape, about) }
}

pub const fn preset(name: &'static str, shape: Shape, default: &'static str, about: &'static str) -> Key {
    Key { default: Some(default), ..optional(name, shape, about) }
}

/// The first choice is the default.
pub const fn choice(name: &'static str, choices: &'static [&'static str], about: &'static str) -> Key {
    preset(name, Shape::Choice(choices), choices[0], about)
}

pub const TEXTS: Shape = Shape::OneOrList(&Shape::Text);
pub const FILE: Key = optional("file", Shape::Text, "In place of `script`: a JavaScript file, relative to the config.");
pub const SCRIPT_TIMEOUT: Key = preset("timeout", Shape::Duration, "1s", "The script's own run time for one call.");
pub const MAX_MEMORY: Key = preset("max_memory", Shape::Size, "128MiB", "The script's memory.");
pub const HEADERS: Key = optional("headers", Shape::Named(&Shape::Text), "Request headers, by name.");
pub const TLS: Key = optional("tls", Shape::Section(&TLS_FILES), "A private authority, or a client certificate.");
pub const NAME: Key = optional("name", Shape::Text, "The sink's name, by default its kind. Distinct within a route.");
pub const MAX_QUEUE_SIZE: Key =
    optional("max_queue_size", Shape::Size, "The size of this sink's queue, by default `bus.max_queue_size`.");
pub const WHEN_FULL: Key =
    choice("when_full", &["wait", "skip"], "When its queue is full: stop the source, or skip events and record a gap.");
pub const TIMEOUT: Key = preset("timeout", Shape::Duration, "30s", "For one request.");
pub const ONLY_FOR: Key = optional("namespace", TEXTS, "Run only for these namespaces.");

pub static TLS_FILES: Section = Section {
    name: "tls",
    about: "PEM files, read by the service that connects, relative to its working directory.",
    keys: &[
        optional("ca_file", Shape::Text, "A private authority to trust, or the server's own certificate."),
        optional("cert_file", Shape::Text, "The client's certificate chain."),
        optional("key_file", Shape::Text, "The client's private key."),
        preset("verify", Shape::Flag, "true", "`false` accepts any server's certificate, and is warned of."),
    ],
};

/// The keys of both lists. `N` is their number.
pub const fn joined<const N: usize>(own: &[Key], shared: &[Key]) -> [Key; N] {
    let (mut keys, mut at) = ([NAME; N], 0);
    while at < N {
        keys[at] = if at < own.len() { own[at] } else { shared[at - own.len()] };
        at += 1;
    }
    keys
}

impl Key {
    /// The items of a default that is a list.
    pub fn default_items(&self) -> Option<impl Iterator<Item = &'static str> + use<>> {
        Some(self.default?.strip_prefix('[')?.strip_suffix(']')?.split(", "))
    }
}

impl Shape {
    pub(super) fn section(self) -> Option<&'static Section> {
        match self {
            Self::Section(section) | Self::OneKey(section) => Some(section),
            Self::List(inner) | Self::OneOrList(inner) | Self::Named(inner) => inner.section(),
            _ => None,
        }
    }
}
