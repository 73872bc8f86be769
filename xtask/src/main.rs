//! `cargo xtask`: builds the workspace, and hands whatever needs a server to `opgate-lab` in the tests crate.

mod pgo;
mod system;

use std::path::{Path, PathBuf};
use std::process::{Command, ExitCode};
use std::time::Instant;

const USAGE: &str = "\
Usage: cargo xtask <TASK> [ARGUMENTS]

  demo [--once]   Run Opgate on real servers, and show orders arriving
  test            Get the servers, and run every check
  e2e [FILTER]    Run the end-to-end tests whose names hold FILTER
  lint            Check formatting, lints and types
  cross           Type-check the product for Windows and macOS
  servers         Start the servers that the tests share, and print their variables
  interface       List the flags, config keys, metrics, routes and fields that a release must keep
  pgo             Build `opgate` with profile-guided optimization, as the Linux release has it
  bench           Measure Opgate beside its peers
  chaos           Inject faults into a replicated deployment under load
  compose         Run docker-compose.yml on images made from local programs, and break it
  dist            Make the release archive, and deliver a change with it
  install-check   Install from this repository's git URL, and deliver a change

The last five build with optimizations, unless given --debug.
`cargo xtask <TASK> --help` lists a task's options.";

type Outcome = Result<(), String>;

fn main() -> ExitCode {
    let arguments: Vec<String> = std::env::args().skip(1).collect();
    let arguments: Vec<&str> = arguments.iter().map(String::as_str).collect();
    if let Some(task) = arguments.first().filter(|_| !arguments.contains(&"--help"))
        && let Err(error) = system::prepare(task)
    {
        eprintln!("error: {error}");
        return ExitCode::FAILURE;
    }
    let outcome = match arguments[..] {
        ["test"] => test(),
        ["lint"] => build_for_tests().and_then(|()| lint()),
        ["cross"] => build_for_tests().and_then(|()| run(&mut lab(false, &["cross"]))),
        ["e2e", ref filter @ ..] => prepare_tests().and_then(|()| run_tests(&["--test", "e2e"], filter)),
        ["pgo"] => pgo::build(),
        ["demo" | "servers" | "interface", ..] => hand_over(false, &arguments),
        ["bench" | "chaos" | "compose" | "dist" | "install-check", ..] => {
            let rest: Vec<_> = arguments.iter().copied().filter(|&argument| argument != "--debug").collect();
            hand_over(rest.len() == arguments.len() && !rest.contains(&"--help"), &rest)
        }
        [] | ["help" | "--help" | "-h"] | [_, "--help"] => {
            println!("{USAGE}");
            Ok(())
        }
        _ => {
            eprintln!("error: cannot understand `{}`\n\n{USAGE}", arguments.join(" "));
            return ExitCode::from(2);
        }
    };
    outcome.map(|()| ExitCode::SUCCESS).unwrap_or_else(|error| {
        eprintln!("error: {error}");
        ExitCode::FAILURE
    })
}

fn test() -> Outcome {
    prepare_tests()?;
    // Tests often wait for a server. The checks that only compile get that idle time.
    let checks = || lint().and_then(|()| run(&mut lab(false, &["cross"])));
    let tasks = [&["demo", "--once"][..], &["dist"], &["chaos", "--short", "--seed", "1"]];
    side_by_side(checks, || {
        run_tests(&[], &[])?;
        tasks.iter().try_for_each(|task| run(&mut lab(false, task)))
    })
}

/// At the lowest priority, since tests that have deadlines may be running.
fn lint() -> Outcome {
    let clippy = cargo(&["clippy", "--workspace", "--all-targets", "--locked", "--", "-D", "warnings"]);
    [lab(false, &["lint"]), cargo(&["fmt", "--all", "--check"]), clippy].iter().try_for_each(|command| {
        let mut nice = Command::new("nice");
        nice.args(["-n", "19"]).arg(command.get_program()).args(command.get_args()).current_dir(repository());
        run(nice.envs(command.get_envs().filter_map(|(name, value)| Some((name, value?)))))
    })
}

fn side_by_side(first: impl FnOnce() -> Outcome + Send, second: impl FnOnce() -> Outcome) -> Outcome {
    std::thread::scope(|scope| {
        let first = scope.spawn(first);
        second().and(first.join().expect("running a command does not panic"))
    })
}

/// With `--tests`, so that features are those of `cargo test` and nothing is built twice.
fn build_for_tests() -> Outcome {
    run(&mut cargo(&["build", "--workspace", "--bins", "--tests", "--locked"]))
}

fn prepare_tests() -> Outcome {
    build_for_tests()?;
    side_by_side(|| run(&mut lab(false, &["prepare"])), || run(&mut lab(false, &["build-releases"])))
}

fn run_tests(targets: &[&str], filter: &[&str]) -> Outcome {
    let mut command =
        lab(false, &["servers", "--", env!("CARGO"), "test", "--workspace", "--locked", "--no-fail-fast"]);
    if std::env::var_os("RUST_TEST_THREADS").is_none() {
        // Most tests wait for a server, and each starts several processes.
        let cores = std::thread::available_parallelism().map_or(2, usize::from);
        command.env("RUST_TEST_THREADS", (cores + 1).min(8).to_string());
    }
    run(command.args(targets).arg("--").args(filter))
}

/// Builds, then becomes `opgate-lab`, so that signals and the exit status are its own.
fn hand_over(release: bool, arguments: &[&str]) -> Outcome {
    build_programs(release)?;
    let mut command = lab(release, arguments);
    #[cfg(unix)]
    return Err(format!("cannot start opgate-lab: {}", std::os::unix::process::CommandExt::exec(&mut command)));
    #[cfg(not(unix))]
    run(&mut command)
}

fn build_programs(release: bool) -> Outcome {
    run(cargo(&["build", "--workspace", "--bins", "--locked"]).args(release.then_some("--release")))
}

fn target_directory() -> PathBuf {
    let this = std::env::current_exe().expect("the path of this program");
    this.ancestors().nth(2).expect("this program is in the target directory").to_owned()
}

fn lab(release: bool, arguments: &[&str]) -> Command {
    let mut command =
        Command::new(target_directory().join(if release { "release" } else { "debug" }).join("opgate-lab"));
    command.args(arguments).env("CARGO_MANIFEST_DIR", repository().join("tests"));
    command
}

fn cargo(arguments: &[&str]) -> Command {
    let mut command = Command::new(env!("CARGO"));
    command.args(arguments).current_dir(repository());
    command
}

fn repository() -> PathBuf {
    let package = std::env::var_os("CARGO_MANIFEST_DIR").unwrap_or_else(|| env!("CARGO_MANIFEST_DIR").into());
    Path::new(&package).parent().expect("xtask is inside the repository").to_owned()
}

fn run(command: &mut Command) -> Outcome {
    // `cargo run` describes xtask in these. Some build scripts watch them, and would rebuild on every change of caller.
    for (name, _) in std::env::vars_os() {
        if name.to_str().is_some_and(|name| name.starts_with("CARGO_PKG_")) {
            command.env_remove(name);
        }
    }
    let program = Path::new(command.get_program()).file_name().unwrap_or_default().display().to_string();
    let line = command.get_args().fold(program, |line, argument| format!("{line} {}", argument.display()));
    eprintln!("==> {line}");
    let started = Instant::now();
    let status = command.status().map_err(|error| format!("cannot run `{line}`: {error}"))?;
    eprintln!("    took {} s", started.elapsed().as_secs());
    if status.success() { Ok(()) } else { Err(format!("`{line}` failed")) }
}
