//! The settings with which control serves TLS.

use std::{path::Path, sync::Arc};

use opgate_fault::Fault;
use rustls::ServerConfig;

use crate::{Identity, provider};

/// For HTTP/2 and HTTP/1.1. The two paths may name the same file.
pub fn server_config(chain: &Path, key: &Path) -> Result<ServerConfig, Fault> {
    let identity = Identity::read(chain, key, ["--tls-cert", "--tls-key"])?;
    let builder = ServerConfig::builder_with_provider(provider()).with_safe_default_protocol_versions();
    let mut config = builder.map_err(Fault::new)?.with_no_client_auth().with_cert_resolver(Arc::new(identity));
    config.alpn_protocols = vec![b"h2".to_vec(), b"http/1.1".to_vec()];
    Ok(config)
}
