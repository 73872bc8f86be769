//! How a config is applied, and which version of the file of `-c` it is.

use opgate_proto::bus::{Applied, Deployment};

#[derive(Clone, Copy, Default)]
pub struct Options {
    pub dry_run: bool,
    pub force: bool,
    pub reindex: bool,
    pub keep_old: bool,
    /// Set for the file of `-c`, which is applied only when its text changes.
    pub file: Option<FileVersion>,
    /// The config in force stays, and is only resolved again.
    pub keeps_text: bool,
    /// For a rollback, the revision whose config is applied again.
    pub rollback_to: Option<u64>,
}

impl Options {
    pub fn keeps_text_of(self, record: &Deployment) -> bool {
        self.keeps_text || self.file.is_some_and(|file| file.text == record.file_hash)
    }

    /// What the history says about the config `name`. `keeps_text` means that only the values of variables are new.
    pub fn applied(self, revision: u64, name: &str, keeps_text: bool) -> Applied {
        let origin = match self.rollback_to {
            Some(earlier) => format!("rollback to revision {earlier}"),
            None if keeps_text => "start with new values of variables".to_owned(),
            None if self.file.is_some() => format!("start with {name:.200}"),
            None => format!("apply of {name:.200}"),
        };
        Applied { revision, time: opgate_bus::now_ms(), origin }
    }

    pub fn is_start(self) -> bool {
        self.keeps_text || self.file.is_some()
    }
}

/// The hashes of a file's text and of its variables' values. Only a new text replaces an `opgate apply`.
#[derive(Clone, Copy, PartialEq)]
pub(crate) struct FileVersion {
    pub text: u64,
    pub values: u64,
}

impl FileVersion {
    pub fn last_applied(record: &Deployment) -> Self {
        Self { text: record.file_hash, values: record.file_values_hash }
    }

    /// Between replicas, the same text with other values counts as another file.
    pub fn id(self) -> u64 {
        self.text ^ self.values
    }
}

/// The ids of the files that were first applied after this one. Empty for a file that was never applied.
pub(super) fn newer_files(record: &Deployment, file: FileVersion) -> Vec<u64> {
    record.applied_files.iter().copied().skip_while(|applied| *applied != file.id()).skip(1).collect()
}
