//! Decides whether a server's certificate is trusted.

use std::{
    path::{Path, PathBuf},
    sync::{Arc, Mutex, PoisonError},
    time::{Duration, Instant},
};

use rustls::{
    DigitallySignedStruct, Error, RootCertStore, SignatureScheme,
    client::{
        WebPkiServerVerifier,
        danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier},
    },
    crypto::{self, WebPkiSupportedAlgorithms},
    pki_types::{CertificateDer, ServerName, UnixTime, pem::PemObject},
};
use rustls_platform_verifier::Verifier as SystemVerifier;

use crate::{pinned, provider};

const SYSTEM_ROOTS_AGE: Duration = Duration::from_secs(60);

/// The bytes are a PEM file. Each certificate in it may be an authority's, or a server's own.
#[derive(Clone, Copy)]
pub enum Trust<'a> {
    System,
    SystemAnd(&'a [u8]),
    Only(&'a [u8]),
    /// Like `Only`, with a file that is read again for each connection.
    OnlyFile(&'a Path),
    /// Checks only that the server holds the key of the certificate that it shows.
    Anyone,
}

impl Trust<'_> {
    pub fn verifier(self) -> Result<Arc<dyn ServerCertVerifier>, Error> {
        let listed: Vec<CertificateDer<'static>> = match self {
            Self::SystemAnd(pem) | Self::Only(pem) => {
                CertificateDer::pem_slice_iter(pem).collect::<Result<_, _>>().map_err(|_| unusable(&"it is not PEM"))?
            }
            Self::System | Self::OnlyFile(_) | Self::Anyone => Vec::new(),
        };
        let others = match self {
            Self::System => Others::SignedBy(system_verifier()?),
            Self::SystemAnd(_) => {
                Others::SignedBy(Arc::new(SystemVerifier::new_with_extra_roots(listed.clone(), provider())?))
            }
            Self::Only(_) => {
                let mut roots = RootCertStore::empty();
                roots.add_parsable_certificates(listed.clone());
                let built = WebPkiServerVerifier::builder_with_provider(Arc::new(roots), provider()).build();
                Others::SignedBy(built.map_err(|_| unusable(&"it holds no certificate"))?)
            }
            Self::OnlyFile(path) => file_verifier(path).map(|_| Others::TrustedBy(path.to_owned()))?,
            Self::Anyone => Others::Accepted,
        };
        Ok(Arc::new(Verifier { listed, others, algorithms: provider().signature_verification_algorithms }))
    }
}

fn file_verifier(path: &Path) -> Result<Arc<dyn ServerCertVerifier>, Error> {
    let pem = opgate_config::read_pem(path).map_err(|error| unusable(&error))?;
    Trust::Only(pem.as_bytes()).verifier()
}

fn unusable(cause: &dyn std::fmt::Display) -> Error {
    Error::General(format!("the CA file is not usable: {cause}"))
}

/// Reading the system's authorities is slow, so the clients that start at about the same time share them.
fn system_verifier() -> Result<Arc<SystemVerifier>, Error> {
    static LAST: Mutex<Option<(Instant, Arc<SystemVerifier>)>> = Mutex::new(None);
    let mut last = LAST.lock().unwrap_or_else(PoisonError::into_inner);
    if let Some((_, verifier)) = last.as_ref().filter(|(read, _)| read.elapsed() < SYSTEM_ROOTS_AGE) {
        return Ok(verifier.clone());
    }
    Ok(last.insert((Instant::now(), Arc::new(SystemVerifier::new(provider())?))).1.clone())
}

#[derive(Debug)]
struct Verifier {
    /// The certificates of the CA file.
    listed: Vec<CertificateDer<'static>>,
    others: Others,
    algorithms: WebPkiSupportedAlgorithms,
}

/// What is asked of a certificate that is not itself in the CA file.
#[derive(Debug)]
enum Others {
    SignedBy(Arc<dyn ServerCertVerifier>),
    TrustedBy(PathBuf),
    Accepted,
}

