//! Getting what the tests need, listing the interface, and the checks that Clippy does not make.

use std::collections::BTreeMap;
use std::path::Path;
use std::process::Command;

use anyhow::{Result, ensure};
use opgate_tests::{Mongo, Release, interface, programs, repository};

const ACTIONLINT_VERSION: &str = "1.7";
const CARGO_DENY_VERSION: &str = "0.19";

pub fn prepare() -> Result<()> {
    programs::debian("nats-server", "nats-server");
    programs::debian("chromedriver", "chromium-driver");
    programs::conda("mongodb", programs::MONGODB_VERSION);
    programs::conda("opensearch", programs::OPENSEARCH_VERSION);
    programs::grpcurl();
    programs::cluster_nats();
    opgate_tests::S3::install();
    opgate_tests::Embedder::install();
    opgate_tests::Chart::install();
    opgate_tests::Prometheus::install();
    for requirements in tracked("*/requirements.txt") {
        programs::python(&requirements);
    }
    Ok(())
}

/// This reads the target directory, so nothing may be building there.
pub fn build_releases() -> Result<()> {
    for release in Release::all() {
        release.binaries();
    }
    Ok(())
}

pub async fn print_interface() -> Result<()> {
    programs::debian("nats-server", "nats-server");
    for line in interface::describe(&Mongo::private().start().await).await {
        println!("{line}");
    }
    Ok(())
}

pub fn lint() -> Result<()> {
    check_dependencies()?;
    let actionlint = programs::conda("actionlint", ACTIONLINT_VERSION).join("bin/actionlint");
    check(Command::new(actionlint).args(tracked(".github/workflows/*.yml")))?;
    let linters = programs::python("xtask/linters.txt");
    let all = tracked("*.js");
    // Fixtures are scripts as users write them, without types.
    let typed = all.iter().filter(|file| !file.starts_with("tests/")).cloned().collect();
    for (task, scripts) in [(&["fmt", "--check"][..], &all), (&["lint"], &all), (&["check"], &typed)] {
        let mut deno = Command::new(linters.with_file_name("deno"));
        check(deno.env("DENO_NO_UPDATE_CHECK", "1").args(task).arg("--quiet").args(scripts))?;
    }

    let sources = tracked("*.py");
    check(Command::new(linters.with_file_name("ruff")).arg("check").args(&sources))?;
    check(Command::new(linters.with_file_name("ruff")).args(["format", "--check"]).args(&sources))?;

    // Each folder is a program of its own, with its own requirements.
    let mut folders = BTreeMap::<_, Vec<_>>::new();
    sources
        .iter()
        .for_each(|file| folders.entry(Path::new(file).with_file_name("requirements.txt")).or_default().push(file));
    for (requirements, files) in folders {
        let mut mypy = Command::new(linters.with_file_name("mypy"));
        mypy.args(["--strict", "--ignore-missing-imports", "--cache-dir=/dev/null"]).args(files);
        if repository().join(&requirements).exists() {
            mypy.arg("--python-executable").arg(programs::python(&requirements.to_string_lossy()));
        }
        check(&mut mypy)?;
    }
    Ok(())
}

/// Advisories need a database from the network, so they are checked only on request.
fn check_dependencies() -> Result<()> {
    let deny = || Command::new(programs::conda("cargo-deny", CARGO_DENY_VERSION).join("bin/cargo-deny"));
    check(deny().args(["--locked", "check", "licenses", "bans", "sources"]))?;
    if std::env::var_os("OPGATE_TEST_ADVISORIES").is_some() {
        check(deny().args(["--locked", "check", "advisories"]))?;
    }
    Ok(())
}

/// The files of the repository that match a pattern, relative to its root.
fn tracked(pattern: &str) -> Vec<String> {
    let mut git = Command::new("git");
    git.current_dir(repository()).args(["ls-files", "--cached", "--others", "--exclude-standard", pattern]);
    programs::run(&mut git).lines().map(str::to_owned).collect()
}

fn check(command: &mut Command) -> Result<()> {
    ensure!(
        command.current_dir(repository()).status()?.success(),
        "{} found problems",
        command.get_program().display()
    );
    Ok(())
}
