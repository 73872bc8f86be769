//! Who may use a service's files. Under `%ProgramData%`, every user could otherwise read the queued documents.

use std::{
    env,
    path::{Path, PathBuf},
    process::Command,
};

use anyhow::{Context, ensure};

// By their ids, because their names depend on the system's language.
const SYSTEM: &str = "*S-1-5-18";
const ADMINISTRATORS: &str = "*S-1-5-32-544";

/// Leaves a file or an empty folder to the account, the system and administrators.
pub fn restrict(path: &Path, account: &str) -> anyhow::Result<()> {
    icacls(path, &["/setowner", ADMINISTRATORS])?;
    icacls(path, &["/reset"])?;
    let [system, administrators, account] = [SYSTEM, ADMINISTRATORS, account].map(|who| full_control(path, who));
    icacls(path, &["/inheritance:r", "/grant:r", &system, &administrators, &account])
}

/// Lets the account use a folder and what it holds, and keeps the other permissions.
pub fn grant(path: &Path, account: &str) -> anyhow::Result<()> {
    icacls(path, &["/grant:r", &full_control(path, account)])
}

fn full_control(path: &Path, who: &str) -> String {
    let inherited = if path.is_dir() { "(OI)(CI)" } else { "" };
    format!("{who}:{inherited}F")
}

fn icacls(path: &Path, arguments: &[&str]) -> anyhow::Result<()> {
    let windows = PathBuf::from(env::var_os("SystemRoot").context("the variable SystemRoot is not set")?);
    let mut command = Command::new(windows.join(r"System32\icacls.exe"));
    let output = command.arg(path).args(arguments).output().context("cannot run icacls")?;
    let said = String::from_utf8_lossy(&output.stderr);
    ensure!(output.status.success(), "cannot set the permissions of {}: {}", path.display(), said.trim());
    Ok(())
}
