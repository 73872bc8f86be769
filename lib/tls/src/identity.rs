//! A certificate of our own and its key. Their files are read for each connection, so a renewal needs no restart.

use std::{
    fmt,
    path::{Path, PathBuf},
    sync::{Arc, Mutex, PoisonError},
};

use opgate_fault::Fault;
use rustls::{
    SignatureScheme,
    client::ResolvesClientCert,
    pki_types::{CertificateDer, PrivateKeyDer, pem::PemObject},
    server::{ClientHello, ResolvesServerCert},
    sign::CertifiedKey,
};

use crate::provider;

pub struct Identity {
    files: Files,
    last: Mutex<Last>,
}

struct Last {
    contents: Contents,
    /// From earlier contents, if these are not usable. That is so while one file is renewed and the other is not yet.
    usable: Arc<CertifiedKey>,
}

impl Identity {
    /// The two paths may name the same file. `flags` are their names in messages.
    pub fn read(chain: &Path, key: &Path, flags: [&'static str; 2]) -> Result<Self, Fault> {
        let files = Files { chain: chain.to_owned(), key: key.to_owned(), flags };
        let contents = files.read();
        let last = Mutex::new(Last { usable: files.parse(&contents)?, contents });
        Ok(Self { files, last })
    }

    fn current(&self) -> Arc<CertifiedKey> {
        let mut last = self.last.lock().unwrap_or_else(PoisonError::into_inner);
        let contents = self.files.read();
        if contents != last.contents {
            match self.files.parse(&contents) {
                Ok(renewed) => {
                    tracing::info!("using the new certificate in {}", self.files.chain.display());
                    last.usable = renewed;
                }
                Err(fault) => tracing::warn!("still using the earlier certificate: {fault}"),
            }
            last.contents = contents;
        }
        last.usable.clone()
    }
}

impl ResolvesServerCert for Identity {
    fn resolve(&self, _: ClientHello<'_>) -> Option<Arc<CertifiedKey>> {
        Some(self.current())
    }
}

impl ResolvesClientCert for Identity {
    fn resolve(&self, _: &[&[u8]], _: &[SignatureScheme]) -> Option<Arc<CertifiedKey>> {
        Some(self.current())
    }

    fn has_certs(&self) -> bool {
        true
    }
}

/// Leaves out the key.
impl fmt::Debug for Identity {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Debug::fmt(&self.files, f)
    }
}

#[derive(Debug)]
struct Files {
    chain: PathBuf,
    key: PathBuf,
    flags: [&'static str; 2],
}

/// The chain and the key, as PEM.
type Contents = Result<(Vec<u8>, Vec<u8>), Fault>;

impl Files {
    fn read(&self) -> Contents {
        let read = |flag: &str, path: &Path| {
            // A key may be given in place of its file.
            let shown = Some(path.to_string_lossy()).filter(|path| !path.contains("-----BEGIN "));
            let shown = shown.unwrap_or("(not a path)".into());
            opgate_config::read_pem(path).map(String::into_bytes).map_err(|error| {
                Fault::new(format!("cannot read {flag} {shown}: {error}")).fix("give the path of a PEM file")
            })
        };
        Ok((read(self.flags[0], &self.chain)?, read(self.flags[1], &self.key)?))
    }

    fn parse(&self, contents: &Contents) -> Result<Arc<CertifiedKey>, Fault> {
        let [chain_flag, key_flag] = self.flags;
        let (chain, key) = contents.as_ref().map_err(Fault::clone)?;
        let chain = CertificateDer::pem_slice_iter(chain).collect::<Result<Vec<_>, _>>().unwrap_or_default();
        if chain.is_empty() {
            let cause = format!("{chain_flag} {} holds no certificate", self.chain.display());
            return Err(Fault::new(cause).fix("give a PEM file with `BEGIN CERTIFICATE`"));
        }
        let key = PrivateKeyDer::from_pem_slice(key).map_err(|_| {
            Fault::new(format!("{key_flag} {} holds no private key", self.key.display()))
                .fix("give a PEM file whose key is not encrypted")
        })?;
        CertifiedKey::from_der(chain, key, &provider()).map(Arc::new).map_err(|error| {
            Fault::new(format!("{chain_flag} and {key_flag} cannot be used together: {error}"))
                .fix(format!("put the certificate before any intermediates in {chain_flag}, and give its key"))
        })
    }
}
