//! The two ways to install Opgate, each tried outside the checkout.

use std::env::consts::{ARCH, OS};
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};
use bson::doc;
use opgate_tests::programs::{self, run};
use opgate_tests::{Mongo, Process, Webhook, binaries, free_port, http, opgate, repository};
use serde_json::json;
use tempfile::TempDir;

const COMPLETIONS: [(&str, &str); 3] = [
    ("bash", "share/bash-completion/completions/opgate"),
    ("fish", "share/fish/vendor_completions.d/opgate.fish"),
    ("zsh", "share/zsh/site-functions/_opgate"),
];
const DOCUMENTS: [&str; 6] = ["README.md", "LICENSE-APACHE", "LICENSE-MIT", "docs", "examples", "deploy/helm"];
const EXAMPLE: &str = "examples/post-inserts.yaml";

/// Make the release archive in target/dist, unpack it elsewhere, and deliver a change with it
#[derive(clap::Args)]
pub struct Options {
    /// An unpacked release of NATS, with `nats-server` and `LICENSE`, to include in place of Debian 13's
    #[arg(long, value_name = "DIR")]
    nats_release: Option<PathBuf>,
}

/// Laid out as a prefix, so that unpacking it into `/usr/local` installs it.
pub async fn archive(options: Options) -> Result<()> {
    let (name, staging) = (format!("opgate-{}-{ARCH}-{OS}", env!("CARGO_PKG_VERSION")), TempDir::new()?);
    let place = |path: &str| {
        let file = staging.path().join(&name).join(path);
        fs::create_dir_all(file.parent().expect("a folder")).map(|()| file)
    };
    for binary in binaries() {
        run(Command::new("strip").arg("-o").arg(place(&format!("bin/{binary}"))?).arg(programs::binary(&binary)));
    }
    for (file, path) in nats_files(options.nats_release) {
        fs::copy(&file, place(path)?).with_context(|| format!("cannot copy {}", file.display()))?;
    }
    for (shell, path) in COMPLETIONS {
        fs::write(place(path)?, run(&mut opgate(&["completions", shell])))?;
    }
    for unit in ["opgate.service", "opgate@.service"] {
        fs::copy(repository().join("deploy/systemd").join(unit), place(&format!("lib/systemd/system/{unit}"))?)?;
    }
    for file in DOCUMENTS.into_iter().flat_map(crate::checks::tracked) {
        fs::copy(repository().join(&file), place(&format!("share/doc/opgate/{file}"))?)?;
    }

    let (directory, file) = (crate::target_directory().join("dist"), format!("{name}.tar.gz"));
    fs::create_dir_all(&directory)?;
    let compressor = if cfg!(debug_assertions) { "gzip -1" } else { "gzip -9" };
    let mut tar = Command::new("tar");
    tar.args(["--owner=0", "--group=0", "--mode=u=rwX,go=rX", "--sort=name", "-I", compressor, "-cf"]);
    run(tar.arg(directory.join(&file)).arg("-C").arg(staging.path()).arg(&name));
    let checksum = run(Command::new("sha256sum").arg(&file).current_dir(&directory));
    fs::write(directory.join(format!("{file}.sha256")), checksum)?;

    let prefix = TempDir::new()?;
    run(Command::new("tar").arg("--strip-components=1").arg("-xf").arg(directory.join(&file)).current_dir(&prefix));
    for binary in binaries() {
        run(Command::new(prefix.path().join("bin").join(binary)).arg("--version"));
    }
    // With no PATH to it, the server must be found beside `opgate`.
    let (example, nats) = (prefix.path().join("share/doc/opgate").join(EXAMPLE), prefix.path().join("bin/nats-server"));
    deliver_a_change(prefix.path(), &example, &nats, Path::new("/nonexistent")).await?;
    println!("{}", directory.join(file).display());
    Ok(())
}

/// The server and its licence, each with its path in the archive.
fn nats_files(release: Option<PathBuf>) -> Vec<(PathBuf, &'static str)> {
    let (program, licence) = ("bin/nats-server", "share/doc/opgate/nats-server/LICENSE");
    if let Some(release) = release {
        return vec![(release.join("nats-server"), program), (release.join("LICENSE"), licence)];
    }
    let package = programs::debian_suite("nats-server", "trixie");
    vec![
        (package.join("usr/sbin/nats-server"), program),
        // Debian's file names the authors, and only refers to the text of the Apache License.
        (package.join("usr/share/doc/nats-server/copyright"), "share/doc/opgate/nats-server/copyright"),
        (repository().join("LICENSE-APACHE"), licence),
    ]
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
