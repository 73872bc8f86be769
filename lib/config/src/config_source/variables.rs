//! Which variables a config uses, and where.
//!
//! A setting such as `namespace` shapes the plan, so it is resolved once and its variables' values are stored. A
//! connection or a credential is a secret: only the service that connects resolves it.

use std::{collections::BTreeMap, sync::Arc};

use super::{ConfigSource, Uses};
use crate::{Plan, Problems};

impl ConfigSource {
    /// Checks the config, and returns a copy with the value of every variable that shaped the plan. Every process
    /// builds the same plan from that copy. A variable that only secrets use is never among the values.
    pub fn resolve(&self) -> Result<(Self, Plan), Problems> {
        let (plan, Uses { values, secrets, .. }) = self.trace();
        Ok((Self { values, secrets, ..self.clone() }, plan?))
    }

    /// The unset variables that make the check fail.
    pub fn unset_variables(&self) -> Vec<String> {
        self.trace().1.unset.into_iter().collect()
    }

    /// For a copy from [`Self::resolve`], the variables that services must have, by the path of their setting. A path
    /// looks like `/sources/shop/uri` or `/routes/0/sinks/1/rest/url`.
    pub fn secret_variables(&self) -> &BTreeMap<String, Vec<String>> {
        &self.secrets
    }

    fn trace(&self) -> (Result<Plan, Problems>, Uses) {
        let traced = Self { uses: Some(Arc::default()), ..self.clone() };
        let (plan, mut found) = (Plan::check(&traced), Uses::default());
        traced.record(|uses| std::mem::swap(uses, &mut found));
        (plan, found)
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
        let secrets = resolved.secret_variables().iter().map(|(path, names)| format!("{path} {}", names[0]));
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