impl ServerCertVerifier for Verifier {
    fn verify_server_cert(
        &self,
        certificate: &CertificateDer<'_>,
        intermediates: &[CertificateDer<'_>],
        name: &ServerName<'_>,
        ocsp: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, Error> {
        if self.listed.iter().any(|listed| listed[..] == certificate[..]) {
            return pinned::verify(certificate, name, now).map(|()| ServerCertVerified::assertion());
        }
        match &self.others {
            Others::SignedBy(authorities) => {
                authorities.verify_server_cert(certificate, intermediates, name, ocsp, now)
            }
            Others::TrustedBy(path) => {
                file_verifier(path)?.verify_server_cert(certificate, intermediates, name, ocsp, now)
            }
            Others::Accepted => Ok(ServerCertVerified::assertion()),
        }
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        crypto::verify_tls12_signature(message, certificate, signature, &self.algorithms)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        crypto::verify_tls13_signature(message, certificate, signature, &self.algorithms)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.algorithms.supported_schemes()
    }
}

#[cfg(test)]
mod tests {
    use rcgen::{BasicConstraints, Certificate, CertificateParams, DnType, IsCa, KeyPair, date_time_ymd};

    use super::*;

    const IN_2030: u64 = 1_900_000_000;
    const TEN_YEARS: u64 = 315_000_000;

    /// Self-signed, for the common name `db.example`, and valid from 2029 to 2031.
    fn certificate(is_ca: bool, names: &[&str]) -> Certificate {
        let mut params = CertificateParams::new(Vec::from_iter(names.iter().map(|name| name.to_string()))).unwrap();
        params.distinguished_name.push(DnType::CommonName, "db.example");
        params.is_ca = if is_ca { IsCa::Ca(BasicConstraints::Unconstrained) } else { IsCa::NoCa };
        (params.not_before, params.not_after) = (date_time_ymd(2029, 1, 1), date_time_ymd(2031, 1, 1));
        params.self_signed(&KeyPair::generate().unwrap()).unwrap()
    }

    fn is_trusted(listed: &Certificate, shown: &Certificate, host: &str, time: u64) -> bool {
        let (name, now) = (ServerName::try_from(host).unwrap(), UnixTime::since_unix_epoch(Duration::from_secs(time)));
        let verifier = Trust::Only(listed.pem().as_bytes()).verifier().unwrap();
        verifier.verify_server_cert(shown.der(), &[], &name, &[], now).is_ok()
    }

    #[test]
    fn a_servers_own_certificate_is_trusted_for_its_names_and_dates() {
        for is_ca in [false, true] {
            let own = certificate(is_ca, &["hook.example", "10.0.0.7"]);
            assert!(is_trusted(&own, &own, "hook.example", IN_2030) && is_trusted(&own, &own, "10.0.0.7", IN_2030));
            assert!(!is_trusted(&own, &own, "other.example", IN_2030));
            assert!(!is_trusted(&own, &own, "hook.example", IN_2030 - TEN_YEARS));
            assert!(!is_trusted(&own, &own, "hook.example", IN_2030 + TEN_YEARS));
            assert!(!is_trusted(&own, &certificate(is_ca, &["hook.example"]), "hook.example", IN_2030));
        }
    }

    #[test]
    fn the_common_name_counts_only_without_alternative_names() {
        let (bare, named) = (certificate(true, &[]), certificate(true, &["hook.example"]));
        assert!(is_trusted(&bare, &bare, "DB.example", IN_2030));
        assert!(!is_trusted(&bare, &bare, "db.exampl", IN_2030));
        assert!(!is_trusted(&named, &named, "db.example", IN_2030));
    }

    #[test]
    fn a_file_without_certificates_is_refused() {
        let key = KeyPair::generate().unwrap().serialize_pem();
        assert!(Trust::Only(key.as_bytes()).verifier().unwrap_err().to_string().contains("holds no certificate"));
    }
}
