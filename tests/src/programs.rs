//! Where the programs under test and their servers are, and installing those that are missing.

use std::fs::File;
use std::path::{Path, PathBuf};
use std::process::Command;

use crate::names::repository;

pub const MONGODB_VERSION: &str = "8.0.23";
pub const OPENSEARCH_VERSION: &str = "3.5";
const GRPCURL_VERSION: &str = "1.9";

/// One of Opgate's binaries: in `OPGATE_TEST_BIN_DIR`, or else in the target directory that holds this program.
pub fn binary(name: &str) -> PathBuf {
    if let Some(directory) = std::env::var_os("OPGATE_TEST_BIN_DIR") {
        return Path::new(&directory).join(name);
    }
    let this = std::env::current_exe().unwrap();
    let directory = this.parent().unwrap();
    if directory.ends_with("deps") { directory.with_file_name(name) } else { directory.join(name) }
}

pub fn grpcurl() -> PathBuf {
    conda("grpcurl", GRPCURL_VERSION).join("bin/grpcurl")
}

/// The prefix of a conda-forge package, installed on first use. `version` may name a build too, as in `1.2=cpu*`.
pub fn conda(package: &str, version: &str) -> PathBuf {
    let prefix = cache().join(format!("{package}-{}", version.replace('=', "-").replace('*', "")));
    let _alone = lock(&prefix);
    // Written last, so an interrupted installation is done again.
    if !prefix.join("conda-meta/history").metadata().is_ok_and(|history| history.len() > 0) {
        let mut create = crate::micromamba::command();
        eprintln!("Installing {package} {version} into {}", prefix.display());
        std::fs::remove_dir_all(&prefix).ok();
        create.args(["create", "--yes", "--quiet", "--override-channels", "--channel", "conda-forge", "--prefix"]);
        run(create.arg(&prefix).arg(format!("{package}={version}")));
    }
    prefix
}

/// The `python` of an environment that holds a pinned requirements file, given relative to the repository.
/// The environment's other programs are beside it.
pub fn python(requirements: &str) -> PathBuf {
    let file = repository().join(requirements);
    let wanted = std::fs::read_to_string(&file).unwrap_or_else(|error| panic!("{}: {error}", file.display()));
    let prefix = cache().join(format!("python-{}", requirements.trim_end_matches(".txt").replace('/', "-")));
    let (python, installed) = (prefix.join("bin/python"), prefix.join("requirements.txt"));
    let _alone = lock(&prefix);
    if std::fs::read_to_string(&installed).ok().as_ref() != Some(&wanted) {
        eprintln!("Installing {requirements} into {}", prefix.display());
        run(Command::new("python3").args(["-m", "venv", "--clear"]).arg(&prefix));
        run(Command::new(&python).args(["-m", "pip", "install", "-q", "--disable-pip-version-check", "-r"]).arg(file));
        std::fs::write(installed, wanted).unwrap();
    }
    python
}

/// Installs Debian's `package` unless `program` is on PATH. Without root or apt, says what to install.
pub fn debian(program: &str, package: &str) {
    if on_path(program).is_some() {
        return;
    }
    assert!(
        rustix::process::geteuid().is_root() && on_path("apt-get").is_some(),
        "`{program}` is not on PATH. Install it, on Debian or Ubuntu with `sudo apt-get install {package}`"
    );
    eprintln!("Installing {package}");
    run(Command::new("apt-get").args(["update", "-qq"]));
    let mut install = Command::new("apt-get");
    run(install.env("DEBIAN_FRONTEND", "noninteractive").args(["install", "-qqy", "--no-install-recommends", package]));
}

/// The `nats-server` for a cluster, which must be 2.10.27 or later: the one on PATH, or else Debian 13's.
pub fn cluster_nats() -> PathBuf {
    let is_recent = |program: &PathBuf| {
        let version = run(Command::new(program).arg("--version"));
        let numbers: Vec<u32> = version.trim().split(['v', '.', '-']).filter_map(|part| part.parse().ok()).collect();
        numbers >= vec![2, 10, 27]
    };
    let installed = on_path("nats-server").filter(is_recent);
    installed.unwrap_or_else(|| debian_suite("nats-server", "trixie").join("usr/sbin/nats-server"))
}

