//! Builds `opgate` with profile-guided optimization: an instrumented build runs the benchmark, and a second build uses
//! what that recorded. Both have fat link-time optimization and one codegen unit, like the archives' other binaries.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::{fs, io};

use crate::{Outcome, build_programs, cargo, lab, run, target_directory};

/// Code that the training does not reach is optimized for size, so it covers both readers and the common sinks.
const TRAINING: &str = "bench single insert update map transitions kafka backfill mongo --only opgate --rounds 1";
const DOCUMENTS: &str = "--documents=60000";

/// Leaves `opgate` in `target/pgo/bin`, beside copies of the other programs of a plain release build.
pub fn build() -> Outcome {
    let folder = target_directory().join("pgo");
    let (recordings, profile, bin) = (folder.join("recordings"), folder.join("opgate.profdata"), folder.join("bin"));
    let (host, merger) = toolchain()?;
    build_programs(true)?;

    let mut training = lab(true, &Vec::from_iter(TRAINING.split(' ').chain([DOCUMENTS])));
    training.arg("--out").arg(folder.join("training")).env("LLVM_PROFILE_FILE", recordings.join("%m.profraw"));
    training.env("OPGATE_TEST_BIN_DIR", compile(&folder.join("instrumented"), &host, "-Cprofile-generate")?);
    make_empty(&recordings).map_err(|error| format!("cannot empty {}: {error}", recordings.display()))?;
    run(&mut training)?;
    run(Command::new(merger).args(["merge", "--output"]).arg(&profile).arg(&recordings))?;

    // Cargo would keep the libraries that were built with an earlier profile.
    let optimized = folder.join("optimized");
    make_empty(&optimized).map_err(|error| format!("cannot empty {}: {error}", optimized.display()))?;
    let built = compile(&optimized, &host, &format!("-Cprofile-use={}", profile.display()))?;
    collect(&built, &bin).map_err(|error| format!("cannot fill {}: {error}", bin.display()))?;
    println!("{}", bin.display());
    Ok(())
}

/// This machine's target, and the `llvm-profdata` that belongs to the compiler.
fn toolchain() -> Result<(String, PathBuf), String> {
    let print = |what| {
        let output = Command::new("rustc").args(["--print", what]).output();
        let output = output.map_err(|error| format!("cannot run `rustc`: {error}"))?;
        Ok::<_, String>(String::from_utf8_lossy(&output.stdout).trim().to_owned())
    };
    let merger = Path::new(&print("target-libdir")?).with_file_name("bin").join("llvm-profdata");
    if !merger.exists() {
        run(Command::new("rustup").args(["component", "add", "llvm-tools"]))?;
    }
    Ok((print("host-tuple")?, merger))
}

/// Returns the folder that holds the binary. Naming the target keeps the flag away from build scripts and macros.
fn compile(folder: &Path, host: &str, flag: &str) -> Result<PathBuf, String> {
    let mut build = cargo(&["build", "--release", "--locked", "--package", "opgate", "--bin", "opgate"]);
    build.args(["--target", host, "--target-dir"]).arg(folder).env("CARGO_ENCODED_RUSTFLAGS", flag);
    run(build.env("CARGO_PROFILE_RELEASE_LTO", "fat").env("CARGO_PROFILE_RELEASE_CODEGEN_UNITS", "1"))?;
    Ok(folder.join(host).join("release"))
}

fn collect(optimized: &Path, bin: &Path) -> io::Result<()> {
    make_empty(bin)?;
    for file in fs::read_dir(target_directory().join("release"))? {
        let file = file?;
        if file.file_name().to_string_lossy().starts_with("opgate-") && file.path().extension().is_none() {
            fs::copy(file.path(), bin.join(file.file_name()))?;
        }
    }
    fs::copy(optimized.join("opgate"), bin.join("opgate")).map(drop)
}

fn make_empty(folder: &Path) -> io::Result<()> {
    if folder.exists() {
        fs::remove_dir_all(folder)?;
    }
    fs::create_dir_all(folder)
}
