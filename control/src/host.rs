//! Starts control, on its own or beside the stages of `opgate run`.

use std::{
    convert::Infallible,
    path::{Path, PathBuf},
    process::ExitCode,
    sync::{Arc, OnceLock},
    time::Duration,
};

use axum::Router;
use futures::{
    FutureExt, TryFutureExt,
    future::{LocalBoxFuture, OptionFuture, join, try_join},
};
use opgate_bus::{Bus, EmptyStreams, Serving, aligned};
use opgate_proto::v1::{self, control_server::ControlServer};
use opgate_service::{Readiness, Server, Usage};

use crate::{Control, apply::ConfigFile, console, guard::Guard, json, read_config, statistics, status::Gauges};

const HOUSEKEEPING: Duration = Duration::from_secs(5);

#[derive(clap::Args)]
pub struct ControlFlags {
    /// Where to serve the API, the console, health and metrics. Beyond loopback it needs OPGATE_TOKEN
    #[arg(long, env = "OPGATE_LISTEN", default_value = "127.0.0.1:7400", value_name = "ADDR")]
    listen: String,
    /// Serve TLS with this certificate chain, as PEM. A renewed file is used without a restart
    #[arg(long, env = "OPGATE_TLS_CERT", value_name = "FILE", requires = "tls_key")]
    tls_cert: Option<PathBuf>,
    /// The private key of --tls-cert, as PEM
    #[arg(long, env = "OPGATE_TLS_KEY", hide_env_values = true, value_name = "FILE", requires = "tls_cert")]
    tls_key: Option<PathBuf>,
    /// A second token, which sees status and statistics but no documents, and changes nothing. Needs OPGATE_TOKEN
    #[arg(long, env = "OPGATE_READ_TOKEN", hide_env_values = true, value_name = "TOKEN")]
    read_token: Option<String>,
    /// Let the config file drop the events that removed sinks still hold
    #[arg(long, env = "OPGATE_FORCE", value_parser = clap::builder::BoolishValueParser::new())]
    force: bool,
}

pub struct Host {
    server: Server,
    guard: Guard,
    file: Option<ConfigFile>,
}

impl Host {
    /// Checks all that can be checked without the bus.
    pub async fn prepare(flags: &ControlFlags, config: Option<&Path>) -> anyhow::Result<Self> {
        let file = config.map(read_config).transpose()?.map(|(bundle, _)| ConfigFile::new(bundle, flags.force));
        let token = std::env::var("OPGATE_TOKEN").unwrap_or_default();
        let guard = Guard::new(&token, flags.read_token.as_deref().unwrap_or_default()).map_err(Usage::new)?;
        let mut server = Server::bind(&flags.listen).await?;
        if let (Some(chain), Some(key)) = (&flags.tls_cert, &flags.tls_key) {
            server = server.with_tls(opgate_tls::server_config(chain, key).map_err(Usage::new)?);
        }
        if !guard.has_token() && !server.address().ip().is_loopback() {
            let help = "set OPGATE_TOKEN to a long random text, or listen on 127.0.0.1";
            return Err(Usage::new(format!("{} is open to other machines: {help}", flags.listen)).into());
        }
        Ok(Self { server, guard, file })
    }

    /// For a NATS server that no other process can be using, so that a start need not look for other replicas.
    pub fn alone(mut self) -> Self {
        self.file.iter_mut().for_each(|file| file.is_alone = true);
        self
    }

    /// Serves until `stages` ends, which it must do on shutdown. It starts only once the config file is stored.
    pub fn serve(self, bus: &Bus, stages: Serving) -> LocalBoxFuture<'_, anyhow::Result<ExitCode>> {
        Box::pin(self.run(bus, stages))
    }

    async fn run(self, bus: &Bus, stages: Serving) -> anyhow::Result<ExitCode> {
        let control = Control { bus: bus.clone(), turn: Arc::default(), fill_rates: Arc::default() };
        let stored = Arc::new(OnceLock::new());
        let (asked, is_stored) = (control.clone(), stored.clone());
        let readiness = Readiness::new(move || {
            let (control, stored) = (asked.clone(), is_stored.get().is_some());
            async move { if stored { control.ready().await } else { Err("the config is not stored yet".into()) } }
        });
        let routes = routes(&control, self.guard)?;
        tracing::info!("the console and the API are at {}", self.server.url());
        let work = async {
            let mut held_back = None;
            if let Some(file) = &self.file {
                let applied = bus.shutdown().run_until_cancelled(control.apply_at_start(file)).await.transpose()?;
                held_back = (applied == Some(false)).then_some(file);
            } else {
                bus.shutdown().run_until_cancelled(control.resolve_at_start()).await;
            }
            stored.get_or_init(|| ());
            let apply_later = OptionFuture::from(held_back.map(|file| control.apply_when_agreed(file)));
            tokio::select! {
                () = opgate_bus::until_stopped(bus, stages) => Ok(ExitCode::SUCCESS),
                (never, _) = join(control.keep_house(), apply_later) => match never {},
                never = control.keep_letters() => match never {},
                never = bus.log_account_warnings() => match never {},
                never = bus.keep_deleting_unused_parts() => match never {},
            }
        };
        // On shutdown the claim is released before the process ends.
        let claim = OptionFuture::from(self.file.as_ref().map(|file| bus.claim_file(file.version.id())));
        let work = try_join(work, claim.map(Ok)).map_ok(|(code, _)| code);
        tokio::select! {
            error = self.server.serve(routes, readiness) => Err(error),
            ended = work => ended,
        }
    }
}

fn routes(control: &Control, guard: Guard) -> anyhow::Result<Router> {
    let grpc = Server::reflection(v1::DESCRIPTORS)?.add_service(ControlServer::new(control.clone()));
    let api = grpc.into_axum_router().merge(json::routes(control.clone())).merge(statistics::routes(control.clone()));
    Ok(guard.around(api).merge(console::routes()))
}

impl Control {
    async fn keep_house(&self) -> Infallible {
        let (mut gauges, mut empty, mut announced) = (Gauges::default(), EmptyStreams::default(), false);
        loop {
            if let Ok(status) = self.status(&mut empty).await {
                gauges.update(&status);
                if status.ready && !std::mem::replace(&mut announced, true) {
                    tracing::info!("ready: every later write will be delivered");
                }
            }
            let is_settled = self.tidy_earlier().await.unwrap_or(true);
            tokio::time::sleep(if announced && is_settled { aligned(HOUSEKEEPING) } else { HOUSEKEEPING / 20 }).await;
        }
    }
}
