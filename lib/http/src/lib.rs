//! The HTTP/1.1 client that stages reach users' endpoints with. All its connections, idle ones too, share one budget for
//! the process, which leaves open files for NATS, MongoDB and health checks.
//!
//! It uses hyper's connections directly, because a client's own pool can neither count nor close its idle connections.

mod connection;
mod error;
mod idle;
mod outflow;
mod pool;
mod request;
mod shares;
mod socket;
mod tls;

pub use connection::{Connection, Response};
pub use error::{Error, ErrorKind};
pub use hyper::{Method, StatusCode, header};
pub use pool::Pool;
pub use request::{Request, basic_auth};
pub use url::Url;
