//! Earlier releases, which today's build must stay compatible with. Each has a file in `tests/fixtures/releases` that
//! is named after its commit and lists its interface.

use std::collections::BTreeSet;
use std::ffi::OsString;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use crate::programs::{self, run};
use crate::{binaries, fixture, repository};

pub struct Release {
    pub commit: String,
}

impl Release {
    pub fn all() -> Vec<Self> {
        let files = fs::read_dir(fixture("releases")).unwrap().map(|entry| entry.unwrap().path());
        let commits: BTreeSet<_> = files.map(|file| file.file_stem().unwrap().to_str().unwrap().to_owned()).collect();
        assert!(!commits.is_empty(), "tests/fixtures/releases is empty");
        commits.into_iter().map(|commit| Self { commit }).collect()
    }

    /// What [`crate::interface::describe`] gave for it.
    pub fn interface(&self) -> BTreeSet<String> {
        let listing = fs::read_to_string(fixture(&format!("releases/{}.txt", self.commit))).unwrap();
        listing.lines().map(str::to_owned).collect()
    }

    /// The directory of its binaries. They are built from git history on first use, and kept in the cache.
    pub fn binaries(&self) -> PathBuf {
        let directory = programs::cache().join(format!("opgate-{}", self.commit));
        let _alone = programs::lock(&directory);
        if !directory.exists() {
            eprintln!("Building the release {} into {}", self.commit, directory.display());
            let work = tempfile::Builder::new().prefix("build-").tempdir_in(programs::cache()).unwrap();
            // Moved into place last, so an interrupted build is done again.
            fs::rename(self.build(work.path()), &directory).unwrap();
        }
        directory
    }

    fn build(&self, work: &Path) -> PathBuf {
        let [archive, source, target, built] = ["source.tar", "source", "target", "bin"].map(|name| work.join(name));
        let mut export = Command::new("git");
        export.current_dir(repository()).args(["archive", &self.commit, "--output"]).arg(&archive);
        assert!(
            export.status().unwrap().success(),
            "cannot export the release {}. If this is a shallow clone, run `git fetch --unshallow`",
            self.commit
        );
        fs::create_dir(&source).unwrap();
        run(Command::new("tar").arg("-xf").arg(archive).current_dir(&source));

        copy_dependencies(&target.join("debug"));
        let mut cargo = Command::new(std::env::var_os("CARGO").unwrap_or("cargo".into()));
        // These give dependencies the features that they have in today's tests, so the copied ones are used.
        cargo.args(["build", "--workspace", "--bins", "--examples", "--features", "tokio/test-util"]);
        cargo.args(["--locked", "--target-dir"]).arg(&target);
        let status = cargo.current_dir(source).env("CARGO_INCREMENTAL", "0").status().unwrap();
        assert!(status.success(), "the release {} does not build", self.commit);

        fs::create_dir(&built).unwrap();
        // An earlier release may lack a binary that was added since.
        for binary in binaries().iter().filter(|binary| target.join("debug").join(binary).exists()) {
            fs::rename(target.join("debug").join(binary), built.join(binary)).unwrap();
        }
        built
    }
}

/// Copies the compiled dependencies from this program's target directory, which saves most of the build. That
/// directory cannot be shared, because Cargo would take today's build of an Opgate crate for the release's.
fn copy_dependencies(to: &Path) {
    let this = std::env::current_exe().unwrap();
    let Some(from) = this.ancestors().find(|directory| directory.join(".fingerprint").exists()) else { return };
    let is_dependency = |name: &OsString| !["opgate", "e2e-"].iter().any(|own| name.to_string_lossy().contains(own));
    for folder in [".fingerprint", "build", "deps"] {
        let (from, to) = (from.join(folder), to.join(folder));
        let names = fs::read_dir(&from).unwrap().map(|entry| entry.unwrap().file_name()).filter(is_dependency);
        fs::create_dir_all(&to).unwrap();
        run(Command::new("cp").current_dir(from).arg("-a").args(names).arg(to));
    }
}
