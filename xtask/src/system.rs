//! Gets the system's packages that a task needs, before the long build. As root on Debian it installs them, and
//! otherwise it gives the one command that does.

use std::process::Command;

use crate::{Outcome, run};

/// Debian's name for it, and a shell command that succeeds if it is there.
type Package = (&'static str, &'static str);

/// For a task that starts servers. `curl` and `bzip2` get `micromamba`, which gets MongoDB, OpenSearch and Java.
const SERVERS: [Package; 4] = [
    ("nats-server", "command -v nats-server || test -x /usr/sbin/nats-server"),
    ("curl", "command -v curl"),
    ("bzip2", "command -v micromamba || command -v bzip2"),
    ("ca-certificates", "test -s /etc/ssl/certs/ca-certificates.crt || ! command -v apt-get"),
];
/// For a task that lists the repository's files, or runs a Python program.
const TOOLS: [Package; 2] = [("git", "command -v git"), ("python3-venv", "python3 -c 'import ensurepip'")];
const TESTS: [Package; 2] =
    [("chromium-driver", "command -v chromedriver"), ("tzdata", "test -e /usr/share/zoneinfo/UTC")];

pub fn prepare(task: &str) -> Outcome {
    let missing: Vec<_> = needs(task).into_iter().filter(|(_, probe)| !succeeds(probe)).map(|(name, _)| name).collect();
    if missing.is_empty() {
        return Ok(());
    }
    if !succeeds("test $(id -u) = 0 && command -v apt-get") {
        return Err(format!(
            "`cargo xtask {task}` needs programs that are not installed. On Debian or Ubuntu, run\n\n    \
             sudo apt-get update && sudo apt-get install {}\n",
            missing.join(" ")
        ));
    }
    run(Command::new("apt-get").args(["update", "-qq"]))?;
    let mut install = Command::new("apt-get");
    run(install
        .env("DEBIAN_FRONTEND", "noninteractive")
        .args(["install", "-qqy", "--no-install-recommends"])
        .args(missing))
}

fn needs(task: &str) -> Vec<Package> {
    match task {
        _ if !cfg!(target_os = "linux") => Vec::new(),
        "demo" | "servers" | "interface" => SERVERS.to_vec(),
        "lint" | "cross" => [&SERVERS[1..], &TOOLS[..]].concat(),
        "pgo" | "bench" | "chaos" | "compose" | "dist" | "install-check" => [&SERVERS[..], &TOOLS[..]].concat(),
        "test" | "e2e" => [&SERVERS[..], &TOOLS[..], &TESTS[..]].concat(),
        _ => Vec::new(),
    }
}

fn succeeds(script: &str) -> bool {
    Command::new("/bin/sh").args(["-c", script]).output().is_ok_and(|output| output.status.success())
}
