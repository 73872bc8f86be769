//! Why a request has no answer.

#[derive(Debug)]
pub struct Error {
    pub kind: ErrorKind,
    /// It holds no path or query, but may name the host.
    pub cause: String,
    /// The proxy failed or refused, so the endpoint was not reached.
    pub is_from_proxy: bool,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum ErrorKind {
    /// The URL cannot be sent, for example because it is too long.
    Invalid,
    /// Nothing was sent.
    Connect,
    Timeout,
    /// The connection broke, so the server may have the request.
    Lost,
}

impl Error {
    pub const PROXY_FIX: &str = "check the proxy's address, login and rules, or list the host in NO_PROXY";

    /// Keeps the innermost cause, which is the one that says what to fix.
    pub(crate) fn new(kind: ErrorKind, error: impl Into<Box<dyn std::error::Error + Send + Sync>>) -> Self {
        let error = error.into();
        let mut innermost: &dyn std::error::Error = &*error;
        while let Some(source) = innermost.source() {
            innermost = source;
        }
        Self { kind, cause: innermost.to_string(), is_from_proxy: false }
    }

    pub(crate) fn timeout() -> Self {
        Self::new(ErrorKind::Timeout, "operation timed out")
    }
}
