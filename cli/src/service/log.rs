//! A service has no terminal, so its standard error is a file in the data directory.

use std::{
    fs::{self, File},
    io,
    os::windows::io::AsRawHandle,
    path::Path,
    thread,
    time::Duration,
};

use windows_sys::Win32::System::Console::{STD_ERROR_HANDLE, SetStdHandle};

pub const FILE: &str = "opgate.log";
/// A log that has passed this size replaces the previous one.
const MAX_BYTES: u64 = 16 << 20;
const CHECK_EVERY: Duration = Duration::from_secs(10);

pub fn redirect_stderr(directory: &Path) -> io::Result<()> {
    let path = directory.join(FILE);
    let mut current = open_as_stderr(&path)?;
    let rotate = move || {
        // A thread may be about to write to the previous file, so that stays open until the next check.
        let mut previous = None;
        loop {
            thread::sleep(CHECK_EVERY);
            drop(previous.take());
            if current.metadata().is_ok_and(|file| file.len() > MAX_BYTES) {
                // If a viewer prevents the renaming, the same file is opened again and goes on growing.
                drop(fs::rename(&path, path.with_added_extension("1")));
                previous = open_as_stderr(&path).ok().map(|next| std::mem::replace(&mut current, next));
            }
        }
    };
    thread::Builder::new().name("log-rotation".into()).spawn(rotate).map(drop)
}

fn open_as_stderr(path: &Path) -> io::Result<File> {
    let file = File::options().read(true).append(true).create(true).open(path)?;
    // SAFETY: the caller keeps the file open for as long as it is the standard error.
    if unsafe { SetStdHandle(STD_ERROR_HANDLE, file.as_raw_handle()) } == 0 {
        return Err(io::Error::last_os_error());
    }
    Ok(file)
}
