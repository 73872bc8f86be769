//! `micromamba`, which installs the programs that come from conda-forge.

use std::env::consts::{ARCH, OS};
use std::path::PathBuf;
use std::process::Command;

use crate::programs::{self, run};

const RELEASE: &str = "2.9.0-0";
const RELEASES: &str = "https://github.com/mamba-org/micromamba-releases/releases/download";

/// The one on PATH, or else the Mamba project's release, downloaded on first use.
pub fn command() -> Command {
    if let Some(installed) = programs::on_path("micromamba") {
        return Command::new(installed);
    }
    let prefix = download();
    let mut command = Command::new(prefix.join("bin/micromamba"));
    // Its own downloads then stay in the cache too.
    command.env("MAMBA_ROOT_PREFIX", prefix.join("root"));
    command
}

fn download() -> PathBuf {
    let prefix = programs::cache().join(format!("micromamba-{RELEASE}"));
    let _alone = programs::lock(&prefix);
    if prefix.exists() {
        return prefix;
    }
    let (platform, checksum) = match (OS, ARCH) {
        ("linux", "x86_64") => ("linux-64", "8761c382127e6363bd9e0a2451aa3ef90d071a79133f736e2f759a3bf13040dd"),
        ("linux", "aarch64") => ("linux-aarch64", "e705ffeed90ce0659eb546e4b1e1028c9eaf0bc9cc854867b19ac5ce0ba5852f"),
        _ => panic!("`micromamba` is not on PATH. Install it, on macOS with `brew install micromamba`"),
    };
    let mirror = std::env::var("OPGATE_TEST_MICROMAMBA_URL");
    let url = mirror.unwrap_or_else(|_| format!("{RELEASES}/{RELEASE}/micromamba-{platform}.tar.bz2"));
    programs::debian("curl", "curl");
    programs::debian("bzip2", "bzip2");
    eprintln!("Downloading micromamba {RELEASE} into {}", prefix.display());

    let work = tempfile::tempdir_in(programs::cache()).unwrap();
    let (archive, files) = (work.path().join("micromamba.tar.bz2"), work.path().join("files"));
    let mut curl = Command::new("curl");
    curl.args(["--fail", "--silent", "--show-error", "--location", "--retry", "3", "--output"]).arg(&archive).arg(&url);
    let help = "Put `micromamba` on PATH, or set OPGATE_TEST_MICROMAMBA_URL to a copy of that release";
    assert!(curl.status().unwrap().success(), "cannot download {url}. {help}");
    let found = run(Command::new("sha256sum").arg(&archive));
    assert!(found.starts_with(checksum), "{url} does not have the SHA-256 {checksum}. {help}");
    std::fs::create_dir(&files).unwrap();
    run(Command::new("tar").arg("-xjf").arg(&archive).arg("bin/micromamba").current_dir(&files));
    // Moved into place last, so an interrupted download is done again.
    std::fs::rename(files, &prefix).unwrap();
    prefix
}
