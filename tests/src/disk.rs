//! A small disk that can really be filled: a tmpfs in a mount namespace of its own, so that it needs no root and
//! cannot be left behind.

use std::fs::{self, File};
use std::io::Write;
use std::path::PathBuf;
use std::process::Command;

use tempfile::TempDir;

use crate::{Process, output};

pub struct SmallDisk {
    /// Keeps the namespace alive. Other processes reach the disk through its entry in `/proc`.
    holder: Process,
    mount_point: TempDir,
}

impl SmallDisk {
    pub async fn mount(mebibytes: u64) -> Self {
        let mount_point = tempfile::Builder::new().prefix("opgate-disk-").tempdir().unwrap();
        let script = format!("mount -t tmpfs -o size={mebibytes}m tmpfs \"$0\" && echo mounted && exec sleep infinity");
        let mut command = Command::new("unshare");
        command.args(["--map-root-user", "--mount", "sh", "-c", &script]).arg(mount_point.path());
        let holder = Process::spawn("a small disk", command);
        holder.wait_for_log("mounted\n").await;
        Self { holder, mount_point }
    }

    /// A path on the disk.
    pub fn path(&self, name: &str) -> PathBuf {
        format!("/proc/{}/root{}/{name}", self.holder.id(), self.mount_point.path().display()).into()
    }

    pub async fn resize(&self, mebibytes: u64) {
        let mut command = Command::new("nsenter");
        command.args(["--user", "--mount", "--preserve-credentials", "--target", &self.holder.id().to_string()]);
        command.args(["mount", "--options-mode=ignore", "-o", &format!("remount,size={mebibytes}m")]);
        command.arg(self.mount_point.path());
        output(command).await.success();
    }

    /// Writes another program's file, until only this much is free.
    pub fn fill(&self, leave_mebibytes: u64) {
        let mut filler = File::options().create(true).append(true).open(self.path("filler")).unwrap();
        let free = || rustix::fs::statvfs(self.path("")).map(|disk| disk.f_bavail * disk.f_frsize).unwrap();
        while free() > leave_mebibytes << 20 && filler.write_all(&[1; 1 << 16]).is_ok() {}
    }

    pub fn make_room(&self) {
        fs::remove_file(self.path("filler")).unwrap();
    }
}
