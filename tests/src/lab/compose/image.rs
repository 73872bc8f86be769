//! A container image put together from this machine's programs, with no registry.

use std::fs;
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};
use opgate_tests::programs;
use tempfile::TempDir;

pub struct Image {
    root: TempDir,
}

impl Image {
    /// With a shell, and these programs from PATH.
    pub fn with(tools: &str) -> Result<Self> {
        let image = Self { root: TempDir::new()? };
        fs::set_permissions(image.root.path(), PermissionsExt::from_mode(0o755))?;
        image.writable("/tmp")?;
        image.program(Path::new("/bin/sh"), "/bin/sh")?;
        for tool in tools.split_whitespace() {
            let found =
                programs::on_path(tool).with_context(|| format!("the stand-in images need `{tool}` on PATH"))?;
            image.program(&found, &format!("/usr/bin/{tool}"))?;
        }
        Ok(image)
    }

    /// Adds a program as `name`. It keeps its own path too, from which it finds its libraries.
    pub fn program(&self, program: &Path, name: &str) -> Result<()> {
        let program = program.canonicalize()?;
        self.file(&program, &program)?;
        if program != Path::new(name) {
            symlink(&program, self.place(name)?)?;
        }
        self.libraries(&program)
    }

    pub fn libraries(&self, program: &Path) -> Result<()> {
        // It fails for a static program, which needs none.
        let listing = String::from_utf8(Command::new("ldd").arg(program).output()?.stdout)?;
        let mut libraries = listing.split_whitespace().filter(|word| word.starts_with('/'));
        libraries.try_for_each(|library| self.file(Path::new(library), library))
    }

    pub fn file(&self, from: &Path, to: impl AsRef<Path>) -> Result<()> {
        let (from, to) = (from.canonicalize().with_context(|| from.display().to_string())?, self.place(to)?);
        if !to.exists() && fs::hard_link(&from, &to).is_err() {
            fs::copy(from, to)?;
        }
        Ok(())
    }

    pub fn tree(&self, from: &Path, to: impl AsRef<Path>) -> Result<()> {
        programs::link_tree(from, &self.place(to)?);
        Ok(())
    }

    pub fn script(&self, path: &str, body: &str) -> Result<()> {
        fs::write(self.place(path)?, format!("#!/bin/sh\nset -e\n{body}\n"))?;
        Ok(fs::set_permissions(self.place(path)?, PermissionsExt::from_mode(0o755))?)
    }

    /// An empty folder that any user may write to.
    pub fn writable(&self, path: &str) -> Result<()> {
        fs::create_dir_all(self.place(path)?)?;
        Ok(fs::set_permissions(self.place(path)?, PermissionsExt::from_mode(0o1777))?)
    }

    /// Gives it to Docker, with further Dockerfile instructions.
    pub fn import(self, name: &str, instructions: &[&str]) -> Result<()> {
        let mut tar = Command::new("tar");
        let mut tar =
            tar.args(["--owner=0", "--group=0", "-c", "."]).current_dir(&self.root).stdout(Stdio::piped()).spawn()?;
        let mut import = Command::new("docker");
        import.args(["import", "--change=ENV PATH=/usr/local/bin:/usr/bin:/bin"]);
        import.args(instructions.iter().map(|instruction| format!("--change={instruction}"))).args(["-", name]);
        programs::run(import.stdin(tar.stdout.take().expect("a pipe")));
        ensure!(tar.wait()?.success(), "cannot pack {name}");
        Ok(())
    }

    fn place(&self, path: impl AsRef<Path>) -> Result<PathBuf> {
        let file = self.root.path().join(path.as_ref().strip_prefix("/")?);
        fs::create_dir_all(file.parent().expect("inside the root"))?;
        Ok(file)
    }
}
