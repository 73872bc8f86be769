//! Watches the room on the private NATS server's disk.
//!
//! A write that finds the disk full makes NATS hang or turn JetStream off, so writes are held back before that.

use std::{
    path::{Path, PathBuf},
    time::Duration,
};

use bytesize::ByteSize;
use opgate_bus::{Bus, Fault, Shortage, aligned};
use tokio::sync::watch;

/// The room below which sources wait. On a small disk it is a quarter of the disk.
const RESERVE: u64 = 128 << 20;
const POLL: Duration = Duration::from_millis(100);
/// Within a few reserves of full. A backlog can take the room between two levels in less than `POLL`.
const CLOSE_POLL: Duration = Duration::from_millis(5);

pub struct Disk {
    directory: PathBuf,
    /// With the room that ends it.
    shortage: watch::Sender<Option<(Shortage, u64)>>,
}

#[derive(Clone, Copy)]
struct Space {
    free: u64,
    total: u64,
}

impl Disk {
    pub fn of(directory: &Path) -> Self {
        Self { directory: directory.to_owned(), shortage: watch::Sender::new(None) }
    }

    /// Measures the room now. A disk that cannot be measured counts as having room.
    pub fn is_full(&self) -> bool {
        let space = Space::of(&self.directory);
        self.shortage.send_if_modified(|known| {
            let before = known.map(|(shortage, _)| shortage);
            let now = space.and_then(|space| Some((space.shortage(before)?, with_margin(space.reserve()))));
            std::mem::replace(known, now) != now
        });
        is_full(&self.shortage.borrow())
    }

    /// Waits until [`Self::watch`] finds the disk full, or not full.
    pub async fn until_full_is(&self, wanted: bool) {
        drop(self.shortage.subscribe().wait_for(|shortage| is_full(shortage) == wanted).await);
    }

    /// Keeps measuring, and tells the bus and the log of each change.
    pub async fn watch(&self, bus: &Bus) -> ! {
        let mut told = None;
        loop {
            self.is_full();
            let now = *self.shortage.borrow();
            if std::mem::replace(&mut told, now) != now {
                let shortage = now.map(|(shortage, needed)| (shortage, self.fault(shortage, needed)));
                match &shortage {
                    Some((_, fault)) => tracing::warn!("{fault}"),
                    None => tracing::info!("the disk of the data directory has room again"),
                }
                bus.set_shortage(shortage);
            }
            let is_close = Space::of(&self.directory).is_some_and(|space| space.free < 3 * space.reserve());
            tokio::time::sleep(if is_close { CLOSE_POLL } else { aligned(POLL) }).await;
        }
    }

    fn fault(&self, shortage: Shortage, needed: u64) -> Fault {
        let cause = match shortage {
            Shortage::HoldsSources => "is almost full, so new changes wait in MongoDB",
            Shortage::HoldsQueues => "is almost full, so only the events in sinks' queues are delivered",
            Shortage::HoldsAll => "is full, so NATS is stopped and nothing is delivered",
        };
        Fault::new(format!("the disk of the data directory {cause}")).fix(format!(
            "give {} at least {} of free space before the oplog runs out, and Opgate goes on by itself",
            self.directory.display(),
            ByteSize(needed)
        ))
    }
}

fn is_full(shortage: &Option<(Shortage, u64)>) -> bool {
    matches!(shortage, Some((Shortage::HoldsAll, _)))
}

/// A shortage ends at more room than it began at, so that it does not come and go with each write.
fn with_margin(room: u64) -> u64 {
    room + room / 4
}

impl Space {
    #[cfg(unix)]
    fn of(directory: &Path) -> Option<Self> {
        let disk = rustix::fs::statvfs(directory).ok().filter(|disk| disk.f_blocks > 0)?;
        // A file system that has no fixed number of inodes reports none.
        let has_inodes = disk.f_files == 0 || disk.f_favail > 64;
        let free = if has_inodes { disk.f_bavail.saturating_mul(disk.f_frsize) } else { 0 };
        Some(Self { free, total: disk.f_blocks.saturating_mul(disk.f_frsize) })
    }

    #[cfg(windows)]
    fn of(directory: &Path) -> Option<Self> {
        use std::os::windows::ffi::OsStrExt;

        use windows_sys::Win32::Storage::FileSystem::GetDiskFreeSpaceExW;

        // The path of a network share must end in a backslash, which `join` adds.
        let path: Vec<u16> = directory.join("").as_os_str().encode_wide().chain([0]).collect();
        let (mut free, mut total) = (0, 0);
        // SAFETY: the path ends in a zero, two pointers are to live numbers, and the last may be null.
        let done = unsafe { GetDiskFreeSpaceExW(path.as_ptr(), &mut free, &mut total, std::ptr::null_mut()) };
        (done != 0 && total > 0).then_some(Self { free, total })
    }

    fn reserve(self) -> u64 {
        RESERVE.min(self.total / 4)
    }

    fn shortage(self, before: Option<Shortage>) -> Option<Shortage> {
        let levels = [(Shortage::HoldsAll, 8), (Shortage::HoldsQueues, 2), (Shortage::HoldsSources, 1)];
        levels.into_iter().find_map(|(shortage, part)| {
            let room = self.reserve() / part;
            (self.free < if before >= Some(shortage) { with_margin(room) } else { room }).then_some(shortage)
        })
    }
}

#[cfg(test)]
mod tests {
    use super::{Shortage::*, *};

    #[test]
    fn this_system_measures_a_disk() {
        let space = Space::of(Path::new(".")).unwrap();
        assert!(space.total > 0 && space.free <= space.total);
    }

    #[test]
    fn a_shortage_grows_as_the_disk_fills_and_ends_with_a_margin() {
        let mut shortage = None;
        for (free_mib, expected) in [
            (130, None),
            (127, Some(HoldsSources)),
            (63, Some(HoldsQueues)),
            (15, Some(HoldsAll)),
            (19, Some(HoldsAll)),
            (21, Some(HoldsQueues)),
            (130, Some(HoldsSources)),
            (160, None),
        ] {
            shortage = Space { free: free_mib << 20, total: 1 << 40 }.shortage(shortage);
            assert_eq!(shortage, expected, "{free_mib} MiB");
        }
    }
}
