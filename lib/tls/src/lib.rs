//! Which servers a client trusts, and the certificate that control serves.

mod client;
mod identity;
mod pinned;
mod server;
mod trust;

use std::sync::Arc;

pub use client::client_config;
pub use identity::Identity;
use rustls::crypto::CryptoProvider;
pub use server::server_config;
pub use trust::Trust;

pub fn provider() -> Arc<CryptoProvider> {
    Arc::new(rustls::crypto::aws_lc_rs::default_provider())
}
