//! Which variables a config uses, and where.
//!
//! A setting such as `namespace` shapes the plan, so it is resolved once and its variables' values are stored. A
//! connection or a credential is a secret: only the service that connects resolves it.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::{Arc, Mutex, PoisonError},
};

use super::ConfigSource;
use crate::{EnvString, Plan, Problems, ResolveError, env_string};

/// Set only on the copy that [`ConfigSource::trace`] checks.
pub(super) type Recorder = Option<Arc<Mutex<Uses>>>;

#[derive(Default)]
pub(super) struct Uses {
    values: BTreeMap<String, Option<String>>,
    /// Those among `values` that have neither a value nor a default.
    unset: BTreeSet<String>,
    /// By the path of the setting, its variables that have no default.
    secrets: BTreeMap<String, Vec<String>>,
}

impl ConfigSource {
    /// Checks the config, and returns a copy with the value of every variable that shaped the plan. Every process
    /// builds the same plan from that copy. A variable that only secrets use is never among the values.
    pub fn resolve(&self) -> Result<(Self, Plan), Problems> {
        let (plan, Uses { values, .. }) = self.trace();
        Ok((Self { values, ..self.clone() }, plan?))
    }

    /// The unset variables that make the check fail.
    pub fn unset_variables(&self) -> Vec<String> {
        self.trace().1.unset.into_iter().collect()
    }

    /// The variables that services must have, by the path of their setting. A path looks like
    /// `/sources/shop/uri` or `/routes/0/sinks/1/rest/url`.
    pub fn secret_variables(&self) -> BTreeMap<String, Vec<String>> {
        self.trace().1.secrets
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

    fn trace(&self) -> (Result<Plan, Problems>, Uses) {
        let traced = Self { uses: Some(Arc::default()), ..self.clone() };
        let (plan, mut found) = (Plan::check(&traced), Uses::default());
        traced.record(|uses| std::mem::swap(uses, &mut found));
        (plan, found)
    }

    fn record(&self, note: impl FnOnce(&mut Uses)) {
        if let Some(uses) = &self.uses {
            note(&mut uses.lock().unwrap_or_else(PoisonError::into_inner));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const CONFIG: &str = "
sources: {shop: {uri: '${CARGO_MANIFEST_DIR}'}}
routes:
  - name: orders
    match: {namespace: '${CARGO_PKG_NAME}.${OPGATE_NEVER_SET:-orders}'}
    steps: [{call_once: {url: '${ONCE}', content_type: 'text/${CARGO_PKG_NAME}', body: {token: '${BODY}'}}}]
    sinks: [log, {rest: {url: '${HOOK}', headers: {A: '${OPTIONAL:-x}'}}}]";

    #[test]
    fn only_the_values_of_settings_are_kept() {
        let (resolved, _) = ConfigSource::from_text("test", CONFIG).resolve().unwrap();
        let stored = serde_json::json!(resolved)["values"].take();
        assert_eq!(stored, serde_json::json!({"CARGO_PKG_NAME": "opgate-config", "OPGATE_NEVER_SET": null}));
        let secrets = resolved.secret_variables().into_iter().map(|(path, names)| format!("{path} {}", names[0]));
        let expected = [
            "/routes/0/sinks/1/rest/url HOOK",
            "/routes/0/steps/0/call_once/body BODY",
            "/routes/0/steps/0/call_once/url ONCE",
            "/sources/shop/uri CARGO_MANIFEST_DIR",
        ];
        assert_eq!(Vec::from_iter(secrets), expected);
    }

    #[test]
    fn a_stored_value_or_its_absence_comes_before_the_environment() {
        let mut source = ConfigSource::from_text("test", CONFIG);
        source.values.insert("CARGO_PKG_NAME".into(), Some("shop".into()));
        let literal = ConfigSource::from_text("test", CONFIG.replace("${CARGO_PKG_NAME}", "shop"));
        assert_eq!(Plan::check(&source).unwrap(), Plan::check(&literal).unwrap());
        source.values.insert("CARGO_PKG_NAME".into(), None);
        assert_eq!(source.unset_variables(), ["CARGO_PKG_NAME"]);
    }
}
