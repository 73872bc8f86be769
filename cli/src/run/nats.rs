//! Keeps the private NATS server of `opgate run` working. The server is replaced when it ends or hangs, and is stopped
//! while its disk is full.

use std::{
    fs::{self, File},
    path::Path,
    pin::pin,
    time::Duration,
};

use anyhow::{Context, bail};
use opgate_bus::Bus;
use tokio::time::{sleep, timeout};

use super::{
    disk::Disk,
    lock::try_lock,
    server::{HANG_SECONDS, Server, Settings},
};

const SECOND: Duration = Duration::from_secs(1);

pub struct PrivateNats {
    settings: Settings,
    disk: Disk,
    server: Option<Server>,
    _lock: File,
}

impl PrivateNats {
    /// On a full disk this starts no server, and [`Self::keep_alive`] does so once there is room.
    pub async fn start(directory: &Path) -> anyhow::Result<Self> {
        let unusable =
            || format!("cannot use {} as the data directory; choose another with --data-dir", directory.display());
        let notice = notice_if_new(directory);
        let mut builder = fs::DirBuilder::new();
        #[cfg(unix)]
        std::os::unix::fs::DirBuilderExt::mode(&mut builder, 0o700);
        builder.recursive(true).create(directory).with_context(unusable)?;
        let Some(lock) = try_lock(&directory.join("opgate.lock")).with_context(unusable)? else {
            let fix = "run `opgate apply` to change its config, or give this one its own --data-dir";
            bail!("another `opgate run` is using {}; {fix}", directory.display());
        };
        if let Some(notice) = notice {
            tracing::info!("{notice}");
        }
        let (settings, disk) = (Settings::choose(directory).await?, Disk::of(directory));
        Ok(Self { server: launch(&settings, &disk).await?, settings, disk, _lock: lock })
    }

    pub fn url(&self) -> String {
        self.settings.url()
    }

    /// Returns only if a server cannot be started.
    pub async fn keep_alive(&mut self, bus: &Bus) -> anyhow::Error {
        let Self { settings, disk, server, .. } = self;
        let replace = async {
            loop {
                if let Some(running) = server {
                    tokio::select! {
                        () = running.ended() => tracing::warn!("nats-server ended; starting it again"),
                        () = hung(bus) => tracing::warn!("nats-server has not answered for {HANG_SECONDS} s; replacing it"),
                        () = disk.until_full_is(true) => {}
                    }
                    // What NATS has confirmed survives this, and a clean stop would need room and a server that works.
                    running.kill().await;
                    *server = None;
                }
                sleep(SECOND / 5).await;
                disk.until_full_is(false).await;
                match launch(settings, disk).await {
                    Ok(launched) => *server = launched,
                    Err(error) => return error,
                }
            }
        };
        tokio::select! { biased; never = disk.watch(bus) => never, error = replace => error }
    }

    pub async fn stop(self) {
        if let Some(server) = self.server {
            server.stop().await;
        }
    }
}

/// None if it is to be tried again later.
async fn launch(settings: &Settings, disk: &Disk) -> anyhow::Result<Option<Server>> {
    if disk.is_full() {
        return Ok(None);
    }
    settings.launch().await.or_else(|error| if disk.is_full() { Ok(None) } else { Err(error) })
}

/// Returns once JetStream has stopped answering.
async fn hung(bus: &Bus) {
    'answering: loop {
        let mut answer = pin!(async {
            sleep(opgate_bus::aligned(SECOND)).await;
            while !bus.is_jetstream_alive().await {
                sleep(SECOND / 5).await;
            }
        });
        // Seconds are counted one by one, so a freeze of this process or of the machine counts as one, however long.
        for _ in 0..=HANG_SECONDS {
            if timeout(SECOND, &mut answer).await.is_ok() {
                continue 'answering;
            }
        }
        return;
    }
}

/// The default data directory is relative, so a start from another directory has no checkpoints and misses changes.
fn notice_if_new(directory: &Path) -> Option<String> {
    if fs::read_dir(directory).is_ok_and(|mut entries| entries.next().is_some()) {
        return None;
    }
    let directory = std::path::absolute(directory).unwrap_or_else(|_| directory.to_owned());
    Some(format!("this is a first run in {}; to continue an earlier run, give its --data-dir", directory.display()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_missing_or_empty_data_directory_is_a_first_run() {
        let directory = tempfile::tempdir().unwrap();
        assert!(notice_if_new(&directory.path().join("missing")).is_some());
        assert!(notice_if_new(directory.path()).unwrap().contains("--data-dir"));
        fs::write(directory.path().join("opgate.lock"), "").unwrap();
        assert_eq!(notice_if_new(directory.path()), None);
    }
}
