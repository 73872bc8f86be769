//! The connection to control, which every command that calls it shares.

use std::{error::Error, path::PathBuf, time::Duration};

use anyhow::anyhow;
use opgate_config::EnvString;
use opgate_proto::v1::control_client::ControlClient;
use opgate_service::Usage;
use opgate_tls::Trust;
use serde::Serialize;
use tonic::{
    Code, Request, Status,
    metadata::AsciiMetadataValue,
    service::{Interceptor, interceptor::InterceptedService},
    transport::{Channel, ClientTlsConfig, Endpoint},
};

pub type Client = ControlClient<InterceptedService<Channel, Token>>;

#[derive(clap::Args)]
pub struct ClientFlags {
    /// Control's address, or its https:// URL. The token comes from OPGATE_TOKEN, or else OPGATE_READ_TOKEN
    #[arg(
        long,
        env = "OPGATE_SERVER",
        hide_env_values = true,
        default_value = "127.0.0.1:7400",
        value_name = "ADDR",
        global = true
    )]
    pub server: String,
    /// Use TLS, and trust only this PEM file: control's own certificate, or the authority that signed it
    #[arg(long, env = "OPGATE_SERVER_CA", value_name = "FILE", global = true)]
    server_ca: Option<PathBuf>,
    /// Print JSON, for programs
    #[arg(long, global = true)]
    pub json: bool,
}

impl ClientFlags {
    pub async fn connect(&self) -> anyhow::Result<Client> {
        let server = &self.server;
        let scheme = if self.server_ca.is_some() { "https" } else { "http" };
        let url = if server.contains("://") { server.clone() } else { format!("{scheme}://{server}") };
        let endpoint = Endpoint::from_shared(url).map_err(|_| Usage::new("write --server as host:port"))?;
        let mut endpoint =
            endpoint.connect_timeout(Duration::from_secs(5)).http2_keep_alive_interval(Duration::from_secs(10));
        if endpoint.uri().scheme_str() == Some("https") {
            endpoint = self.with_tls(endpoint)?;
        } else if self.server_ca.is_some() {
            return Err(Usage::new("--server-ca needs TLS; write --server with https://").into());
        }
        let token = Token::from_env()?;
        let channel = endpoint.connect().await.map_err(|error| {
            let cause = anyhow::Error::from(error).root_cause().to_string();
            let server = EnvString::new(server).origin();
            let fix = if cause.contains("certificate") {
                "give its certificate or its authority with --server-ca, and use a name that the certificate lists"
            } else if cause.contains("corrupt message") {
                "it does not serve TLS: start it with --tls-cert, or leave out https:// and --server-ca"
            } else {
                "start `opgate run`, or give its address with --server"
            };
            anyhow!("cannot reach Opgate at {server}: {cause}; {fix}")
        })?;
        Ok(ControlClient::with_interceptor(channel, token).max_decoding_message_size(usize::MAX))
    }

    fn with_tls(&self, endpoint: Endpoint) -> anyhow::Result<Endpoint> {
        let verifier = match &self.server_ca {
            None => Trust::System.verifier()?,
            Some(file) => {
                let unusable =
                    |cause: String| Usage::new(format!("cannot use --server-ca {}: {cause}", file.display()));
                let pem = opgate_config::read_pem(file).map_err(|error| unusable(error.to_string()))?;
                Trust::Only(pem.as_bytes())
                    .verifier()
                    .map_err(|_| unusable("it holds no PEM certificate".to_owned()))?
            }
        };
        Ok(endpoint.tls_config_with_verifier(ClientTlsConfig::new(), verifier)?)
    }

    /// Prints a reply as one line of JSON, or as `text`.
    pub fn print(&self, reply: &impl Serialize, text: &str) -> anyhow::Result<()> {
        let line = if self.json { serde_json::to_string(reply)? } else { text.trim_end().to_owned() };
        crate::print(&format!("{line}\n"))
    }
}

/// Converts the status of a failed call into the command's error.
pub fn refused(status: Status) -> anyhow::Error {
    match status.code() {
        // Only a failure of the connection has a source. An answer from control has none.
        _ if status.source().is_some() => anyhow!(
            "no answer from Opgate: {}; check that it is running, and that --server is its address",
            status.message()
        ),
        Code::InvalidArgument => Usage::new(status.message()).into(),
        _ => anyhow!("{}", status.message()),
    }
}

#[derive(Clone)]
pub struct Token(Option<AsciiMetadataValue>);

impl Token {
    fn from_env() -> Result<Self, Usage> {
        let read =
            |name: &'static str| Some((name, std::env::var(name).ok().filter(|token| !token.trim().is_empty())?));
        let Some((name, token)) = read("OPGATE_TOKEN").or_else(|| read("OPGATE_READ_TOKEN")) else {
            return Ok(Self(None));
        };
        let header = format!("Bearer {}", token.trim()).parse();
        header.map(|header| Self(Some(header))).map_err(|_| Usage::new(format!("{name} may hold only printable ASCII")))
    }
}

impl Interceptor for Token {
    fn call(&mut self, mut request: Request<()>) -> Result<Request<()>, Status> {
        if let Some(header) = &self.0 {
            request.metadata_mut().insert("authorization", header.clone());
        }
        Ok(request)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_failed_connection_points_at_the_address() {
        let failed = Status::from_error(Box::new(std::io::Error::other("http2 error")));
        assert!(refused(failed).to_string().contains("http2 error; check that it is running, and that --server"));
        assert_eq!(refused(Status::not_found("there is no route `a`")).to_string(), "there is no route `a`");
    }
}
