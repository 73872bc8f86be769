//! Reads single values.
//!
//! Connections and credentials become [`EnvString`], and are resolved later by the one service that uses them. Any other
//! setting shapes the plan itself, so its variables are resolved here. No message shows a resolved value.

use std::time::Duration;

use opgate_event::Template;

use super::Field;
use crate::{
    Collection, EnvString, EnvTemplate, NamespacePattern, ResolveError,
    problem::{QUOTING, suggest},
};

/// Stands for a variable whose value is not known while checking.
pub const UNKNOWN: &str = "\u{fffc}";
const YEAR: Duration = Duration::from_secs(366 * 24 * 3600);

impl Field<'_> {
    /// As written, with variables left alone.
    pub fn verbatim(&self) -> Option<&str> {
        match self.node.text() {
            Some(_) if self.node.is_null() => self.fail(format!("`{}` has no value", self.key), "give it one"),
            Some(text) => Some(text),
            None => self.fail(format!("`{}` must be text, not a list or a mapping", self.key), QUOTING),
        }
    }

    pub fn text(&self) -> Option<EnvString> {
        Some(self.outline()?.0)
    }

    /// The text, and its expansion with each variable replaced by its default, or else by [`UNKNOWN`].
    pub fn outline(&self) -> Option<(EnvString, String)> {
        let text = self.usable(EnvString::new(self.verbatim()?))?;
        match text.expand(|(_, default)| Ok(default.filter(|text| !text.is_empty()).unwrap_or(UNKNOWN).to_owned())) {
            Ok(outline) => Some((text, outline)),
            Err(_) => self.fail(
                format!("`{}` has a malformed variable", self.key),
                "write `${NAME}` or `${NAME:-default}`; `$${` is a literal `${`",
            ),
        }
    }

    /// Reports each variable in `text` that this process needs and that is not set.
    pub fn usable(&self, text: EnvString) -> Option<EnvString> {
        self.checker.config.note_secret(&self.path, &text);
        let unset = if self.checker.needs_variables { text.unset() } else { Vec::new() };
        for name in &unset {
            self.fail::<()>(
                format!("`{}` needs the environment variable {name}, which is not set", self.key),
                format!("set it, as with `export {name}=…`, or write `${{{name}:-default}}`"),
            );
        }
        unset.is_empty().then_some(text)
    }

    pub fn resolved(&self) -> Option<String> {
        match self.checker.config.resolve_setting(&self.path, &self.text()?) {
            Err(ResolveError::Unset(name)) => self.fail(
                format!("`{}` needs the environment variable {name}, which is not set", self.key),
                format!("set it for this command and for control, or write `${{{name}:-default}}`"),
            ),
            other => other.ok(),
        }
    }

    /// Resolved, and not empty.
    pub fn string(&self) -> Option<String> {
        let resolved = self.resolved()?;
        if resolved.is_empty() {
            self.fail(format!("`{}` is empty", self.key), "give it a value")
        } else {
            Some(resolved)
        }
    }

    /// Reports that the value is not `what`.
    pub fn invalid<T>(&self, what: &str, help: impl Into<String>) -> Option<T> {
        let text = self.node.text().unwrap_or_default();
        let text = if text.contains("://") { EnvString::new(text).origin() } else { text.to_owned() };
        let written: String = text.chars().take(80).flat_map(char::escape_debug).collect();
        self.fail(format!("`{written}` is not {what}"), help)
    }

    pub fn parsed<T>(&self, what: &str, help: &str, parse: impl FnOnce(&str) -> Option<T>) -> Option<T> {
        parse(&self.resolved()?).or_else(|| self.invalid(&format!("{what} for `{}`", self.key), help))
    }

    pub fn flag(&self) -> Option<bool> {
        self.parsed("a boolean", "write `true` or `false`", |text| text.to_lowercase().parse().ok())
    }

    pub fn count(&self, most: usize) -> Option<usize> {
        let help = format!("write a whole number from 1 to {most}");
        self.parsed("a valid number", &help, |text| text.parse().ok().filter(|count| (1..=most).contains(count)))
    }

    pub fn duration(&self) -> Option<Duration> {
        let help = "write a number and its unit, such as `500ms`, `30s`, `5m`, `1h` or `1d`, from 1ms to a year";
        self.parsed("a valid duration", help, duration)
    }

    /// Bytes. Every size in the config is at least 1 MiB.
    pub fn size(&self) -> Option<u64> {
        self.parsed("a valid size", "write a number and its unit, such as `256MiB`, from 1MiB to 1PiB", |text| {
            let size: bytesize::ByteSize =
                Some(text).filter(|text| text.ends_with(char::is_alphabetic))?.parse().ok()?;
            Some(size.as_u64()).filter(|bytes| (1 << 20..=1 << 50).contains(bytes))
        })
    }

    pub fn time(&self, help: &str) -> Option<jiff::Timestamp> {
        self.parsed("a valid time", help, |text| text.parse().ok())
    }

    /// The position of the value among `choices`.
    pub fn choice(&self, choices: &[&str]) -> Option<usize> {
        let value = self.resolved()?;
        let refuse = || self.invalid(&format!("a choice for `{}`", self.key), suggest(&value, choices.iter().copied()));
        choices.iter().position(|choice| *choice == value).or_else(refuse)
    }

    /// Reads a name. Its characters are limited because it becomes part of NATS subjects and stream names.
    pub fn name(&self) -> Option<String> {
        let name = self.verbatim()?;
        let is_name = name.chars().all(|c| c.is_ascii_alphanumeric() || c == '-' || c == '_');
        if !is_name || !(1..=64).contains(&name.len()) {
            return self.invalid("a valid name", "use up to 64 letters, digits, `-` and `_`");
        }
        Some(name.to_owned())
    }

    pub fn path(&self) -> Option<String> {
        self.parsed("a valid path", "write field names joined by dots, such as `customer.id`", |text| {
            let is_path = !text.split('.').any(str::is_empty) && !text.starts_with(['$', '{']) && !text.contains('\0');
            is_path.then(|| text.to_owned())
        })
    }

    pub fn namespace(&self) -> Option<NamespacePattern> {
        self.lint_namespace();
        let parsed = self.resolved()?.parse::<NamespacePattern>();
        let help = |error| format!("{error}; write `db.collection`, or use `namespace_regex`");
        parsed.map_or_else(|error| self.invalid("a valid namespace", help(error)), Some)
    }

    pub fn collection(&self) -> Option<Collection> {
        let pattern = self.namespace()?;
        match pattern.db().zip(pattern.collection()) {
            Some((db, collection)) => Some(Collection { db: db.to_owned(), collection: collection.to_owned() }),
            None => self.invalid("one collection", "write `db.collection`, with no wildcard"),
        }
    }

    pub fn template(&self) -> Option<EnvTemplate> {
        let (text, outline) = self.outline()?;
        match Template::parse(&outline) {
            Ok(_) if outline.is_empty() => self.fail(format!("`{}` is empty", self.key), "give it a value"),
            Ok(template) => Some(EnvTemplate { text, depends_on_document: template.depends_on_document() }),
            Err(error) => self.fail(
                format!("`{}` is not a valid template: {error}", self.key),
                "placeholders look like `{db}`, `{collection}`, `{op}`, `{key._id}` and `{document.a.b}`",
            ),
        }
    }
}

pub fn duration(text: &str) -> Option<Duration> {
    humantime::parse_duration(text).ok().filter(|duration| (Duration::from_millis(1)..=YEAR).contains(duration))
}
