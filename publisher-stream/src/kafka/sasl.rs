//! Logs in with SASL PLAIN (RFC 4616) or SCRAM (RFC 5802).

use std::time::Duration;

use base64::{Engine, engine::general_purpose::STANDARD};
use bytes::Bytes;
use hmac::{Hmac, KeyInit, Mac};
use kafka_protocol::{
    messages::{SaslAuthenticateRequest, SaslAuthenticateResponse, SaslHandshakeRequest},
    protocol::StrBytes,
};
use opgate_bus::{Failure, Fault};
use opgate_config::{Mechanism, Sasl};
use sha2::{Digest, Sha256, Sha512};

use super::connection::Connection;

/// The range that Kafka allows. Fewer would make the password easier to guess, and more would stall the thread.
const ITERATIONS: std::ops::RangeInclusive<u32> = 4096..=16_384;

pub struct Login {
    mechanism: Mechanism,
    username: String,
    password: String,
}

impl Login {
    pub fn resolve(sasl: &Sasl) -> Result<Self, Fault> {
        let [username, password] = [&sasl.username, &sasl.password].map(|text| text.resolve().map_err(Fault::new));
        Ok(Self { mechanism: sasl.mechanism, username: username?, password: password? })
    }

    /// Returns how long the session lasts, if the broker limits that.
    pub async fn authenticate(&self, connection: &mut Connection) -> Result<Option<Duration>, Failure> {
        let name = match self.mechanism {
            Mechanism::Plain => "PLAIN",
            Mechanism::ScramSha256 => "SCRAM-SHA-256",
            Mechanism::ScramSha512 => "SCRAM-SHA-512",
        };
        let request = SaslHandshakeRequest::default().with_mechanism(StrBytes::from_static_str(name));
        let handshake = connection.call(&request).await?;
        if handshake.error_code != 0 {
            let fix = match Vec::from_iter(handshake.mechanisms.iter().map(StrBytes::as_str)).join(", ") {
                offered if offered.is_empty() => "remove `sasl`, or use a port that has it".to_owned(),
                offered => format!("set `sasl.mechanism` to one that it offers: {}", offered.to_lowercase()),
            };
            return Err(Failure::Denied(Fault::new(format!("Kafka does not accept a login with {name}")).fix(fix)));
        }
        let last = match self.mechanism {
            Mechanism::Plain => step(connection, format!("\0{}\0{}", self.username, self.password)).await?,
            Mechanism::ScramSha256 | Mechanism::ScramSha512 => self.scram(connection).await?,
        };
        Ok(u64::try_from(last.session_lifetime_ms).ok().filter(|ms| *ms > 0).map(Duration::from_millis))
    }

    async fn scram(&self, connection: &mut Connection) -> Result<SaslAuthenticateResponse, Failure> {
        let impostor = || {
            let fault = Fault::new("the broker did not prove that it knows the password");
            Failure::Denied(fault.fix("check that `brokers` leads to your cluster"))
        };
        let mut random = [0; 24];
        getrandom::fill(&mut random).map_err(Fault::new)?;
        let nonce: String = random.iter().map(|byte| format!("{byte:02x}")).collect();
        let challenge = step(connection, format!("n,,{}", self.first_message(&nonce))).await?.auth_bytes;
        let (proof, expected) = self.answer(&nonce, &String::from_utf8_lossy(&challenge)).ok_or_else(impostor)?;
        let last = step(connection, proof).await?;
        let signature = last.auth_bytes.split(|byte| *byte == b',').next();
        if signature == Some(expected.as_bytes()) { Ok(last) } else { Err(impostor()) }
    }

    fn first_message(&self, nonce: &str) -> String {
        format!("n={},r={nonce}", self.username.replace('=', "=3D").replace(',', "=2C"))
    }

    /// The client's last message, and the one that the broker must answer with. None if the challenge is not valid.
    fn answer(&self, nonce: &str, challenge: &str) -> Option<(String, String)> {
        let field = |name: &str| challenge.split(',').find_map(|field| field.strip_prefix(name));
        let both_nonces = field("r=").filter(|both| both.starts_with(nonce))?;
        let salt = STANDARD.decode(field("s=")?).ok()?;
        let iterations = field("i=")?.parse().ok().filter(|count| ITERATIONS.contains(count))?;

        let password = self.password.as_bytes();
        let mut block = self.hmac(password, &[salt.as_slice(), &1_u32.to_be_bytes()].concat());
        let mut salted = block.clone();
        for _ in 1..iterations {
            block = self.hmac(password, &block);
            xor(&mut salted, &block);
        }
        let unproven = format!("c=biws,r={both_nonces}");
        let signed = format!("{},{challenge},{unproven}", self.first_message(nonce));
        let mut proof = self.hmac(&salted, b"Client Key");
        let signature = self.hmac(&self.hash(&proof), signed.as_bytes());
        xor(&mut proof, &signature);
        let expected = self.hmac(&self.hmac(&salted, b"Server Key"), signed.as_bytes());
        Some((format!("{unproven},p={}", STANDARD.encode(proof)), format!("v={}", STANDARD.encode(expected))))
    }

    fn hash(&self, data: &[u8]) -> Vec<u8> {
        if self.mechanism == Mechanism::ScramSha512 {
            Sha512::digest(data).to_vec()
        } else {
            Sha256::digest(data).to_vec()
        }
    }

    fn hmac(&self, key: &[u8], data: &[u8]) -> Vec<u8> {
        fn with<M: Mac + KeyInit>(key: &[u8], data: &[u8]) -> Vec<u8> {
            let mac = <M as KeyInit>::new_from_slice(key).expect("HMAC takes a key of any length");
            mac.chain_update(data).finalize().into_bytes().to_vec()
        }
        if self.mechanism == Mechanism::ScramSha512 {
            with::<Hmac<Sha512>>(key, data)
        } else {
            with::<Hmac<Sha256>>(key, data)
        }
    }
}

/// The broker's own message is left out, since it may quote the user's name.
async fn step(connection: &mut Connection, message: String) -> Result<SaslAuthenticateResponse, Failure> {
    let response = connection.call(&SaslAuthenticateRequest::default().with_auth_bytes(Bytes::from(message))).await?;
    if response.error_code != 0 {
        let fix = "check `sasl.username`, `sasl.password` and `sasl.mechanism`";
        return Err(Failure::Denied(Fault::new("Kafka refused the login").fix(fix)));
    }
    Ok(response)
}

fn xor(into: &mut [u8], with: &[u8]) {
    into.iter_mut().zip(with).for_each(|(byte, other)| *byte ^= other);
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn scram_gives_the_example_of_rfc_7677_and_refuses_a_weak_or_foreign_challenge() {
        let login = Login { mechanism: Mechanism::ScramSha256, username: "user".into(), password: "pencil".into() };
        let (nonce, both) = ("rOprNGfwEbeRWgbNEkqO", "rOprNGfwEbeRWgbNEkqO%hvYDpWUa2RaTCAfuxFIlj)hNlF$k0");
        let challenge = format!("r={both},s=W22ZaJ0SNY7soEsUEjb6gQ==,i=4096");
        let (proof, expected) = login.answer(nonce, &challenge).unwrap();
        assert_eq!(proof, format!("c=biws,r={both},p=dHzbZapWIk4jUhN+Ute9ytag9zjfMHgsqmmiz7AndVQ="));
        assert_eq!(expected, "v=6rriTRBi23WpRR/wtup+mMhUZUn/dB5nLTJRsjl95G4=");
        assert_eq!(login.answer(nonce, &challenge.replace("4096", "1")), None);
        assert_eq!(login.answer("another", &challenge), None);
    }
}
