//! The HTTP client that stages reach users' endpoints with.

use std::error::Error;

use opgate_config::Tls;
use opgate_fault::Fault;
use reqwest::{Certificate, Client, ClientBuilder, Identity, redirect::Policy};

/// A client that follows no redirects, and trusts the system's certificate authorities and `ca_file`.
pub fn client(tls: &Tls) -> Result<ClientBuilder, Fault> {
    let pem = tls.read().map_err(Fault::new)?;
    let unusable = |key| move |_| Fault::new(format!("`tls.{key}` is not usable")).fix("give a PEM file");
    let mut builder =
        Client::builder().redirect(Policy::none()).user_agent(concat!("opgate/", env!("CARGO_PKG_VERSION")));
    if let Some(ca) = pem.ca {
        builder = builder.tls_certs_merge(Certificate::from_pem_bundle(&ca).map_err(unusable("ca_file"))?);
    }
    if let Some((chain, key)) = pem.identity {
        builder = builder.identity(Identity::from_pem(&[chain, key].join(&b'\n')).map_err(unusable("key_file"))?);
    }
    Ok(builder)
}

/// The innermost cause of an error. The outermost message is never used, because it holds the resolved URL.
pub fn root_cause(error: &reqwest::Error) -> String {
    let innermost = std::iter::successors(error.source(), |&cause| cause.source()).last();
    innermost.map_or_else(|| "no reason given".to_owned(), ToString::to_string)
}
