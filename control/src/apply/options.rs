//! How a config is applied, and which version of the file of `-c` it is.

use opgate_config::ConfigSource;
use opgate_proto::bus::{Applied, Deployment};

const REMEMBERED_ROLLBACKS: usize = 50;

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
        self.keeps_text || self.has_rolled_back_file(record) || self.file.is_some_and(|it| it.text == record.file_hash)
    }

    pub fn has_rolled_back_file(self, record: &Deployment) -> bool {
        self.file.is_some_and(|file| record.rolled_back.contains(&file.text))
    }

    /// The file of `-c` may still hold the config that a rollback replaces. So that config is remembered, until it is
    /// applied again or a start shows that the file has been corrected.
    pub fn note_rollback(self, record: &mut Deployment, old: &ConfigSource, new: &ConfigSource) {
        if self.file.is_some() && !self.has_rolled_back_file(record) {
            record.rolled_back.clear();
        }
        if !self.is_start() {
            let (rolled_back, new) = (&mut record.rolled_back, FileVersion::of(new).text);
            rolled_back.extend(self.rollback_to.map(|_| FileVersion::of(old).text));
            rolled_back.retain(|text| *text != new);
            rolled_back.drain(..rolled_back.len().saturating_sub(REMEMBERED_ROLLBACKS));
        }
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
    pub fn of(config: &ConfigSource) -> Self {
        let hash = |json: serde_json::Value| xxhash_rust::xxh3::xxh3_64(json.to_string().as_bytes());
        let values = if config.values.is_empty() { 0 } else { hash(serde_json::json!(config.values)) };
        Self { text: hash(serde_json::json!([config.text, config.files])), values }
    }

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
