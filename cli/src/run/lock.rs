//! A lock on a file. It lasts until every copy of the file's handle is closed, also one that a child has inherited.

use std::{fs::File, io, path::Path};

/// None if the lock is held.
#[cfg(unix)]
pub fn try_lock(path: &Path) -> io::Result<Option<File>> {
    let file = File::create(path)?;
    match file.try_lock() {
        Ok(()) => Ok(Some(file)),
        Err(std::fs::TryLockError::WouldBlock) => Ok(None),
        Err(error) => Err(error.into()),
    }
}

/// None if the lock is held. `File::try_lock` would last only as long as this process, so the lock is a handle that
/// allows no other writer.
#[cfg(windows)]
pub fn try_lock(path: &Path) -> io::Result<Option<File>> {
    use std::os::windows::fs::OpenOptionsExt;

    use windows_sys::Win32::{Foundation::ERROR_SHARING_VIOLATION, Storage::FileSystem::FILE_SHARE_READ};

    match File::options().write(true).create(true).truncate(false).share_mode(FILE_SHARE_READ).open(path) {
        Err(error) if error.raw_os_error() == Some(ERROR_SHARING_VIOLATION as i32) => Ok(None),
        opened => opened.map(Some),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_lock_lasts_until_its_last_copy_is_closed() {
        let directory = tempfile::tempdir().unwrap();
        let path = directory.path().join("lock");
        let first = try_lock(&path).unwrap().unwrap();
        let copy = first.try_clone().unwrap();
        drop(first);
        assert!(try_lock(&path).unwrap().is_none());
        drop(copy);
        assert!(try_lock(&path).unwrap().is_some());
    }
}
