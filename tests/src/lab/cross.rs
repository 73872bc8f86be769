//! Type-checks the product for Windows and macOS. Nothing is linked, so no C is compiled and no SDK is needed.
//!
//! It uses this machine's compiler and target directory, so the proc macros of the last build serve here too.

use std::fs;
use std::path::PathBuf;
use std::process::Command;

use anyhow::{Context, Result, ensure};
use opgate_tests::programs::{self, run};
use opgate_tests::repository;

/// Each target, and where its standard library comes from if the toolchain lacks it.
const TARGETS: [(&str, Library); 2] =
    [("x86_64-pc-windows-msvc", Library::Package), ("aarch64-apple-darwin", Library::Source)];
const NOT_PRODUCT: [&str; 3] = ["opgate-tests", "opgate-fuzz", "xtask"];

enum Library {
    /// conda-forge's `rust-std-<target>`.
    Package,
    /// conda-forge's `rust-src`, where the other package is missing for our version of Rust.
    Source,
}

pub fn check() -> Result<()> {
    for (target, library) in TARGETS {
        let sysroot = sysroot(target, library)?.map(|sysroot| format!("--sysroot={}", sysroot.display()));
        let flags: Vec<_> = sysroot.into_iter().chain(["-Dwarnings".to_owned()]).collect();
        let mut cargo = cargo_check(target);
        cargo.current_dir(repository()).arg("--workspace").args(NOT_PRODUCT.map(|name| format!("--exclude={name}")));
        cargo.arg("--config").arg(format!("target.{target}.rustflags={}", serde_json::to_string(&flags)?));
        for tool in ["CC", "CXX", "AR"] {
            cargo.env(format!("{tool}_{}", target.replace('-', "_")), repository().join("xtask/empty-c.sh"));
        }
        ensure!(cargo.status()?.success(), "the product does not compile for {target}");
    }
    Ok(())
}

/// At the lowest priority, since `cargo xtask test` runs it beside tests that have deadlines.
fn cargo_check(target: &str) -> Command {
    let mut cargo = Command::new("nice");
    cargo.args(["-n", "19"]).arg(std::env::var_os("CARGO").unwrap_or("cargo".into()));
    // The variable would replace the flags that name the sysroot.
    cargo.args(["check", "--locked", "--target", target]).env_remove("RUSTFLAGS");
    cargo
}

/// None if the toolchain has the target, as after `rustup target add`.
fn sysroot(target: &str, library: Library) -> Result<Option<PathBuf>> {
    let rustc = |arguments: &[&str]| run(Command::new("rustc").args(arguments).current_dir(repository()));
    if fs::exists(rustc(&["--print=target-libdir", "--target", target]).trim())? {
        return Ok(None);
    }
    let about = rustc(&["--version"]);
    let version = about.split(' ').nth(1).context("rustc gave no version")?;
    eprintln!("Using conda-forge's Rust {version} for {target}. If that fails, run `rustup target add {target}`");
    match library {
        Library::Package => Ok(Some(programs::conda(&format!("rust-std-{target}"), version))),
        Library::Source => check_library(target, version).map(Some),
    }
}

/// Makes a sysroot that holds only the metadata of the standard library, which is all that `cargo check` reads.
fn check_library(target: &str, version: &str) -> Result<PathBuf> {
    let sysroot = programs::cache().join(format!("rust-std-{target}-{version}"));
    if sysroot.exists() {
        return Ok(sysroot);
    }
    let source = programs::conda("rust-src", version).join("lib/rustlib/src/rust/library/sysroot");
    let work = tempfile::tempdir_in(programs::cache())?;
    let mut cargo = cargo_check(target);
    cargo.args(["--package=std", "--features=panic-unwind", "--target-dir"]).arg(work.path()).current_dir(source);
    // The standard library is written with unstable features.
    cargo.env("RUSTC_BOOTSTRAP", "1").env("RUSTFLAGS", "-Zforce-unstable-if-unmarked --cap-lints=allow");
    ensure!(cargo.status()?.success(), "the standard library does not compile for {target}");

    // Moved into place last, so an interrupted run is done again.
    let staged = work.path().join("sysroot");
    let folder = staged.join("lib/rustlib").join(target);
    fs::create_dir_all(&folder)?;
    fs::rename(work.path().join(target).join("debug/deps"), folder.join("lib"))?;
    fs::rename(staged, &sysroot)?;
    Ok(sysroot)
}
