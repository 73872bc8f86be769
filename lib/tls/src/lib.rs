//! Which servers a client trusts, and the certificate that control serves.

mod pinned;
mod server;
mod trust;

use std::sync::Arc;

use rustls::crypto::CryptoProvider;
pub use server::server_config;
pub use trust::Trust;

pub fn provider() -> Arc<CryptoProvider> {
    Arc::new(rustls::crypto::aws_lc_rs::default_provider())
}
