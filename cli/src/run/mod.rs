//! `opgate run`: control and every stage in one process.

mod disk;
mod downgrade;
mod lock;
mod nats;
mod once;
mod program;
mod server;

use std::{path::PathBuf, process::ExitCode};

use anyhow::Context;
use nats::PrivateNats;
use opgate_bus::{Bus, NatsFlags, ServiceFlags};
use opgate_config::{ConfigSource, Plan};
use opgate_control::{ControlFlags, Host};
use opgate_service::Usage;
use tokio::task::JoinSet;

#[derive(clap::Args)]
pub struct Flags {
    /// The config. It is applied only if the file has changed since the last start
    #[arg(short, long, value_name = "FILE", env = "OPGATE_CONFIG", default_value = "opgate.yaml")]
    config: PathBuf,
    /// Where the private NATS server keeps queues and checkpoints; unused with --nats
    #[arg(long, value_name = "DIR", env = "OPGATE_DATA_DIR", default_value = "./opgate-data")]
    data_dir: PathBuf,
    /// Exit when the backfills and all earlier changes are delivered; with 1 if there are dead letters
    #[arg(long, env = "OPGATE_ONCE", value_parser = clap::builder::BoolishValueParser::new())]
    once: bool,
    #[command(flatten)]
    control: ControlFlags,
    #[command(flatten)]
    pub service: ServiceFlags,
}

pub async fn run(flags: Flags) -> anyhow::Result<ExitCode> {
    flags.service.log.install();
    // Every stage runs here, so a variable that is not set now never will be.
    ConfigSource::read(&flags.config).and_then(|source| Plan::check_with_variables(&source)).map_err(Usage::new)?;
    let host = Host::prepare(&flags.control, Some(&flags.config)).await?;
    if flags.service.nats.nats.is_some() {
        let bus = Bus::connect(&flags.service.nats, opgate_service::shutdown_signal()?).await?;
        return serve(host, &bus, flags.once).await;
    }
    let mut private = PrivateNats::start(&flags.data_dir).await?;
    let nats = NatsFlags {
        nats: Some(private.url()),
        nats_prefix: flags.service.nats.nats_prefix.clone(),
        ..NatsFlags::default()
    };
    let bus = Bus::connect(&nats, opgate_service::shutdown_signal()?).await?;
    let work = async {
        // We hold the data directory's lock, so the previous owners of the leases are gone. If NATS is not there to
        // free the leases, they expire.
        drop(bus.evict_owners().await);
        serve(host.alone(), &bus, flags.once).await
    };
    let ended = tokio::select! { biased; error = private.keep_alive(&bus) => Err(error), ended = work => ended };
    private.stop().await;
    ended
}

async fn serve(host: Host, bus: &Bus, once: bool) -> anyhow::Result<ExitCode> {
    if !once {
        return host.serve(bus, Box::pin(stages(bus.clone()))).await;
    }
    let ((sender, ended), own) = (tokio::sync::oneshot::channel(), bus.clone());
    let work = async move { drop(sender.send(once::run(&own, stages(own.clone())).await)) };
    let code = host.serve(bus, Box::pin(work)).await?;
    ended.await.context("stopped with work in flight; the next run goes on with it")?.map(|()| code)
}

async fn stages(bus: Bus) {
    let mut stages = JoinSet::new();
    stages.spawn(opgate_tailer::serve(bus.clone()));
    stages.spawn(opgate_router::serve(bus.clone()));
    stages.spawn(opgate_processor::serve(bus.clone()));
    stages.spawn(opgate_publisher_rest::serve(bus.clone()));
    stages.spawn(opgate_publisher_stream::serve(bus.clone()));
    stages.spawn(opgate_publisher_mongo::serve(bus.clone()));
    stages.spawn(opgate_publisher_elastic::serve(bus.clone()));
    stages.spawn(opgate_publisher_stats::serve(bus.clone()));
    stages.join_all().await;
}
