//! The TLS settings of a pool. They are built once, because reading the system's authorities is slow.

use std::{
    sync::{Arc, Mutex, PoisonError},
    time::{Duration, Instant},
};

use opgate_config::Tls;
use opgate_fault::Fault;
use rustls::{
    ClientConfig,
    crypto::CryptoProvider,
    pki_types::{CertificateDer, PrivateKeyDer, pem::PemObject},
};
use rustls_platform_verifier::Verifier;

const SYSTEM_ROOTS_AGE: Duration = Duration::from_secs(60);

/// Trusts the system's certificate authorities and `ca_file`.
pub fn config(tls: &Tls) -> Result<ClientConfig, Fault> {
    let pem = tls.read().map_err(Fault::new)?;
    let unusable = |key: &str| Fault::new(format!("`tls.{key}` is not usable")).fix("give a PEM file");
    let failed = |error| Fault::new(format!("cannot set up TLS: {error}")).fix("check the files in `tls`");
    let certificates = |pem: &[u8]| CertificateDer::pem_slice_iter(pem).collect::<Result<Vec<_>, _>>().ok();

    let provider = Arc::new(rustls::crypto::aws_lc_rs::default_provider());
    let verifier = match &pem.ca {
        Some(ca) => {
            let roots = certificates(ca).ok_or_else(|| unusable("ca_file"))?;
            Verifier::new_with_extra_roots(roots, provider.clone()).map(Arc::new)
        }
        None => system_verifier(&provider),
    };
    let builder =
        ClientConfig::builder_with_provider(provider).with_safe_default_protocol_versions().map_err(failed)?;
    let builder = builder.dangerous().with_custom_certificate_verifier(verifier.map_err(failed)?);
    let mut config = match pem.identity {
        Some((chain, key)) => {
            // Either file may hold both parts.
            let both = [chain, key].join(&b'\n');
            let chain = certificates(&both).filter(|chain| !chain.is_empty()).ok_or_else(|| unusable("cert_file"))?;
            let key = PrivateKeyDer::pem_slice_iter(&both).last().and_then(Result::ok);
            builder.with_client_auth_cert(chain, key.ok_or_else(|| unusable("key_file"))?).map_err(failed)?
        }
        None => builder.with_no_client_auth(),
    };
    config.alpn_protocols = vec![b"http/1.1".to_vec()];
    Ok(config)
}

/// Shared by the pools that open at about the same time, as all do at a start or a change of config.
fn system_verifier(provider: &Arc<CryptoProvider>) -> Result<Arc<Verifier>, rustls::Error> {
    static LAST: Mutex<Option<(Instant, Arc<Verifier>)>> = Mutex::new(None);
    let mut last = LAST.lock().unwrap_or_else(PoisonError::into_inner);
    if let Some((_, verifier)) = last.as_ref().filter(|(read, _)| read.elapsed() < SYSTEM_ROOTS_AGE) {
        return Ok(verifier.clone());
    }
    Ok(last.insert((Instant::now(), Arc::new(Verifier::new(provider.clone())?))).1.clone())
}
