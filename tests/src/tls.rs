//! A private certificate authority, with a certificate for loopback servers and one for clients.

use std::sync::Arc;

use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, DnType, IsCa, KeyPair};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::server::WebPkiClientVerifier;
use tempfile::TempDir;
use tokio_rustls::TlsAcceptor;

/// PEM files in a temporary directory, which lasts as long as any clone.
#[derive(Clone)]
pub struct Authority(Arc<TempDir>);

impl Authority {
    pub fn generate() -> Self {
        let authority = Self(Arc::new(TempDir::new().unwrap()));
        let mut params = named("Opgate test authority");
        params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        let issuer = CertifiedIssuer::self_signed(params, KeyPair::generate().unwrap()).unwrap();
        std::fs::write(authority.ca_file(), issuer.pem()).unwrap();
        for holder in ["server", "client"] {
            let key = KeyPair::generate().unwrap();
            let (certificate, key) = (named(holder).signed_by(&key, &issuer).unwrap().pem(), key.serialize_pem());
            for (extension, text) in [("pem", format!("{certificate}{key}")), ("crt", certificate), ("key", key)] {
                std::fs::write(authority.file(&format!("{holder}.{extension}")), text).unwrap();
            }
        }
        authority
    }

    /// No separate authority: `ca.crt` is `server.crt`, and is marked `CA:TRUE` as those of `openssl req -x509` are.
    pub fn self_signed() -> Self {
        let (own, key) = (Self(Arc::new(TempDir::new().unwrap())), KeyPair::generate().unwrap());
        let mut params = named("server");
        params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        let certificate = params.self_signed(&key).unwrap().pem();
        for (name, text) in
            [("ca.crt", &certificate), ("server.crt", &certificate), ("server.key", &key.serialize_pem())]
        {
            std::fs::write(own.file(name), text).unwrap();
        }
        own
    }

    pub fn ca_file(&self) -> String {
        self.file("ca.crt")
    }

    /// The path of `server.crt`, `server.key`, `server.pem` (both in one), or the same for `client`.
    pub fn file(&self, name: &str) -> String {
        self.0.path().join(name).display().to_string()
    }

    /// The server's side of a handshake. With `mutual` it demands a client certificate from this authority.
    pub fn acceptor(&self, mutual: bool) -> TlsAcceptor {
        let provider = Arc::new(rustls::crypto::aws_lc_rs::default_provider());
        let verifier = if mutual {
            let mut roots = rustls::RootCertStore::empty();
            roots.add(CertificateDer::from_pem_file(self.ca_file()).unwrap()).unwrap();
            WebPkiClientVerifier::builder_with_provider(roots.into(), provider.clone()).build().unwrap()
        } else {
            WebPkiClientVerifier::no_client_auth()
        };
        let chain = vec![CertificateDer::from_pem_file(self.file("server.crt")).unwrap()];
        let key = PrivateKeyDer::from_pem_file(self.file("server.key")).unwrap();
        let builder = rustls::ServerConfig::builder_with_provider(provider).with_safe_default_protocol_versions();
        Arc::new(builder.unwrap().with_client_cert_verifier(verifier).with_single_cert(chain, key).unwrap()).into()
    }
}

fn named(common_name: &str) -> CertificateParams {
    let mut params = CertificateParams::new(["localhost".to_owned(), "127.0.0.1".to_owned()]).unwrap();
    params.distinguished_name.push(DnType::CommonName, common_name);
    params
}
