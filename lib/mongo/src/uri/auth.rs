//! What each authentication mechanism needs of a connection string.

use mongodb::options::{AuthMechanism, Credential};

use super::{bad_option, oidc::TokenSource, parts::Uri};
use crate::Result;

const MECHANISMS: [&str; 6] = ["SCRAM-SHA-256", "SCRAM-SHA-1", "PLAIN", "MONGODB-X509", "MONGODB-AWS", "MONGODB-OIDC"];

/// For OIDC, also says where tokens come from.
pub(super) fn adapt(uri: &mut Uri) -> Result<Option<TokenSource>> {
    let Some(written) = uri.remove("authMechanism").map(|name| name.to_ascii_uppercase()) else { return Ok(None) };
    if written == "DEFAULT" {
        return Ok(None);
    }
    let is_meant = |name: &&str| *name == written || name.strip_prefix("MONGODB-") == Some(written.as_str());
    let Some(mechanism) = MECHANISMS.into_iter().find(is_meant) else {
        let reason = match written.as_str() {
            "GSSAPI" => "Opgate has no Kerberos (GSSAPI)",
            _ => "Opgate has no such mechanism",
        };
        return Err(bad_option("authMechanism", reason, format!("use one of {}", MECHANISMS.join(", "))));
    };
    if mechanism.starts_with("MONGODB-") {
        // No other source is valid. Unless it is given, the driver takes `admin` from Atlas's record in DNS.
        uri.set("authSource", "$external");
    }
    uri.set("authMechanism", mechanism);
    match mechanism {
        "MONGODB-X509" if uri.get("tlsCertificateKeyFile").is_none() => Err(bad_option(
            "authMechanism",
            "MONGODB-X509 needs a client certificate",
            "add `tls=true&tlsCertificateKeyFile=/path/to/client.pem`, a file with the certificate and its key",
        )),
        "MONGODB-OIDC" => TokenSource::parse(&uri.remove("authMechanismProperties").unwrap_or_default()).map(Some),
        _ => Ok(None),
    }
}

pub(super) fn complete(credential: &mut Credential, tokens: Option<TokenSource>) {
    if let Some(tokens) = tokens {
        credential.oidc_callback = tokens.into_callback(credential.username.clone());
    }
    if credential.mechanism == Some(AuthMechanism::MongoDbX509) {
        // The server takes the name from the certificate. The driver would send it as `username`, which is no field of
        // `authenticate`.
        credential.username = None;
    }
}
