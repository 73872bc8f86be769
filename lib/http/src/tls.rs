//! Turns the `tls` options of a sink or a step into a client's settings.

use opgate_config::Tls;
use opgate_fault::Fault;
use opgate_tls::Trust;
use rustls::{
    ClientConfig,
    pki_types::{CertificateDer, PrivateKeyDer, pem::PemObject},
};

/// Trusts the system's certificate authorities and `ca_file`, or with `verify: false` anyone.
pub fn config(tls: &Tls) -> Result<ClientConfig, Fault> {
    let pem = tls.read().map_err(Fault::new)?;
    let unusable = |key: &str| Fault::new(format!("`tls.{key}` is not usable")).fix("give a PEM file");
    let failed = |error| Fault::new(format!("cannot set up TLS: {error}")).fix("check the files in `tls`");

    let trust = match &pem.ca {
        _ if tls.accepts_any_certificate => Trust::Anyone,
        Some(ca) => Trust::SystemAnd(ca),
        None => Trust::System,
    };
    let builder = ClientConfig::builder_with_provider(opgate_tls::provider());
    let builder = builder.with_safe_default_protocol_versions().map_err(failed)?;
    let builder = builder.dangerous().with_custom_certificate_verifier(trust.verifier().map_err(failed)?);
    let mut config = match pem.identity {
        Some((chain, key)) => {
            // Either file may hold both parts.
            let both = [chain, key].join(&b'\n');
            let chain = CertificateDer::pem_slice_iter(&both).collect::<Result<Vec<_>, _>>().ok();
            let chain = chain.filter(|chain| !chain.is_empty()).ok_or_else(|| unusable("cert_file"))?;
            let key = PrivateKeyDer::pem_slice_iter(&both).last().and_then(Result::ok);
            builder.with_client_auth_cert(chain, key.ok_or_else(|| unusable("key_file"))?).map_err(failed)?
        }
        None => builder.with_no_client_auth(),
    };
    config.alpn_protocols = vec![b"http/1.1".to_vec()];
    Ok(config)
}
