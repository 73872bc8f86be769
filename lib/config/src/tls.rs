//! The `tls` options that every HTTP client shares.

use std::path::Path;

use crate::{EnvString, ResolveError, read_pem};

/// Paths on the machine of the service that connects. `cert_file` and `key_file` come together or not at all.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Tls {
    pub ca_file: Option<EnvString>,
    pub cert_file: Option<EnvString>,
    pub key_file: Option<EnvString>,
    /// `verify: false`
    pub accepts_any_certificate: bool,
}

/// The files' contents.
#[derive(Default)]
pub struct Pem {
    /// Authorities to trust.
    pub ca: Option<Vec<u8>>,
    /// The client's certificate chain and its private key.
    pub identity: Option<(Vec<u8>, Vec<u8>)>,
}

#[derive(Debug, thiserror::Error)]
pub enum TlsError {
    #[error(transparent)]
    Resolve(#[from] ResolveError),
    #[error("cannot read `tls.{key}` {path}: {cause}; the file must be on the machine of the service that connects")]
    Read { key: &'static str, path: String, cause: std::io::Error },
    #[error("`tls.{key}` {path} is not a PEM file; convert it with `openssl`")]
    NotPem { key: &'static str, path: String },
}

impl Tls {
    pub fn read(&self) -> Result<Pem, TlsError> {
        let identity = read("cert_file", &self.cert_file)?.zip(read("key_file", &self.key_file)?);
        Ok(Pem { ca: read("ca_file", &self.ca_file)?, identity })
    }
}

fn read(key: &'static str, path: &Option<EnvString>) -> Result<Option<Vec<u8>>, TlsError> {
    let Some(text) = path else { return Ok(None) };
    // A key may be given in place of its file.
    let path = if text.written().contains("-----BEGIN ") { "(not a path)" } else { text.written() }.to_owned();
    match read_pem(Path::new(&text.resolve()?)) {
        Ok(pem) if pem.contains("-----BEGIN ") => Ok(Some(pem.into_bytes())),
        Ok(_) => Err(TlsError::NotPem { key, path }),
        Err(cause) => Err(TlsError::Read { key, path, cause }),
    }
}
