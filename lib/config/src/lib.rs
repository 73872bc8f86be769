//! Parses a config and checks it into a [`Plan`]. Its only I/O is reading files and the environment.
//!
//! A [`ConfigSource`] is the text as the user wrote it, and is what gets stored. Checking compiles every pattern,
//! template, query and script, and reports all problems at once. Values that may be secret stay [`EnvString`] until a
//! service resolves them.

mod characters;
mod check;
mod component;
mod config_source;
mod endpoint;
mod env_string;
mod grammar;
mod plan;
mod problem;
mod redact;
mod request;
mod sample;
mod shell;
mod sink_client;
mod sinks;
mod steps;
#[cfg(test)]
mod tests;
mod text_file;
mod tls;
mod tree;
mod warning;
mod yaml;

pub use check::{read_id, read_query};
pub use config_source::ConfigSource;
pub use endpoint::{AllowedHost, METHODS, RESERVED_HEADERS, UrlError, check_url, signing_keys};
pub use env_string::{EnvString, EnvTemplate, ResolveError};
pub use grammar::{reference, schema};
pub use plan::*;
pub use problem::{Problem, Problems, closest};
pub use redact::{HIDDEN, redact_url};
pub use request::{Auth, Body, Encoding, EndpointOptions, OAuth2, Rate, Retry, TestAnswer};
pub use sample::Sample;
pub use sink_client::{Pending, Preview, PreviewInput, SinkClient};
pub use text_file::{decode_text, read_pem, read_text};
pub use tls::{Pem, Tls, TlsError};
pub use warning::{Warning, Warnings};