/// The files of a package from another Debian suite, unpacked on first use. The system's packages are not touched.
pub fn debian_suite(package: &str, suite: &str) -> PathBuf {
    let prefix = cache().join(format!("{package}-{suite}"));
    let _alone = lock(&prefix);
    if prefix.exists() {
        return prefix;
    }
    assert!(on_path("apt-get").is_some(), "install {package} in the version of Debian {suite}, or a later one");
    eprintln!("Unpacking {package} from Debian {suite} into {}", prefix.display());
    let mirrors = || run(Command::new("apt-get").args(["indextargets", "--format", "$(REPO_URI)", "Label: Debian"]));
    // A container's image usually has no package lists.
    if mirrors().is_empty() && rustix::process::geteuid().is_root() {
        run(Command::new("apt-get").args(["update", "-qq"]));
    }
    let sources = mirrors();
    let mirror = sources.lines().next().expect("apt knows no Debian mirror; run `sudo apt-get update`");
    let work = tempfile::tempdir_in(cache()).unwrap();
    let path = |name: &str| work.path().join(name);
    std::fs::create_dir_all(path("lists/partial")).unwrap();
    let source = format!("deb [signed-by=/usr/share/keyrings/debian-archive-keyring.gpg] {mirror} {suite} main\n");
    std::fs::write(path("sources.list"), source).unwrap();
    let folders = [("Etc::SourceList", "sources.list"), ("Etc::SourceParts", "none"), ("State::Lists", "lists")];
    for arguments in [&["update"][..], &["download", package]] {
        let options = folders.into_iter().chain([("Cache", ".")]);
        let options = options.map(|(key, name)| format!("--option=Dir::{key}={}", path(name).display()));
        run(Command::new("apt-get").args(options).arg("-qq").args(arguments).current_dir(work.path()));
    }
    let mut files = std::fs::read_dir(work.path()).unwrap().map(|entry| entry.unwrap().path());
    let archive = files.find(|file| file.extension().is_some_and(|extension| extension == "deb")).unwrap();
    run(Command::new("dpkg").arg("--extract").arg(archive).arg(path("files")));
    std::fs::rename(path("files"), &prefix).unwrap();
    prefix
}

/// Looks in `/usr/sbin` too, where Debian puts `nats-server` and most users' PATH does not lead.
pub fn on_path(program: &str) -> Option<PathBuf> {
    let path = std::env::var_os("PATH").unwrap_or_default();
    let directories = std::env::split_paths(&path).chain(["/usr/sbin".into()]);
    directories.map(|directory| directory.join(program)).find(|file| file.is_file())
}

/// Runs a command to its end, and fails with its output unless it succeeds.
pub fn run(command: &mut Command) -> String {
    let output = command.output().unwrap_or_else(|error| panic!("cannot run {command:?}: {error}"));
    let stdout = String::from_utf8_lossy(&output.stdout).into_owned();
    assert!(output.status.success(), "{command:?} failed:\n{stdout}{}", String::from_utf8_lossy(&output.stderr));
    stdout
}

/// Copies a tree, by hard links where the file system allows them.
pub fn link_tree(from: &Path, to: &Path) {
    if !Command::new("cp").arg("-al").arg(from).arg(to).output().is_ok_and(|output| output.status.success()) {
        std::fs::remove_dir_all(to).ok();
        run(Command::new("cp").arg("-a").arg(from).arg(to));
    }
}

/// `~/.cache/opgate-servers`.
pub fn cache() -> PathBuf {
    let cache = std::env::home_dir().expect("a home directory").join(".cache/opgate-servers");
    std::fs::create_dir_all(&cache).unwrap();
    cache
}

/// Held until it is dropped, so that one process at a time installs into `prefix`.
pub(crate) fn lock(prefix: &Path) -> File {
    let lock = File::create(prefix.with_added_extension("lock")).unwrap();
    lock.lock().unwrap();
    lock
}
