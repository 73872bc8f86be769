//! Creates and removes the service.

use std::{
    env,
    ffi::OsStr,
    fs,
    path::{self, Path, PathBuf},
    thread::sleep,
    time::{Duration, Instant},
};

use anyhow::{Context, anyhow, ensure};
use opgate_service::{Usage, print_warnings};
use windows_service::{
    service::{
        Service, ServiceAccess, ServiceAction, ServiceActionType, ServiceErrorControl, ServiceFailureActions,
        ServiceFailureResetPeriod, ServiceInfo, ServiceStartType, ServiceState, ServiceType,
    },
    service_manager::{ServiceManager, ServiceManagerAccess},
};
use windows_sys::Win32::Foundation::{
    ERROR_ACCESS_DENIED, ERROR_SERVICE_DOES_NOT_EXIST, ERROR_SERVICE_EXISTS, ERROR_SERVICE_MARKED_FOR_DELETE,
};

use super::{
    Install, environment,
    host::{self, ENVIRONMENT_FILE, STOP_TIME},
    log, permissions,
};
use crate::output::print;

const POLL: Duration = Duration::from_millis(100);
/// A new service is watched for this long, in which a bad config or a port that is in use ends it.
const WATCH_TIME: Duration = Duration::from_secs(5);
const RESTART_DELAY: Duration = Duration::from_secs(2);

pub fn install(flags: Install) -> anyhow::Result<()> {
    let name = flags.service.name;
    let default = || Some(PathBuf::from(env::var_os("ProgramData")?).join(&name));
    let data_dir = flags.data_dir.or_else(default).context("the variable ProgramData is not set; give --data-dir")?;
    // Collecting the components drops a final backslash.
    let data_dir = path::absolute(data_dir)?.components().collect();
    let host = host::Flags { name, config: path::absolute(flags.config)?, data_dir };
    ensure!(
        host.config.is_file(),
        Usage::new(format!("there is no {}; name the config with -c", host.config.display()))
    );
    let variables = flags.env_file.as_deref().map(read_variables).transpose()?;

    let (name, log) = (&host.name, host.data_dir.join(log::FILE));
    // Windows makes this account for the service. It has no password and few rights.
    let account = format!(r"NT SERVICE\{name}");
    let service = create(&host, &account).map_err(|error| explain(error, name))?;
    let started = prepare_directory(&host.data_dir, &account, variables).and_then(|()| start(&service, &log, &account));
    if let Err(error) = started {
        remove(&service).with_context(|| format!("{error:#}; and the service `{name}` could not be removed"))?;
        return Err(error.context("the service was not installed"));
    }
    print(&format!("The service `{name}` is running, and will start with Windows. Its log is {}\n", log.display()))
}

pub fn uninstall(name: &str) -> anyhow::Result<()> {
    let access =
        ServiceAccess::QUERY_CONFIG | ServiceAccess::QUERY_STATUS | ServiceAccess::STOP | ServiceAccess::DELETE;
    let service = ServiceManager::local_computer(None::<&str>, ServiceManagerAccess::CONNECT)
        .and_then(|manager| manager.open_service(name, access))
        .map_err(|error| explain(error, name))?;
    // Despite its name, this field has the arguments too.
    let command_line = service.query_config()?.executable_path;
    ensure!(
        command_line.to_string_lossy().contains(" service host --name "),
        "`opgate service install` did not create the service `{name}`, so it is left alone"
    );
    remove(&service)?;
    print(&format!("The service `{name}` is removed. Its data directory is kept\n"))
}

fn read_variables(file: &Path) -> Result<Vec<u8>, Usage> {
    let read = fs::read(file).map_err(anyhow::Error::from).and_then(|bytes| environment::parse(&bytes).map(|_| bytes));
    read.map_err(|error| Usage::new(format!("cannot read {}: {error:#}", file.display())))
}

