//! The TLS settings of a pool. They are built once, because reading the system's authorities is slow.

use std::{
    sync::{Arc, Mutex, PoisonError},
    time::{Duration, Instant},
};

use opgate_config::Tls;
use opgate_fault::Fault;
use rustls::{
    ClientConfig, DigitallySignedStruct, SignatureScheme,
    client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier},
    crypto::{CryptoProvider, WebPkiSupportedAlgorithms},
    pki_types::{CertificateDer, PrivateKeyDer, ServerName, UnixTime, pem::PemObject},
};
use rustls_platform_verifier::Verifier;

const SYSTEM_ROOTS_AGE: Duration = Duration::from_secs(60);

/// Trusts the system's certificate authorities and `ca_file`, or with `verify: false` anyone.
pub fn config(tls: &Tls) -> Result<ClientConfig, Fault> {
    let pem = tls.read().map_err(Fault::new)?;
    let unusable = |key: &str| Fault::new(format!("`tls.{key}` is not usable")).fix("give a PEM file");
    let failed = |error| Fault::new(format!("cannot set up TLS: {error}")).fix("check the files in `tls`");
    let certificates = |pem: &[u8]| CertificateDer::pem_slice_iter(pem).collect::<Result<Vec<_>, _>>().ok();

    let provider = Arc::new(rustls::crypto::aws_lc_rs::default_provider());
    let verifier: Arc<dyn ServerCertVerifier> = match &pem.ca {
        _ if tls.accepts_any_certificate => Arc::new(AnyCertificate(provider.signature_verification_algorithms)),
        Some(ca) => {
            let roots = certificates(ca).ok_or_else(|| unusable("ca_file"))?;
            Arc::new(Verifier::new_with_extra_roots(roots, provider.clone()).map_err(failed)?)
        }
        None => system_verifier(&provider).map_err(failed)?,
    };
    let builder =
        ClientConfig::builder_with_provider(provider).with_safe_default_protocol_versions().map_err(failed)?;
    let builder = builder.dangerous().with_custom_certificate_verifier(verifier);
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

/// Checks only that the server holds the key of the certificate that it shows.
#[derive(Debug)]
struct AnyCertificate(WebPkiSupportedAlgorithms);

impl ServerCertVerifier for AnyCertificate {
    fn verify_server_cert(
        &self,
        _: &CertificateDer<'_>,
        _: &[CertificateDer<'_>],
        _: &ServerName<'_>,
        _: &[u8],
        _: UnixTime,
    ) -> Result<ServerCertVerified, rustls::Error> {
        Ok(ServerCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        rustls::crypto::verify_tls12_signature(message, certificate, signature, &self.0)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        rustls::crypto::verify_tls13_signature(message, certificate, signature, &self.0)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.0.supported_schemes()
    }
}
