//! The flags that say which NATS to use, and the first connection to it.

use std::{
    path::{Path, PathBuf},
    time::Duration,
};

use async_nats::{ConnectError, ConnectErrorKind, ConnectOptions, Event, ServerAddr, ServerError};
use opgate_tls::{Identity, Trust};
use percent_encoding::percent_decode_str;
use tokio::sync::watch;

use crate::{
    Fault, Prefix, backoff,
    nats::{Nats, failed},
    refusals::LastDenial,
};

#[derive(clap::Args, Clone, Default)]
pub struct NatsFlags {
    /// NATS, as `nats://[user:password@|token@]host:port`; separate a cluster's servers with commas
    #[arg(long, env = "OPGATE_NATS", hide_env_values = true, value_name = "URL")]
    pub nats: Option<String>,
    /// A NATS credentials file
    #[arg(long, env = "OPGATE_NATS_CREDS", value_name = "FILE")]
    pub nats_creds: Option<PathBuf>,
    /// The authority that signed the NATS server's certificate, as PEM
    #[arg(long, env = "OPGATE_NATS_CA", value_name = "FILE")]
    pub nats_ca: Option<PathBuf>,
    /// A client certificate for NATS, as PEM
    #[arg(long, env = "OPGATE_NATS_CERT", value_name = "FILE")]
    pub nats_cert: Option<PathBuf>,
    /// The client certificate's private key, as PEM, unless it is in the same file
    #[arg(long, env = "OPGATE_NATS_KEY", value_name = "FILE", requires = "nats_cert")]
    pub nats_key: Option<PathBuf>,
    /// Keeps this deployment apart from others in the NATS account; give all its processes the same one
    #[arg(long, env = "OPGATE_NATS_PREFIX", value_name = "NAME")]
    pub nats_prefix: Option<Prefix>,
}

impl NatsFlags {
    /// Does not wait for a server that is down, so that services can start in any order.
    pub(crate) async fn connect(&self, name: &str) -> Result<Nats, Fault> {
        let (servers, denial) = (self.servers()?, LastDenial::default());
        let (connection, mut announced) = watch::channel(());
        // With `retry_on_initial_connect` the client would hide refused credentials, so try once without it.
        let client = match self.options(&servers, name, &connection, &denial)?.connect(&servers).await {
            // The client reports its first connection late, and a request in flight would mistake it for a disconnect.
            Ok(client) => announced.changed().await.map(|()| client).map_err(failed)?,
            Err(error) => {
                if let Some(fault) = self.lasting_fault(&error) {
                    return Err(fault);
                }
                tracing::warn!("waiting for NATS: {error}");
                let patient = self.options(&servers, name, &connection, &denial)?.retry_on_initial_connect();
                patient.connect(&servers).await.map_err(failed)?
            }
        };
        Ok(Nats::new(client, self.prefix(), connection.subscribe(), denial))
    }

    fn prefix(&self) -> Prefix {
        self.nats_prefix.clone().unwrap_or_default()
    }

    /// None if waiting for the server may help.
    fn lasting_fault(&self, error: &ConnectError) -> Option<Fault> {
        let fault = Fault::new(format!("NATS: {error}"));
        // In TLS 1.3 the server judges the client's certificate after the handshake, so a refusal is an error of I/O.
        let alerts = ["alert: BadCertificate", "alert: Certificate", "alert: UnknownCA"];
        if alerts.iter().any(|alert| fault.cause().contains(alert)) {
            return Some(fault.fix(match self.nats_cert {
                Some(_) => "the server refused --nats-cert: use a current certificate from an authority that it trusts",
                None => "the server requires a client certificate: give it with --nats-cert and --nats-key",
            }));
        }
        match error.kind() {
            ConnectErrorKind::Io | ConnectErrorKind::Dns | ConnectErrorKind::TimedOut => None,
            ConnectErrorKind::Tls => Some(fault.fix("check --nats-ca, --nats-cert and --nats-key")),
            _ => Some(fault.fix("check --nats, --nats-creds and --nats-ca")),
        }
    }

