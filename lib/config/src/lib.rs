//! Parses a config and checks it into a [`Plan`]. No I/O but reading files and the environment.
//!
//! A [`Bundle`] is the text as the user wrote it, and is what gets stored. Checking compiles every pattern, template,
//! query and script, and reports all problems at once. Values that may be secret stay [`Text`] until a service
//! resolves them.

mod bundle;
mod characters;
mod check;
mod endpoint;
mod grammar;
mod plan;
mod problem;
mod sample;
mod shell;
#[cfg(test)]
mod tests;
mod text;
mod tls;
mod warning;
mod yaml;

pub use bundle::{Bundle, decode_text, read_text};
pub use check::{read_id, read_query};
pub use endpoint::{AllowedHost, METHODS, UrlError, check_url, signing_keys};
pub use grammar::{reference, schema};
pub use plan::*;
pub use problem::{Problem, Problems, closest};
pub use sample::Sample;
pub use text::{ResolveError, TemplateText, Text};
pub use tls::{Pem, Tls, TlsError};
pub use warning::{Warning, Warnings};
