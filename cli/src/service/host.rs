//! The service's process: `opgate run`, which reports to the service manager and stops when that asks.

use std::{
    ffi::{OsStr, OsString},
    fs,
    io::ErrorKind,
    path::PathBuf,
    process::ExitCode,
    sync::{
        OnceLock,
        atomic::{AtomicBool, Ordering},
    },
    time::Duration,
};

use anyhow::Context;
use clap::Parser;
use windows_service::{
    define_windows_service,
    service::{ServiceControl, ServiceControlAccept, ServiceExitCode, ServiceState, ServiceStatus, ServiceType},
    service_control_handler::{self, ServiceControlHandlerResult, ServiceStatusHandle},
    service_dispatcher,
};

use super::{environment, log};

/// The file of variables, in the data directory.
pub const ENVIRONMENT_FILE: &str = "environment";
/// Longer than Opgate takes to save its positions and stop.
pub const STOP_TIME: Duration = Duration::from_secs(60);
/// The exit status for a bad config or usage.
const USAGE: u8 = 2;

static FLAGS: OnceLock<Flags> = OnceLock::new();
static STATUS: OnceLock<ServiceStatusHandle> = OnceLock::new();
static IS_STOPPING: AtomicBool = AtomicBool::new(false);

/// Installed services hold these flags in their command lines, so every later release must accept them.
#[derive(clap::Args)]
#[group(skip)]
pub struct Flags {
    #[arg(long)]
    pub name: String,
    #[arg(long)]
    pub config: PathBuf,
    #[arg(long)]
    pub data_dir: PathBuf,
}

impl Flags {
    pub fn command_line(&self) -> Vec<OsString> {
        let mut arguments = ["service", "host", "--name", &self.name].map(OsString::from).to_vec();
        arguments.extend(self.paths().map(OsString::from));
        arguments
    }

    fn paths(&self) -> [&OsStr; 4] {
        ["--config".as_ref(), self.config.as_ref(), "--data-dir".as_ref(), self.data_dir.as_ref()]
    }
}

define_windows_service!(entry, serve);

/// Returns once the service has stopped.
pub fn run(flags: Flags) -> ExitCode {
    let flags = FLAGS.get_or_init(|| flags);
    if service_dispatcher::start(&flags.name, entry).is_err() {
        eprintln!("error: only the service manager can run this command; in a terminal, use `opgate run`");
        return USAGE.into();
    }
    ExitCode::SUCCESS
}

fn serve(_: Vec<OsString>) {
    let Some(flags) = FLAGS.get() else { return };
    let Ok(status) = service_control_handler::register(&flags.name, handle) else { std::process::exit(1) };
    STATUS.get_or_init(|| status);
    report(ServiceState::Running, ServiceExitCode::NO_ERROR);
    let code = prepare(flags).map(crate::execute).unwrap_or_else(|error| {
        eprintln!("error: {}", format!("{error:#}").trim_start_matches("error: "));
        USAGE.into()
    });
    // Windows restarts a service that exits without reporting that it has stopped. That would not cure a bad config.
    let reported = if code == ExitCode::SUCCESS {
        ServiceExitCode::NO_ERROR
    } else if code == USAGE.into() {
        ServiceExitCode::ServiceSpecific(USAGE.into())
    } else if IS_STOPPING.load(Ordering::Relaxed) {
        ServiceExitCode::ServiceSpecific(1)
    } else {
        std::process::exit(1)
    };
    report(ServiceState::Stopped, reported);
}

/// Gives the process its log, its variables and its working directory, and returns the `run` command.
fn prepare(flags: &Flags) -> anyhow::Result<crate::Command> {
    log::redirect_stderr(&flags.data_dir)?;
    let file = flags.data_dir.join(ENVIRONMENT_FILE);
    let variables = match fs::read(&file) {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(Vec::new()),
        read => read.map_err(anyhow::Error::from).and_then(|bytes| environment::parse(&bytes)),
    };
    for (name, value) in variables.with_context(|| format!("cannot read {}", file.display()))? {
        // SAFETY: this is safe on Windows, whatever other threads do.
        unsafe { std::env::set_var(name, value) };
    }
    // A service starts in the system directory.
    if let Some(folder) = flags.config.parent() {
        std::env::set_current_dir(folder).with_context(|| format!("cannot open {}", folder.display()))?;
    }
    Ok(crate::Command::try_parse_from(["opgate", "run"].map(OsStr::new).into_iter().chain(flags.paths()))?)
}

fn handle(control: ServiceControl) -> ServiceControlHandlerResult {
    match control {
        ServiceControl::Stop | ServiceControl::Preshutdown => {
            IS_STOPPING.store(true, Ordering::Relaxed);
            report(ServiceState::StopPending, ServiceExitCode::NO_ERROR);
            opgate_service::windows::request_stop();
            ServiceControlHandlerResult::NoError
        }
        ServiceControl::Interrogate => ServiceControlHandlerResult::NoError,
        _ => ServiceControlHandlerResult::NotImplemented,
    }
}

fn report(state: ServiceState, exit_code: ServiceExitCode) {
    let Some(handle) = STATUS.get() else { return };
    // At the shutdown itself a service gets only a few seconds, so this one asks to be told before.
    let stops = ServiceControlAccept::STOP | ServiceControlAccept::PRESHUTDOWN;
    let status = ServiceStatus {
        service_type: ServiceType::OWN_PROCESS,
        current_state: state,
        controls_accepted: if state == ServiceState::Running { stops } else { ServiceControlAccept::empty() },
        exit_code,
        checkpoint: (state == ServiceState::StopPending).into(),
        wait_hint: if state == ServiceState::StopPending { STOP_TIME } else { Duration::ZERO },
        process_id: None,
    };
    if let Err(error) = handle.set_service_status(status) {
        eprintln!("warning: cannot report to the service manager: {:#}", anyhow::Error::from(error));
    }
}