    fn servers(&self) -> Result<Vec<ServerAddr>, Fault> {
        let urls = self.nats.as_deref().unwrap_or_default().split(',');
        let servers: Result<_, _> = urls.map(|url| url.trim().parse()).collect();
        servers.map_err(|_| Fault::new("--nats is not a NATS URL").fix("write it as nats://host:4222"))
    }

    fn options(
        &self,
        servers: &[ServerAddr],
        name: &str,
        connection: &watch::Sender<()>,
        denial: &LastDenial,
    ) -> Result<ConnectOptions, Fault> {
        let (connection, denial) = (connection.clone(), denial.clone());
        let mut options = ConnectOptions::new()
            .name(name)
            .custom_inbox_prefix(self.prefix().inbox())
            .ping_interval(Duration::from_secs(1))
            .connection_timeout(Duration::from_secs(2))
            .reconnect_delay_callback(|attempts| backoff::after(attempts as u32, Duration::from_millis(500)))
            .event_callback(move |event| {
                match &event {
                    Event::Connected | Event::Disconnected => {
                        tracing::debug!("NATS: {event}");
                        connection.send_replace(());
                    }
                    Event::ServerError(ServerError::Other(text)) => denial.record(text),
                    _ => {}
                }
                async {}
            });
        let decoded = |text| percent_decode_str(text).decode_utf8_lossy().into_owned();
        match servers.iter().find_map(|server| Some((server.username()?, server.password()))) {
            Some((user, Some(password))) => options = options.user_and_password(decoded(user), decoded(password)),
            Some((token, None)) => options = options.token(decoded(token)),
            None => {}
        }
        let options = self.with_tls(options)?;
        let Some(file) = &self.nats_creds else { return Ok(options) };
        let options = opgate_config::read_pem(file).and_then(|text| options.credentials(&text));
        options.map_err(|error| Fault::new(format!("cannot read --nats-creds {}: {error}", file.display())))
    }

    /// Every file is read again at each connection, so a renewed certificate needs no restart.
    fn with_tls(&self, mut options: ConnectOptions) -> Result<ConnectOptions, Fault> {
        let mut identity = None;
        if let Some(certificate) = &self.nats_cert {
            let key = self.nats_key.as_ref().unwrap_or(certificate);
            check_pem(certificate, "CERTIFICATE", "give the client certificate with --nats-cert")?;
            check_pem(key, "PRIVATE KEY", "give the certificate's key, unencrypted, with --nats-key")?;
            identity = Some(Identity::read(certificate, key, ["--nats-cert", "--nats-key"])?);
            options = options.add_client_certificate(certificate.clone(), key.clone()).require_tls(true);
        }
        let Some(ca) = &self.nats_ca else { return Ok(options) };
        let fix = "give the server's certificate, or that of its authority, with --nats-ca";
        check_pem(ca, "CERTIFICATE", fix)?;
        let options = options.require_tls(true);
        // Given a config of ours, the client still loads the system's authorities, and fails if one is unreadable.
        if let Some(error) = rustls_native_certs::load_native_certs().errors.first() {
            tracing::warn!(
                "a NATS server's certificate that is marked `CA:TRUE` will be refused, because the system's \
                 authorities cannot be read: {error}"
            );
            return Ok(options.add_root_certificates(ca.clone()));
        }
        let config = opgate_tls::client_config(Trust::OnlyFile(ca), identity);
        Ok(options.tls_client_config(config.map_err(|error| Fault::new(error).fix(fix))?))
    }
}

/// Finds a wrong file at once, even while the server is down. A key that is given as its path is not quoted.
fn check_pem(file: &Path, label: &str, fix: &str) -> Result<(), Fault> {
    if file.to_string_lossy().contains("-----BEGIN ") {
        return Err(Fault::new("a NATS flag holds PEM text in place of a file's path").fix(fix));
    }
    let unreadable = |error| Fault::new(format!("cannot read {}: {error}", file.display())).fix(fix);
    let text = opgate_config::read_pem(file).map_err(unreadable)?;
    if text.contains(&format!("{label}-----")) && !text.contains(&format!("ENCRYPTED {label}")) {
        return Ok(());
    }
    Err(Fault::new(format!("{} holds no usable {} in PEM", file.display(), label.to_lowercase())).fix(fix))
}
