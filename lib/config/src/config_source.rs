//! A config as it is stored: its text and scripts as written, and the values of its non-secret variables.

mod variables;

use std::{
    collections::{BTreeMap, BTreeSet},
    fs::File,
    io::{self, Read},
    path::Path,
    sync::{Arc, Mutex, PoisonError},
};

use serde::{Deserialize, Serialize};

use crate::{EnvString, ResolveError, env_string};

/// The size limit for the config and its scripts together, which are stored in one NATS message.
pub(crate) const MAX_BYTES: usize = 512 * 1024;

#[derive(Clone, Serialize, Deserialize)]
pub struct ConfigSource {
    /// The path that was read, for messages.
    pub name: String,
    pub text: String,
    /// The text of each `file:`, by the name that the config gives it.
    pub files: BTreeMap<String, String>,
    /// The values from [`Self::resolve`]. None is a variable that was not set, so that its default applies. A variable
    /// that is not listed is read from this process's environment.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub values: BTreeMap<String, Option<String>>,
    /// Set only on the copy that [`Self::trace`] checks.
    #[serde(skip)]
    uses: Option<Arc<Mutex<Uses>>>,
}

#[derive(Default)]
struct Uses {
    values: BTreeMap<String, Option<String>>,
    /// Those among `values` that have neither a value nor a default.
    unset: BTreeSet<String>,
    /// By the path of the setting, its variables that have no default.
    secrets: BTreeMap<String, Vec<String>>,
}

impl ConfigSource {
    /// A config that names no script files.
    pub fn from_text(name: impl Into<String>, text: impl Into<String>) -> Self {
        Self { name: name.into(), text: text.into(), files: BTreeMap::new(), values: BTreeMap::new(), uses: None }
    }

    /// Records a setting as a secret. It stays one unless [`Self::resolve_setting`] is later called for it.
    pub(crate) fn note_secret(&self, path: &str, text: &EnvString) {
        self.record(|uses| {
            let required = text.required();
            uses.secrets.extend((!required.is_empty()).then(|| (path.to_owned(), required)));
        });
    }

    pub(crate) fn resolve_setting(&self, path: &str, text: &EnvString) -> Result<String, ResolveError> {
        self.record(|uses| drop(uses.secrets.remove(path)));
        text.expand(|(name, default)| {
            let value = self.values.get(name).cloned().unwrap_or_else(|| std::env::var(name).ok());
            self.record(|uses| drop(uses.values.insert(name.to_owned(), value.clone())));
            env_string::or_default(value, default).ok_or_else(|| {
                self.record(|uses| uses.unset.extend([name.to_owned()]));
                ResolveError::Unset(name.to_owned())
            })
        })
    }

    fn record(&self, note: impl FnOnce(&mut Uses)) {
        if let Some(uses) = &self.uses {
            note(&mut uses.lock().unwrap_or_else(PoisonError::into_inner));
        }
    }

    pub(crate) fn size(&self) -> usize {
        self.text.len() + self.files.values().map(String::len).sum::<usize>()
    }
}

impl PartialEq for ConfigSource {
    fn eq(&self, other: &Self) -> bool {
        (&self.name, &self.text, &self.files, &self.values) == (&other.name, &other.text, &other.files, &other.values)
    }
}

/// Leaves the text out, since it may hold a password.
impl std::fmt::Debug for ConfigSource {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("ConfigSource")
            .field("name", &self.name)
            .field("files", &self.files.keys())
            .finish_non_exhaustive()
    }
}

/// Reads a text file of at most 512 KiB: UTF-8, or UTF-16 with a byte order mark, with any line ending.
pub fn read_text(path: &Path) -> io::Result<String> {
    let mut bytes = Vec::new();
    File::open(path)?.take(MAX_BYTES as u64 + 1).read_to_end(&mut bytes)?;
    if bytes.len() > MAX_BYTES {
        return Err(io::Error::other("it is larger than the limit of 512KiB"));
    }
    decode_text(bytes)
}

/// As [`read_text`], for bytes of any length.
pub fn decode_text(bytes: Vec<u8>) -> io::Result<String> {
    let utf16 = |rest: &[u8], unit: fn([u8; 2]) -> u16| {
        let units: Vec<_> = rest.as_chunks().0.iter().copied().map(unit).collect();
        String::from_utf16(&units).map_err(io::Error::other)
    };
    let text = match bytes.as_slice() {
        [0xff, 0xfe, rest @ ..] => utf16(rest, u16::from_le_bytes)?,
        [0xfe, 0xff, rest @ ..] => utf16(rest, u16::from_be_bytes)?,
        _ => String::from_utf8(bytes).map_err(|error| {
            let before = &error.as_bytes()[..error.utf8_error().valid_up_to()];
            io::Error::other(format!("line {} is not UTF-8", before.split(|byte| *byte == b'\n').count()))
        })?,
    };
    Ok(text.trim_start_matches('\u{feff}').replace("\r\n", "\n").replace('\r', "\n"))
}
