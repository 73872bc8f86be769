//! The HTTP client that stages reach users' endpoints with. All its connections, idle ones too, share one budget for the
//! process, which leaves open files for NATS, MongoDB and health checks.

mod idle;
mod pool;
mod shares;
mod tls;

use std::error::Error;

pub use pool::{Connection, Pool};

/// The innermost cause of an error. The outermost message is never used, because it holds the resolved URL.
pub fn root_cause(error: &reqwest::Error) -> String {
    let innermost = std::iter::successors(error.source(), |&cause| cause.source()).last();
    innermost.map_or_else(|| "no reason given".to_owned(), ToString::to_string)
}
