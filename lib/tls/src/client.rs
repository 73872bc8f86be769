//! The settings of a client that lasts as long as its process, and whose files may be renewed meanwhile.

use std::sync::Arc;

use rustls::{ClientConfig, Error, client::Resumption};

use crate::{Identity, Trust, provider};

pub fn client_config(trust: Trust<'_>, identity: Option<Identity>) -> Result<ClientConfig, Error> {
    let builder = ClientConfig::builder_with_provider(provider()).with_safe_default_protocol_versions()?;
    let builder = builder.dangerous().with_custom_certificate_verifier(trust.verifier()?);
    let mut config = match identity {
        Some(identity) => builder.with_client_cert_resolver(Arc::new(identity)),
        None => builder.with_no_client_auth(),
    };
    // A resumed session would go on with the certificates from before a renewal.
    config.resumption = Resumption::disabled();
    Ok(config)
}
