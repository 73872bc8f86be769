//! Starts control, on its own or beside the stages of `opgate run`.

use std::{
    path::Path,
    process::ExitCode,
    sync::{Arc, OnceLock},
    time::Duration,
};

use axum::Router;
use futures::future::LocalBoxFuture;
use opgate_bus::{Bus, Serving};
use opgate_config::Bundle;
use opgate_proto::v1::{self, control_server::ControlServer};
use opgate_service::{Readiness, Server, Usage};
use tonic::Code;

use crate::{Control, console, guard::Guard, json, read_config, statistics};

const HOUSEKEEPING: Duration = Duration::from_secs(5);

#[derive(clap::Args)]
pub struct ControlFlags {
    /// Where to serve the API, the console, health and metrics. Beyond loopback it needs OPGATE_TOKEN
    #[arg(long, env = "OPGATE_LISTEN", default_value = "127.0.0.1:7400", value_name = "ADDR")]
    listen: String,
    /// Let the config file remove queues that still hold events
    #[arg(long, env = "OPGATE_FORCE", value_parser = clap::builder::BoolishValueParser::new())]
    force: bool,
}

pub struct Host {
    server: Server,
    guard: Guard,
    file: Option<Bundle>,
    force: bool,
}

impl Host {
    /// Checks all that can be checked without the bus.
    pub async fn prepare(flags: &ControlFlags, config: Option<&Path>) -> anyhow::Result<Self> {
        let file = config.map(read_config).transpose()?.map(|(bundle, _)| bundle);
        let (server, guard) = (Server::bind(&flags.listen).await?, Guard::from_env());
        if !guard.has_token() && !server.address().ip().is_loopback() {
            let help = "set OPGATE_TOKEN to a long random text, or listen on 127.0.0.1";
            return Err(Usage::new(format!("{} is open to other machines: {help}", flags.listen)).into());
        }
        Ok(Self { server, guard, file, force: flags.force })
    }

    /// Serves until `stages` ends, which it must do on shutdown. It starts only once the config file is stored.
    pub fn serve(self, bus: &Bus, stages: Serving) -> LocalBoxFuture<'_, anyhow::Result<ExitCode>> {
        Box::pin(self.run(bus, stages))
    }

    async fn run(self, bus: &Bus, stages: Serving) -> anyhow::Result<ExitCode> {
        let control = Control { bus: bus.clone(), turn: Arc::default() };
        let stored = Arc::new(OnceLock::new());
        let (asked, is_stored) = (control.clone(), stored.clone());
        let readiness = Readiness::new(move || {
            let (control, stored) = (asked.clone(), is_stored.get().is_some());
            async move { if stored { control.ready().await } else { Err("the config is not stored yet".into()) } }
        });
        let routes = routes(&control, self.guard)?;
        tracing::info!("the console and the API are at http://{}", self.server.address());
        let work = async {
            if let Some(file) = &self.file {
                bus.shutdown().run_until_cancelled(control.store_file(file, self.force)).await.transpose()?;
            }
            stored.get_or_init(|| ());
            tokio::select! {
                () = opgate_bus::until_stopped(bus, stages) => Ok(ExitCode::SUCCESS),
                never = control.keep_house() => never,
            }
        };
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
    /// Waits for NATS for as long as it takes.
    async fn store_file(&self, file: &Bundle, force: bool) -> anyhow::Result<()> {
        let mut said = String::new();
        while let Err(status) = self.apply_file(file, force).await {
            anyhow::ensure!(status.code() == Code::Unavailable, "cannot apply {}: {}", file.name, status.message());
            if said != status.message() {
                said = status.message().to_owned();
                tracing::warn!("cannot apply {} yet: {said}", file.name);
            }
            tokio::time::sleep(Duration::from_millis(250)).await;
        }
        Ok(())
    }

    async fn keep_house(&self) -> ! {
        let (mut gauges, mut announced) = (crate::status::Gauges::default(), false);
        loop {
            if let Ok(status) = self.status().await {
                gauges.update(&status);
                if status.ready && !std::mem::replace(&mut announced, true) {
                    tracing::info!("ready: every later write will be delivered");
                }
            }
            if self.bus.deployed().is_ok_and(|deployed| !deployed.record.draining.is_empty()) {
                drop(self.finish_draining().await);
            }
            tokio::time::sleep(if announced { HOUSEKEEPING } else { HOUSEKEEPING / 20 }).await;
        }
    }
}
