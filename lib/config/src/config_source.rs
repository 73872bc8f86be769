//! A config as it is stored: its text and scripts as written, and the values of its non-secret variables.

mod variables;

use std::{
    collections::{BTreeMap, BTreeSet},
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
    /// From [`Self::resolve`] too. See [`Self::secret_variables`].
    #[serde(skip)]
    secrets: BTreeMap<String, Vec<String>>,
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
        let (files, values, secrets) = Default::default();
        Self { name: name.into(), text: text.into(), files, values, secrets, uses: None }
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
