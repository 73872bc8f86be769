//! Checks a server's certificate that is itself in the CA file. It needs no issuer, but its dates and names must hold.
//!
//! The usual check refuses a server's certificate that is marked `CA:TRUE`, as those of `openssl req -x509` are.

use rustls::{
    CertificateError, Error, RootCertStore,
    client::{verify_server_cert_signed_by_trust_anchor, verify_server_name},
    pki_types::{CertificateDer, ServerName, UnixTime},
    server::ParsedCertificate,
};

/// The DER of the object identifier 2.5.4.3.
const COMMON_NAME: [u8; 5] = [0x06, 0x03, 0x55, 0x04, 0x03];

pub fn verify(certificate: &CertificateDer<'_>, name: &ServerName<'_>, now: UnixTime) -> Result<(), Error> {
    let parsed = ParsedCertificate::try_from(certificate)?;
    // webpki checks the dates first, so an error about the mark or the issuer means that they hold.
    match verify_server_cert_signed_by_trust_anchor(&parsed, &RootCertStore::empty(), &[], now, &[]) {
        Err(Error::InvalidCertificate(CertificateError::UnknownIssuer)) => {}
        Err(Error::InvalidCertificate(CertificateError::Other(other)))
            if matches!(other.0.downcast_ref::<webpki::Error>(), Some(webpki::Error::CaUsedAsEndEntity)) => {}
        checked => checked?,
    }
    match verify_server_name(&parsed, name) {
        // As in OpenSSL, the common name counts if the certificate has no alternative names.
        Err(Error::InvalidCertificate(CertificateError::NotValidForNameContext { presented, .. }))
            if presented.is_empty() && has_common_name(certificate, &name.to_str()) =>
        {
            Ok(())
        }
        checked => checked,
    }
}

fn has_common_name(certificate: &CertificateDer<'_>, host: &str) -> bool {
    let Ok(parsed) = webpki::EndEntityCert::try_from(certificate) else { return false };
    let subject = parsed.subject();
    // A common name has at most 64 characters, so its length takes one byte.
    (0..subject.len()).any(|start| match subject[start..].strip_prefix(&COMMON_NAME) {
        Some([_string_type, length, rest @ ..]) => {
            rest.get(..usize::from(*length)).is_some_and(|text| text.eq_ignore_ascii_case(host.as_bytes()))
        }
        _ => false,
    })
}
