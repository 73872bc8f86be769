//! `opgate service`: `opgate run` as a Windows service.

#[cfg(any(windows, test))]
mod environment;
#[cfg(windows)]
pub mod host;
#[cfg(windows)]
mod log;
#[cfg(windows)]
mod manage;
#[cfg(windows)]
mod permissions;

use std::{path::PathBuf, process::ExitCode};

use opgate_service::Usage;

#[derive(clap::Subcommand)]
#[cfg_attr(not(windows), allow(dead_code))]
pub enum Command {
    /// Create a service that starts with Windows, and start it. Needs an administrator
    Install(Install),
    /// Stop and remove the service. Its data directory is kept
    Uninstall(Name),
    /// What the service manager starts
    #[cfg(windows)]
    #[command(hide = true)]
    Host(host::Flags),
}

#[derive(clap::Args)]
#[cfg_attr(not(windows), allow(dead_code))]
pub struct Install {
    #[command(flatten)]
    service: Name,
    /// The config, which the service reads from this path at each start
    #[arg(short, long, value_name = "FILE", default_value = "opgate.yaml")]
    config: PathBuf,
    /// Where the service keeps queues, checkpoints and its log [default: the service's name in %ProgramData%]
    #[arg(long, value_name = "DIR")]
    data_dir: Option<PathBuf>,
    /// Lines of NAME=value: the config's variables and any OPGATE_* settings. It is copied to the data directory
    #[arg(long, value_name = "FILE")]
    env_file: Option<PathBuf>,
}

#[derive(clap::Args)]
#[cfg_attr(not(windows), allow(dead_code))]
pub struct Name {
    /// The service's name
    #[arg(long, default_value = "opgate", value_parser = checked_name)]
    name: String,
}

impl Command {
    #[cfg(windows)]
    pub fn run(self) -> anyhow::Result<ExitCode> {
        match self {
            Self::Install(flags) => manage::install(flags)?,
            Self::Uninstall(service) => manage::uninstall(&service.name)?,
            Self::Host(_) => return Err(Usage::new("only the service manager can run this command").into()),
        }
        Ok(ExitCode::SUCCESS)
    }

    #[cfg(not(windows))]
    pub fn run(self) -> anyhow::Result<ExitCode> {
        let instead = if cfg!(target_os = "macos") {
            "use launchd, as docs/windows-macos.md shows"
        } else {
            "use the systemd unit `opgate.service`, as docs/install.md shows"
        };
        Err(Usage::new(format!("`opgate service` manages a Windows service; on this system, {instead}")).into())
    }
}

/// The name is also that of a folder and of an account.
fn checked_name(name: &str) -> Result<String, &'static str> {
    let is_plain = name.chars().all(|letter| letter.is_ascii_alphanumeric() || matches!(letter, '-' | '_'));
    if is_plain && (1..=64).contains(&name.len()) {
        Ok(name.to_owned())
    } else {
        Err("use 1 to 64 letters, digits, `-` and `_`")
    }
}
