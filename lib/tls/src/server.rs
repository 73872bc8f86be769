//! The certificate that control serves. Its files are read for each connection, so a renewal needs no restart.

use std::{
    fmt, fs,
    path::{Path, PathBuf},
    sync::{Arc, Mutex, PoisonError},
};

use opgate_fault::Fault;
use rustls::{
    ServerConfig,
    pki_types::{CertificateDer, PrivateKeyDer, pem::PemObject},
    server::{ClientHello, ResolvesServerCert},
    sign::CertifiedKey,
};

use crate::provider;

/// For HTTP/2 and HTTP/1.1. The two paths may name the same file.
pub fn server_config(chain: &Path, key: &Path) -> Result<ServerConfig, Fault> {
    let files = Files { chain: chain.to_owned(), key: key.to_owned() };
    let contents = files.read();
    let last = Mutex::new(Last { usable: files.parse(&contents)?, contents });
    let builder = ServerConfig::builder_with_provider(provider()).with_safe_default_protocol_versions();
    let mut config =
        builder.map_err(Fault::new)?.with_no_client_auth().with_cert_resolver(Arc::new(Resolver { files, last }));
    config.alpn_protocols = vec![b"h2".to_vec(), b"http/1.1".to_vec()];
    Ok(config)
}

#[derive(Debug)]
struct Files {
    chain: PathBuf,
    key: PathBuf,
}

/// The chain and the key, as PEM.
type Contents = Result<(Vec<u8>, Vec<u8>), Fault>;

impl Files {
    fn read(&self) -> Contents {
        let read = |flag: &str, path: &Path| {
            // A key may be given in place of its file.
            let shown = Some(path.to_string_lossy()).filter(|path| !path.contains("-----BEGIN "));
            let shown = shown.unwrap_or("(not a path)".into());
            fs::read(path).map_err(|error| {
                Fault::new(format!("cannot read {flag} {shown}: {error}")).fix("give the path of a PEM file")
            })
        };
        Ok((read("--tls-cert", &self.chain)?, read("--tls-key", &self.key)?))
    }

    fn parse(&self, contents: &Contents) -> Result<Arc<CertifiedKey>, Fault> {
        let (chain, key) = contents.as_ref().map_err(Fault::clone)?;
        let chain = CertificateDer::pem_slice_iter(chain).collect::<Result<Vec<_>, _>>().unwrap_or_default();
        if chain.is_empty() {
            let cause = format!("--tls-cert {} holds no certificate", self.chain.display());
            return Err(Fault::new(cause).fix("give a PEM file with `BEGIN CERTIFICATE`"));
        }
        let key = PrivateKeyDer::from_pem_slice(key).map_err(|_| {
            Fault::new(format!("--tls-key {} holds no private key", self.key.display()))
                .fix("give a PEM file whose key is not encrypted")
        })?;
        CertifiedKey::from_der(chain, key, &provider()).map(Arc::new).map_err(|error| {
            Fault::new(format!("--tls-cert and --tls-key cannot be used together: {error}"))
                .fix("put the server's own certificate first in --tls-cert, and give its key")
        })
    }
}

struct Resolver {
    files: Files,
    last: Mutex<Last>,
}

struct Last {
    contents: Contents,
    /// From earlier contents, if these are not usable. That is so while one file is renewed and the other is not yet.
    usable: Arc<CertifiedKey>,
}

impl ResolvesServerCert for Resolver {
    fn resolve(&self, _: ClientHello<'_>) -> Option<Arc<CertifiedKey>> {
        let mut last = self.last.lock().unwrap_or_else(PoisonError::into_inner);
        let contents = self.files.read();
        if contents != last.contents {
            match self.files.parse(&contents) {
                Ok(renewed) => {
                    tracing::info!("serving the new certificate in {}", self.files.chain.display());
                    last.usable = renewed;
                }
                Err(fault) => tracing::warn!("still serving the earlier certificate: {fault}"),
            }
            last.contents = contents;
        }
        Some(last.usable.clone())
    }
}

/// Leaves out the key.
impl fmt::Debug for Resolver {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Debug::fmt(&self.files, f)
    }
}
