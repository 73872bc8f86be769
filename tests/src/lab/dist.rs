//! The two ways to install Opgate, each tried outside the checkout.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Result, ensure};
use bson::doc;
use opgate_tests::programs::{self, run};
use opgate_tests::{Mongo, Process, Webhook, binaries, free_port, http, repository};
use serde_json::json;
use tempfile::TempDir;

const EXAMPLE: &str = "examples/post-inserts.yaml";

/// Make the release archive in target/dist, unpack it elsewhere, and deliver a change with it
#[derive(clap::Args)]
pub struct Options {
    /// An unpacked release of NATS, with `nats-server` and `LICENSE`, to include in place of Debian 13's
    #[arg(long, value_name = "DIR")]
    nats_release: Option<PathBuf>,
}

pub async fn archive(options: Options) -> Result<()> {
    let staging = TempDir::new()?;
    for binary in binaries() {
        run(Command::new("strip").arg("-o").arg(staging.path().join(&binary)).arg(programs::binary(&binary)));
    }
    let nats = options.nats_release.map_or_else(|| debians_nats(staging.path()), Ok)?;
    let mut script = Command::new("python3");
    script.arg(repository().join("xtask/archive.py")).arg("--binaries").arg(staging.path()).arg("--nats").arg(nats);
    script.arg("--out").arg(crate::target_directory().join("dist")).args(cfg!(debug_assertions).then_some("--level=1"));
    let archive = PathBuf::from(run(&mut script).trim());

    let prefix = TempDir::new()?;
    run(Command::new("tar").arg("--strip-components=1").arg("-xf").arg(&archive).current_dir(&prefix));
    for binary in binaries() {
        run(Command::new(prefix.path().join("bin").join(binary)).arg("--version"));
    }
    // With no PATH to it, the server must be found beside `opgate`.
    let (example, nats) = (prefix.path().join("share/doc/opgate").join(EXAMPLE), prefix.path().join("bin/nats-server"));
    deliver_a_change(prefix.path(), &example, &nats, Path::new("/nonexistent")).await?;
    println!("{}", archive.display());
    Ok(())
}

/// Lays Debian 13's package out in this folder as a release of NATS.
fn debians_nats(folder: &Path) -> Result<PathBuf> {
    let package = programs::debian_suite("nats-server", "trixie");
    fs::copy(package.join("usr/sbin/nats-server"), folder.join("nats-server"))?;
    // Debian's file names the authors, and only refers to the text of the Apache License.
    fs::copy(package.join("usr/share/doc/nats-server/copyright"), folder.join("copyright"))?;
    fs::copy(repository().join("LICENSE-APACHE"), folder.join("LICENSE"))?;
    Ok(folder.to_owned())
}

pub async fn install_from_git() -> Result<()> {
    let (prefix, url) = (TempDir::new()?, format!("file://{}", repository().display()));
    let mut cargo = Command::new(std::env::var_os("CARGO").unwrap_or("cargo".into()));
    cargo.args(["install", "--locked", "--git", &url, "opgate", "--root", "."]).current_dir(&prefix);
    // Whatever the checkout has built the same way is not built again.
    cargo.arg("--target-dir").arg(crate::target_directory()).args(cfg!(debug_assertions).then_some("--debug"));
    ensure!(cargo.status()?.success(), "`cargo install` failed");
    programs::debian("nats-server", "nats-server");
    let nats = programs::on_path("nats-server").expect("just installed");
    deliver_a_change(prefix.path(), &repository().join(EXAMPLE), &nats, nats.parent().expect("a folder")).await
}

/// With an empty directory and an environment that knows nothing of the checkout. `nats` is the server that must run.
async fn deliver_a_change(prefix: &Path, config: &Path, nats: &Path, path: &Path) -> Result<()> {
    let (mongo, hook, directory) = (Mongo::private().start().await, Webhook::start().await, TempDir::new()?);
    fs::copy(config, directory.path().join("opgate.yaml"))?;
    let (mut command, address) = (Command::new(prefix.join("bin/opgate")), format!("127.0.0.1:{}", free_port()));
    command.args(["run", "--listen", &address]).current_dir(&directory).env_clear();
    command.env("PATH", path).env("MONGO_URI", mongo.uri()).env("WEBHOOK_URL", hook.url());
    let installed = Process::spawn("the installed opgate", command);
    let readiness = async || http().get(format!("http://{address}/readyz")).send().await;
    installed.until("readiness", async || readiness().await.is_ok_and(|reply| reply.status() == 200)).await;

    mongo.client().database("shop").collection("users").insert_one(doc! {"_id": 1, "name": "Ada"}).await?;
    let events = hook.wait_events(1).await;
    ensure!(events == [json!({"id": 1, "text": "Ada signed up"})], "the webhook got {events:?}");
    let version = run(Command::new(nats).arg("--version"));
    let (version, log) =
        (version.trim().rsplit('v').next().unwrap_or_default(), directory.path().join("opgate-data/nats.log"));
    ensure!(fs::read_to_string(log)?.contains(version), "it started another server than {}", nats.display());
    ensure!(installed.stop().await.success(), "it did not stop cleanly: {}", installed.logs());
    eprintln!("Installed in {}, `opgate run` delivered {}", prefix.display(), events[0]);
    Ok(())
}
