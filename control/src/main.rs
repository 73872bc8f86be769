use std::{path::PathBuf, process::ExitCode};

use clap::{CommandFactory, FromArgMatches, Parser};
use opgate_bus::{Bus, ServiceFlags};
use opgate_control::{ControlFlags, Host};

/// Opgate's API and console. Start any number.
#[derive(Parser)]
#[command(name = "opgate-control", version)]
struct Flags {
    /// A config to apply, if it has changed since this flag last applied one
    #[arg(short, long, value_name = "FILE", env = "OPGATE_CONFIG")]
    config: Option<PathBuf>,
    #[command(flatten)]
    control: ControlFlags,
    #[command(flatten)]
    service: ServiceFlags,
}

fn main() -> ExitCode {
    opgate_script::host_workers();
    let command = Flags::command().mut_arg("nats", |nats| nats.required(true));
    let flags = Flags::from_arg_matches(&command.get_matches()).unwrap_or_else(|error| error.exit());
    flags.service.log.install();
    opgate_service::start(flags.service.threads, async {
        let host = Host::prepare(&flags.control, flags.config.as_deref()).await?;
        let bus = Bus::connect(&flags.service.nats, opgate_service::shutdown_signal()?).await?;
        host.serve(&bus, Box::pin(bus.shutdown().clone().cancelled_owned())).await
    })
}
