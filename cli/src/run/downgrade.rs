//! Keeps an old `nats-server` from opening a store that a newer one has written.
//!
//! NATS 2.10 changed the store's format. A server before 2.9.22 starts on it without an error, and misreads it.

use std::{fs::File, io::Read, path::Path, process::Stdio};

use anyhow::{Context, bail};
use tokio::process::Command;

type Version = [u32; 3];

const NEW_FORMAT: Version = [2, 10, 0];
const READS_NEW_FORMAT: Version = [2, 9, 22];
/// The server logs its version in its first lines.
const LOG_START_BYTES: u64 = 4096;

/// Call it before the former server's log is replaced.
pub async fn check(directory: &Path, program: &Path) -> anyhow::Result<()> {
    let Some([major, minor, _]) = writer_of_new_format(directory) else { return Ok(()) };
    let output = Command::new(program).arg("-v").stdin(Stdio::null()).kill_on_drop(true).output().await;
    let output = output.with_context(|| format!("cannot start {}", program.display()))?;
    if is_too_old(&output.stdout) {
        bail!(
            "{} was last used by NATS {major}.{minor}, and {} is too old to read it. Put `nats-server` \
             {major}.{minor} or later beside `opgate`",
            directory.display(),
            program.display()
        );
    }
    Ok(())
}

/// The version of the store's last server, if it writes the new format.
fn writer_of_new_format(directory: &Path) -> Option<Version> {
    // A server that failed to start may have left an empty log.
    let last = ["nats.log", "nats.log.1"].into_iter().find_map(|log| logged_version(&directory.join(log)));
    last.filter(|last| *last >= NEW_FORMAT)
}

/// Takes the output of `nats-server -v`.
fn is_too_old(output: &[u8]) -> bool {
    version_after("nats-server:", output).is_some_and(|version| version < READS_NEW_FORMAT)
}

fn logged_version(log: &Path) -> Option<Version> {
    let mut start = Vec::new();
    File::open(log).ok()?.take(LOG_START_BYTES).read_to_end(&mut start).ok()?;
    version_after("Version:", &start)
}

fn version_after(label: &str, text: &[u8]) -> Option<Version> {
    let text = String::from_utf8_lossy(text);
    let word = text.split_once(label)?.1.split_whitespace().next()?;
    let mut numbers = word.trim_start_matches('v').split(['.', '-']).map(|number| number.parse::<u32>().ok());
    Some([numbers.next()??, numbers.next()??, numbers.next()??])
}

#[cfg(test)]
mod tests {
    use std::fs;

    use super::*;

    #[test]
    fn the_newest_log_with_a_version_tells_the_format() {
        let directory = tempfile::tempdir().unwrap();
        let write = |name: &str, text: &str| fs::write(directory.path().join(name), text).unwrap();
        assert_eq!(writer_of_new_format(directory.path()), None);
        write("nats.log", "");
        write("nats.log.1", "[7] [INF] Starting nats-server\n[7] [INF]   Version:  2.10.27\n");
        assert_eq!(writer_of_new_format(directory.path()), Some([2, 10, 27]));
        write("nats.log", "[8] [INF]   Version:  2.9.10\n");
        assert_eq!(writer_of_new_format(directory.path()), None);
    }

    #[test]
    fn only_a_server_before_2_9_22_is_too_old() {
        for (version, expected) in [("2.9.10", true), ("2.9.22", false), ("2.10.0-RC.1", false), ("unknown", false)] {
            assert_eq!(is_too_old(format!("nats-server: v{version}\n").as_bytes()), expected, "{version}");
        }
    }
}
