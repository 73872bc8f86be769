//! A config as it is stored: its text and scripts as written, and the values of its non-secret variables.

mod variables;

use std::{
    collections::BTreeMap,
    fs::File,
    io::{self, Read},
    path::Path,
};

use serde::{Deserialize, Serialize};

use crate::{Problem, Problems, check};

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
    #[serde(skip)]
    uses: variables::Recorder,
}

impl ConfigSource {
    /// Fails if the config or one of its scripts cannot be read, and then reports its other problems as well.
    pub fn read(path: impl AsRef<Path>) -> Result<Self, Problems> {
        let path = path.as_ref();
        let name = path.display().to_string();
        let text = read_text(path).map_err(|cause| {
            let help = match cause.kind() {
                io::ErrorKind::NotFound => "name the config with `-c FILE`, or create one with `opgate init`",
                _ => "a config is a YAML file in UTF-8; `opgate init` writes one",
            };
            Problem::of_file(&name, format!("cannot read the config: {cause}"), help)
        })?;
        let mut bundle = Self::from_text(name, text);
        bundle.files = check::script_files(&bundle, path.parent().unwrap_or(Path::new("")))?;
        Ok(bundle)
    }

    /// A config that names no script files.
    pub fn from_text(name: impl Into<String>, text: impl Into<String>) -> Self {
        Self { name: name.into(), text: text.into(), files: BTreeMap::new(), values: BTreeMap::new(), uses: None }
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
