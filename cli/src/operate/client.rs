//! The connection to control, which every command that calls it shares.

use std::time::Duration;

use anyhow::anyhow;
use opgate_config::EnvString;
use opgate_proto::v1::control_client::ControlClient;
use opgate_service::Usage;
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
    /// Control's address, or an https:// URL in front of it. The token comes from OPGATE_TOKEN
    #[arg(
        long,
        env = "OPGATE_SERVER",
        hide_env_values = true,
        default_value = "127.0.0.1:7400",
        value_name = "ADDR",
        global = true
    )]
    pub server: String,
    /// Print JSON, for programs
    #[arg(long, global = true)]
    pub json: bool,
}

impl ClientFlags {
    pub async fn connect(&self) -> anyhow::Result<Client> {
        let server = &self.server;
        let url = if server.contains("://") { server.clone() } else { format!("http://{server}") };
        let endpoint = Endpoint::from_shared(url).map_err(|_| Usage::new("write --server as host:port"))?;
        let mut endpoint =
            endpoint.connect_timeout(Duration::from_secs(5)).http2_keep_alive_interval(Duration::from_secs(10));
        if server.starts_with("https://") {
            endpoint = endpoint.tls_config(ClientTlsConfig::new().with_native_roots())?;
        }
        let token = Token::from_env()?;
        let channel = endpoint.connect().await.map_err(|error| {
            let cause = anyhow::Error::from(error).root_cause().to_string();
            let server = EnvString::new(server).origin();
            anyhow!("cannot reach Opgate at {server}: {cause}; start `opgate run`, or give its address with --server")
        })?;
        Ok(ControlClient::with_interceptor(channel, token).max_decoding_message_size(usize::MAX))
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
        Code::InvalidArgument => Usage::new(status.message()).into(),
        _ => anyhow!("{}", status.message()),
    }
}

#[derive(Clone)]
pub struct Token(Option<AsciiMetadataValue>);

impl Token {
    fn from_env() -> Result<Self, Usage> {
        let token = std::env::var("OPGATE_TOKEN").ok().filter(|token| !token.trim().is_empty());
        let header = token.map(|token| format!("Bearer {}", token.trim()).parse()).transpose();
        header.map(Self).map_err(|_| Usage::new("OPGATE_TOKEN may hold only printable ASCII"))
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
