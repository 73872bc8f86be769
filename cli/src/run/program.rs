//! Finds the `nats-server` program, or says how to install it on this system.

use std::{
    env::{
        self,
        consts::{EXE_SUFFIX, OS},
    },
    fs,
    path::{self, Path, PathBuf},
};

use anyhow::Context;

const RELEASES: &str = "https://github.com/nats-io/nats-server/releases";

/// Looks beside this program, where the archive has it, and then on PATH. The result is absolute.
pub fn find() -> anyhow::Result<PathBuf> {
    // On macOS the path may be a link, such as one from a folder on PATH into the unpacked archive.
    let this = env::current_exe().map(|this| fs::canonicalize(&this).unwrap_or(this));
    let beside = this.ok().and_then(|this| this.parent().map(Path::to_owned));
    let path = env::var_os("PATH").unwrap_or_default();
    // Debian installs the server outside a user's PATH.
    let system = cfg!(unix).then(|| PathBuf::from("/usr/sbin"));
    let directories = beside.into_iter().chain(env::split_paths(&path)).chain(system);
    let files = directories.map(|directory| directory.join(format!("nats-server{EXE_SUFFIX}")));
    files
        .filter_map(|file| path::absolute(file).ok())
        .find(|file| is_program(file))
        .with_context(|| missing(OS, &fs::read_to_string("/etc/os-release").unwrap_or_default()))
}

fn is_program(file: &Path) -> bool {
    let Ok(metadata) = file.metadata() else { return false };
    #[cfg(unix)]
    if std::os::unix::fs::MetadataExt::mode(&metadata) & 0o111 == 0 {
        return false;
    }
    metadata.is_file()
}

fn missing(os: &str, os_release: &str) -> String {
    let how = match install_command(os, os_release) {
        Some(command) => format!("Install it with `{command}`, or download it from {RELEASES}"),
        None => format!("Download it from {RELEASES}"),
    };
    format!(
        "`opgate run` needs `nats-server` 2.9 or later, beside `opgate` or on PATH. {how}. \
         To use a server that is already running, give --nats"
    )
}

/// `os_release` is the text of `/etc/os-release`, whose `ID_LIKE` names the systems that this one derives from.
fn install_command(os: &str, os_release: &str) -> Option<&'static str> {
    let values = |key: &'static str| {
        let value = os_release.lines().find_map(|line| line.strip_prefix(key)).unwrap_or_default();
        value.trim_matches(['"', '\'']).split_whitespace()
    };
    [os].into_iter().chain(values("ID=")).chain(values("ID_LIKE=")).find_map(|system| match system {
        "macos" => Some("brew install nats-server"),
        "windows" => Some("scoop install nats-server"),
        "debian" | "ubuntu" => Some("sudo apt-get install nats-server"),
        "fedora" => Some("sudo dnf install nats-server"),
        "alpine" => Some("apk add nats-server"),
        "arch" => Some("sudo pacman -S nats-server"),
        _ => None,
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn check(os: &str, os_release: &str, expected: &str) {
        let message = missing(os, os_release);
        assert!(message.contains(expected) && message.contains("--nats"), "{message}");
    }

    #[test]
    fn the_message_gives_this_systems_command() {
        check("linux", "VERSION_ID=\"12\"\nID=debian\n", "`sudo apt-get install nats-server`");
        check("linux", "ID=linuxmint\nID_LIKE=\"ubuntu debian\"\n", "`sudo apt-get install nats-server`");
        check("linux", "ID=fedora\n", "`sudo dnf install nats-server`");
        check("linux", "ID=alpine\n", "`apk add nats-server`");
        check("linux", "ID=manjaro\nID_LIKE=arch\n", "`sudo pacman -S nats-server`");
        check("macos", "", "`brew install nats-server`");
        check("windows", "", "`scoop install nats-server`");
        check("linux", "ID=nixos\n", "PATH. Download it from https://");
    }
}
