//! Standard Webhooks signatures: HMAC-SHA256 over `id.timestamp.body`.

use base64::prelude::{BASE64_STANDARD, Engine};
use hmac::{Hmac, KeyInit, Mac};
use opgate_config::{EnvString, signing_keys};
use opgate_fault::Fault;
use sha2::Sha256;

pub struct Signer(Vec<Hmac<Sha256>>);

impl Signer {
    /// One of two secrets may be empty, so that `${OLD_SECRET:-}` can stay in a config between rotations.
    pub fn open(secrets: &[EnvString]) -> Result<Option<Self>, Fault> {
        let invalid = || {
            Fault::new("`secret` is not `whsec_` and base64 once its variables are resolved")
                .fix("make one with `echo whsec_$(openssl rand -base64 32)`")
        };
        let mut macs = Vec::new();
        for secret in secrets {
            let secret = secret.resolve().map_err(Fault::new)?;
            for key in signing_keys(&secret).ok_or_else(invalid)? {
                macs.push(Hmac::new_from_slice(&key).map_err(|_| invalid())?);
            }
        }
        match (secrets, macs.is_empty()) {
            ([], _) => Ok(None),
            (_, true) => Err(invalid()),
            (_, false) => Ok(Some(Self(macs))),
        }
    }

    /// The `webhook-signature` header: one signature for each secret.
    pub fn sign(&self, id: &[u8], timestamp: &str, body: &[u8]) -> String {
        let signature = |mac: &Hmac<Sha256>| {
            let signed = [id, b".", timestamp.as_bytes(), b".", body];
            let digest = signed.into_iter().fold(mac.clone(), Mac::chain_update).finalize();
            format!("v1,{}", BASE64_STANDARD.encode(digest.into_bytes()))
        };
        self.0.iter().map(signature).collect::<Vec<_>>().join(" ")
    }
}
