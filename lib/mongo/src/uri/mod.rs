//! Connection strings as the Node, Python and Java drivers take them, which is more than the Rust driver does.
//!
//! No error quotes the string, a value in it, or anything else that may be part of a password.

mod auth;
mod oidc;
mod options;
mod parts;
#[cfg(test)]
mod tests;

use mongodb::{
    error::ErrorKind as Driver,
    options::{ClientOptions, ConnectionString},
};

use self::{oidc::TokenSource, parts::Uri};
use crate::{Error, ErrorKind, Result};

/// Resolves `mongodb+srv://` names, and does no other I/O.
pub(crate) async fn client_options(text: &str) -> Result<ClientOptions> {
    let (parsed, tokens) = parse(text)?;
    let mut options = ClientOptions::parse(parsed).await.map_err(unusable)?;
    if let Some(credential) = &mut options.credential {
        auth::complete(credential, tokens);
    }
    Ok(options)
}

/// Finds what is wrong with the string itself. It does no I/O, so it reads no file and resolves no name.
pub fn check_uri(text: &str) -> Result<()> {
    parse(text).map(drop)
}

fn parse(text: &str) -> Result<(ConnectionString, Option<TokenSource>)> {
    let mut uri = Uri::parse(text.trim())?;
    options::adapt(&mut uri)?;
    let tokens = auth::adapt(&mut uri)?;
    let parsed = ConnectionString::parse(uri.with_options(uri.options.len())).map_err(|error| locate(&uri, &error))?;
    Ok((parsed, tokens))
}

/// Finds the option at fault: the first one with which the driver gives the same error as for the whole string.
fn locate(uri: &Uri, error: &mongodb::error::Error) -> Error {
    let reason = reason(error);
    let fails =
        |count: &usize| ConnectionString::parse(uri.with_options(*count)).is_err_and(|it| reason == self::reason(&it));
    match (0..=uri.options.len()).find(fails).and_then(|count| count.checked_sub(1)) {
        Some(index) => bad_option(uri.options[index].0, reason, "correct it, or remove it"),
        None => malformed(reason),
    }
}

/// The driver's parser names options in its messages, and quotes no text from the string.
fn reason(error: &mongodb::error::Error) -> &str {
    match &*error.kind {
        Driver::InvalidArgument { message, .. } => message,
        _ => "the driver cannot parse it",
    }
}

/// For an error of the driver's once the string is parsed: options that conflict, a file, or a name in DNS.
pub(crate) fn unusable(error: mongodb::error::Error) -> Error {
    match &*error.kind {
        Driver::InvalidArgument { message, .. } => Error::new(
            ErrorKind::Unsupported,
            format!("the MongoDB URI cannot be used: {}", message.replace("max_staleness", "`maxStalenessSeconds`")),
            "correct that option, or remove it",
        ),
        Driver::Io(io) => Error::new(
            ErrorKind::Unsupported,
            format!("cannot read a file that the MongoDB URI names: {io}"),
            "check `tlsCAFile` and `tlsCertificateKeyFile` in the URI",
        ),
        _ => error.into(),
    }
}

fn bad_option(name: &str, reason: &str, fix: impl Into<String>) -> Error {
    Error::new(ErrorKind::Unsupported, format!("the MongoDB URI's option `{name}` cannot be used: {reason}"), fix)
}

fn malformed(reason: &str) -> Error {
    Error::new(
        ErrorKind::Unsupported,
        format!("the MongoDB URI is malformed: {reason}"),
        "write it as mongodb://user:password@host:27017/?option=value, with `:/?#[]@%&` in passwords percent-encoded",
    )
}