fn create(host: &host::Flags, account: &str) -> windows_service::Result<Service> {
    let info = ServiceInfo {
        name: host.name.as_str().into(),
        display_name: format!("Opgate ({})", host.name).into(),
        service_type: ServiceType::OWN_PROCESS,
        start_type: ServiceStartType::AutoStart,
        error_control: ServiceErrorControl::Normal,
        executable_path: env::current_exe().map_err(windows_service::Error::Winapi)?,
        launch_arguments: host.command_line(),
        dependencies: Vec::new(),
        account_name: Some(account.into()),
        account_password: None,
    };
    let manager = ServiceManager::local_computer(None::<&str>, ServiceManagerAccess::CREATE_SERVICE)?;
    manager.create_service(&info, ServiceAccess::ALL_ACCESS)
}

/// The account exists only once the service does.
fn prepare_directory(directory: &Path, account: &str, variables: Option<Vec<u8>>) -> anyhow::Result<()> {
    let unusable =
        || format!("cannot use {} as the data directory; choose another with --data-dir", directory.display());
    fs::create_dir_all(directory).with_context(unusable)?;
    if fs::read_dir(directory).with_context(unusable)?.next().is_none() {
        permissions::restrict(directory, account)?;
    } else {
        permissions::grant(directory, account)?;
        print_warnings([format!("{} is not empty, so whoever could read it still can", directory.display())]);
    }
    if let Some(variables) = variables {
        let file = directory.join(ENVIRONMENT_FILE);
        fs::File::options().append(true).create(true).open(&file).with_context(unusable)?;
        permissions::restrict(&file, account)?;
        fs::write(&file, variables).with_context(unusable)?;
    }
    Ok(())
}

fn start(service: &Service, log: &Path, account: &str) -> anyhow::Result<()> {
    service.set_description("A trigger engine for MongoDB")?;
    service.set_preshutdown_timeout(STOP_TIME)?;
    let earlier_log = fs::read(log).map_or(0, |log| log.len());
    let rights = format!("It runs as {account}, which must be able to read Opgate's folder and the config's");
    service.start::<&OsStr>(&[]).with_context(|| format!("it cannot start. {rights}"))?;
    let deadline = Instant::now() + WATCH_TIME;
    loop {
        let state = service.query_status()?.current_state;
        if state == ServiceState::Stopped {
            let log = fs::read(log).unwrap_or_default();
            let said = String::from_utf8_lossy(log.get(earlier_log..).unwrap_or(&log));
            return Err(anyhow!("it stopped at once. {rights}. Its log says:\n{}", said.trim_end()));
        }
        if state == ServiceState::Running && Instant::now() > deadline {
            break;
        }
        ensure!(Instant::now() < deadline + STOP_TIME, "it is still starting; see {}", log.display());
        sleep(POLL);
    }
    // Set last, so that a restart cannot hide a failure above. Windows repeats the last action for each later failure.
    Ok(service.update_failure_actions(ServiceFailureActions {
        reset_period: ServiceFailureResetPeriod::Never,
        reboot_msg: None,
        command: None,
        actions: Some(vec![ServiceAction { action_type: ServiceActionType::Restart, delay: RESTART_DELAY }]),
    })?)
}

fn remove(service: &Service) -> anyhow::Result<()> {
    let deadline = Instant::now() + STOP_TIME;
    loop {
        match service.query_status()?.current_state {
            ServiceState::Stopped => return Ok(service.delete()?),
            // This fails if the state has just changed, which the next round shows.
            ServiceState::Running => drop(service.stop()),
            _ => {}
        }
        ensure!(Instant::now() < deadline, "the service does not stop; end its process, which loses nothing");
        sleep(POLL);
    }
}

fn explain(error: windows_service::Error, name: &str) -> anyhow::Error {
    let windows_service::Error::Winapi(cause) = error else { return error.into() };
    match cause.raw_os_error().map(i32::cast_unsigned) {
        Some(ERROR_ACCESS_DENIED) => anyhow!("managing services needs a terminal that was opened as administrator"),
        Some(ERROR_SERVICE_EXISTS) => anyhow!("the service `{name}` exists; uninstall it, or give another --name"),
        Some(ERROR_SERVICE_DOES_NOT_EXIST) => anyhow!("there is no service `{name}`; give its name with --name"),
        Some(ERROR_SERVICE_MARKED_FOR_DELETE) => {
            anyhow!("Windows is still removing the service `{name}`; close the Services window, and try again")
        }
        _ => anyhow!("the service manager refused: {cause}"),
    }
}
