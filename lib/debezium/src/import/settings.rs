//! The settings that are not yet carried over, and the notes so far. No note holds a value, which may be a secret.

use std::{collections::BTreeMap, sync::LazyLock};

use opgate_import::Notes;
use regex::{Captures, Regex};

/// `${NAME}`, `${NAME:default}`, or a config provider's `${provider:…}`. Or else a `${` that is only text.
static PLACEHOLDER: LazyLock<Regex> =
    LazyLock::new(|| Regex::new(r"\$\{(?:([A-Za-z_][\w.-]*)(?::([^}]*))?\})?").expect("a valid pattern"));

pub struct Settings {
    pub remaining: BTreeMap<String, String>,
    pub notes: Notes,
    /// The variables that stand for config providers' placeholders, with the placeholder of each.
    variables: BTreeMap<String, String>,
}

impl Settings {
    pub fn new(remaining: BTreeMap<String, String>, notes: Notes) -> Self {
        Self { remaining, notes, variables: BTreeMap::new() }
    }

    /// The value as written.
    pub fn take(&mut self, key: &str) -> Option<String> {
        self.remaining.remove(key)
    }

    /// The value as text for Opgate's config, with a variable for each placeholder.
    pub fn text(&mut self, key: &str) -> Option<String> {
        let value = self.take(key)?;
        Some(self.with_variables(key, &value, escaped))
    }

    /// `literal` converts the text between placeholders.
    pub fn with_variables(&mut self, key: &str, value: &str, literal: impl Fn(&str) -> String) -> String {
        let (mut text, mut end) = (String::new(), 0);
        for found in PLACEHOLDER.captures_iter(value).filter(|found| found.get(1).is_some()) {
            let whole = found.get_match();
            text += &literal(&value[end..whole.start()]);
            text += &self.variable(key, &found);
            end = whole.end();
        }
        text + &literal(&value[end..])
    }

    fn variable(&mut self, key: &str, found: &Captures<'_>) -> String {
        let name = |text: &str| text.replace(|c: char| !c.is_ascii_alphanumeric(), "_");
        match (&found[1], found.get(2).map(|rest| rest.as_str())) {
            (own, None) | ("env", Some(own)) => format!("${{{}}}", name(own)),
            (own, Some(default)) if own == own.to_uppercase() => {
                format!("${{{}:-{}}}", name(own), default.strip_prefix('-').unwrap_or(default))
            }
            (provider, Some(place)) => {
                let own = name(place.rsplit([':', '/']).next().unwrap_or(place)).to_uppercase();
                let mut own = if own.starts_with(|c: char| c.is_ascii_alphabetic()) { own } else { format!("V{own}") };
                // Two files may each have a `password`.
                while *self.variables.entry(own.clone()).or_insert_with(|| found[0].to_owned()) != found[0] {
                    own += "_2";
                }
                self.notes.differs(&format!("`{key}` used the config provider `{provider}`. Set the variable {own}."));
                format!("${{{own}}}")
            }
        }
    }

    /// One of `choices`, in any case. The first is the default, and what is used until another value is decided.
    pub fn choice(&mut self, key: &str, choices: &[&'static str]) -> &'static str {
        let Some(value) = self.take(key) else { return choices[0] };
        choices.iter().copied().find(|choice| choice.eq_ignore_ascii_case(&value)).unwrap_or_else(|| {
            let (all, used) = (choices.join("`, `"), choices[0]);
            self.notes
                .undecided(&format!("{key}: only `{all}` can be carried over, and the config is as for `{used}`"));
            used
        })
    }

    pub fn flag(&mut self, key: &str, default: bool) -> bool {
        self.choice(key, if default { &["true", "false"] } else { &["false", "true"] }) == "true"
    }

    /// Items between commas, where `\,` is a comma in an item. A placeholder could stand for any number of them.
    pub fn list(&mut self, key: &str) -> Vec<String> {
        let value = self.take(key).unwrap_or_default();
        if value.contains("${") {
            self.notes
                .undecided(&format!("{key}: it has a placeholder, and was left out; write it out and import again"));
            return Vec::new();
        }
        let value = value.replace("\\,", "\0");
        value.split(',').map(|item| item.trim().replace('\0', ",")).filter(|item| !item.is_empty()).collect()
    }
}

/// Text that Opgate's config reads as it is.
pub fn escaped(text: &str) -> String {
    text.replace("${", "$${")
}

/// The same in a template.
pub fn in_template(text: &str) -> String {
    text.replace('{', "{{").replace('}', "}}").replace("${", "$${")
}
