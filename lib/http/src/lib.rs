//! The HTTP/1.1 client that stages reach users' endpoints with. All its connections, idle ones too, share one budget for
//! the process, which leaves open files for NATS, MongoDB and health checks.
//!
//! It uses hyper's connections directly, because a client's own pool can neither count nor close its idle connections.
//!
//! An [`Endpoint`] adds what the `rest` sink and the steps that call an API have in common.

mod address;
pub mod answer;
mod auth;
mod connection;
mod content;
mod endpoint;
mod error;
mod form;
mod idle;
mod outflow;
mod pool;
mod proxy;
mod request;
mod shares;
mod socket;
mod tls;

pub use address::{has_body, known_method, parse_url, preview_url, render_url, url_template};
pub use auth::{Authenticator, Credential};
pub use connection::{Connection, Response};
pub use content::{Content, Header, checked_header};
pub use endpoint::{Endpoint, Exchange, Label, Message, Origin, judge, unreachable, useful_concurrency};
pub use error::{Error, ErrorKind};
pub use hyper::{Method, StatusCode, header};
pub use pool::Pool;
pub use request::{Request, basic_auth};
pub use tls::config as tls_config;
pub use url::Url;
