//! What a process has used, read from Linux's `/proc`.

use std::time::Duration;

/// A process by its id. One that has ended counts as nothing.
#[derive(Clone, Copy)]
pub struct Usage(pub u32);

impl Usage {
    /// The most bytes that were ever resident.
    pub fn peak_memory(self) -> u64 {
        self.kilobytes("VmHWM:") * 1024
    }

    /// The bytes resident now.
    pub fn memory(self) -> u64 {
        self.kilobytes("VmRSS:") * 1024
    }

    /// User and system time so far.
    pub fn cpu(self) -> Duration {
        // Linux reports it in hundredths of a second, whatever its own tick.
        Duration::from_millis(self.stat().iter().skip(11).take(2).sum::<u64>() * 10)
    }

    pub fn open_files(self) -> usize {
        std::fs::read_dir(format!("/proc/{}/fd", self.0)).map_or(0, Iterator::count)
    }

    /// Its children, and theirs.
    pub fn descendants(self) -> Vec<Self> {
        let entries = std::fs::read_dir("/proc").expect("Linux").flatten();
        let all = entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok()).map(Self);
        let children = all.filter(|process| process.stat().get(1) == Some(&self.0.into()));
        children.flat_map(|child| [vec![child], child.descendants()].concat()).collect()
    }

    /// The fields after the program's name.
    fn stat(self) -> Vec<u64> {
        let stat = self.read("stat");
        stat.rsplit(')').next().unwrap_or("").split_whitespace().map(|field| field.parse().unwrap_or(0)).collect()
    }

    fn kilobytes(self, field: &str) -> u64 {
        let status = self.read("status");
        status.lines().find_map(|line| line.strip_prefix(field)?.split_whitespace().next()?.parse().ok()).unwrap_or(0)
    }

    fn read(self, name: &str) -> String {
        std::fs::read_to_string(format!("/proc/{}/{name}", self.0)).unwrap_or_default()
    }
}
