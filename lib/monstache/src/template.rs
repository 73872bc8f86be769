//! monstache's `-tpl`: the file as a Go template over the environment.
//!
//! A placeholder becomes an Opgate variable wherever that means the same. Where its value shapes the config, as in a
//! condition, a script or an unquoted value, it is taken from the import's own environment.

use std::sync::LazyLock;

use regex::Regex;

use super::notes::{Notes, is_harmless};

/// Stands for the `${` of a variable, to tell it from a `${` that is the user's own text.
pub const VARIABLE: &str = "\u{e000}";
/// Marks a variable that is a whole namespace. Its dot makes it count as a collection.
pub const WHOLE: &str = "\u{e001}.";

const NAME: &str = r#"\(?\s*(?:index\s+[.$]\s+["`](\w+)["`]|\$?\.(\w+))\s*\)?"#;
const TEXT_KEYS: &str = "mongo-url elasticsearch-user elasticsearch-password elasticsearch-api-key index namespace \
                         elasticsearch-pem-file with-namespace";

static ACTION: LazyLock<Regex> = LazyLock::new(|| regex(r"^\{\{(-\s)?\s*((?s:/\*.*?\*/)|[^{}\n]*?)\s*(\s-)?\}\}"));
static VALUE: LazyLock<Regex> = LazyLock::new(|| regex(&format!(r#"^(?:or\s+)?{NAME}(?:\s*"([^"]*)")?$"#)));
static QUOTED: LazyLock<Regex> = LazyLock::new(|| regex(r#"^(?:printf\s+"%q"\s+(.+)|(.+?)\s*\|\s*printf\s+"%q")$"#));
static CONDITION: LazyLock<Regex> =
    LazyLock::new(|| regex(&format!(r#"^(else\s+)?if\s+(not|eq|ne)?\s*{NAME}(?:\s*"([^"]*)")?$"#)));
static KEYWORD: LazyLock<Regex> =
    LazyLock::new(|| regex(r"^(?:[.$]|(?:if|else|range|with|index|or|and|len|print\w*|template|define|block)\s)"));

/// The output so far, and where in the TOML it ends.
#[derive(Default)]
struct Renderer {
    output: String,
    /// The text that ends the current string or comment. Empty outside them.
    closer: &'static str,
    /// How many brackets are open.
    depth: usize,
    table: String,
    key: String,
    /// For each open `if`: whether its current branch is taken, and whether any has been.
    branches: Vec<(bool, bool)>,
}

/// An error is the offset of an action that cannot be carried over.
pub fn render(text: &str, notes: &mut Notes) -> Result<String, usize> {
    let (mut renderer, mut rest) = (Renderer::default(), text);
    while !rest.is_empty() {
        let action = rest.starts_with("{{").then(|| ACTION.captures(rest)).flatten();
        if let Some(action) = action {
            let after = &rest[action[0].len()..];
            let is_trimmed = action.get(1).is_some() && renderer.knows(&action[2]);
            if is_trimmed {
                renderer.trim();
            }
            if renderer.act(&action[2], after, notes) {
                rest = if action.get(3).is_some() { after.trim_start() } else { after };
                continue;
            }
            let is_text = renderer.closer == "\n" || renderer.key == "script" || !KEYWORD.is_match(&action[2]);
            if renderer.closer.is_empty() || !is_text {
                return Err(text.len() - rest.len());
            }
        }
        rest = &rest[renderer.copy(rest)..];
    }
    if renderer.branches.is_empty() { Ok(renderer.output) } else { Err(text.len()) }
}

impl Renderer {
    fn is_active(&self) -> bool {
        self.branches.iter().all(|branch| branch.0)
    }

    fn knows(&self, action: &str) -> bool {
        let is_inside = !self.branches.is_empty() && ["else", "end"].contains(&action);
        let action = quoted(action).unwrap_or(action);
        is_inside || action.starts_with("/*") || VALUE.is_match(action) || CONDITION.is_match(action)
    }

    fn trim(&mut self) {
        // Removing the end of a line would let a comment on it run on.
        let kept = self.output.trim_end();
        if self.is_active() && !kept.rsplit('\n').next().is_some_and(|line| line.contains('#')) {
            self.output.truncate(kept.len());
        }
    }

    /// False if the action is not one that is known.
    fn act(&mut self, action: &str, after: &str, notes: &mut Notes) -> bool {
        if !self.knows(action) {
            return false;
        }
        if let Some(value) = quoted(action) {
            if !self.closer.is_empty() {
                return self.closer == "\n";
            }
            self.copy_all("'");
            self.act(value, "'", notes);
            self.copy_all("'");
        } else if let Some(found) = CONDITION.captures(action) {
            let part = |group| found.get(group).map_or("", |part| part.as_str());
            let name = [part(3), part(4)].concat();
            let value = self.needed(&name, notes).unwrap_or_default();
            let holds = (value == part(5)) == ["not", "eq"].contains(&part(2));
            let was_taken = !part(1).is_empty() && self.branches.pop().is_some_and(|branch| branch.1);
            self.branches.push((holds && !was_taken, holds || was_taken));
        } else if let Some(found) = VALUE.captures(action).filter(|_| self.is_active() && self.closer != "\n") {
            let part = |group| found.get(group).map(|part| part.as_str());
            self.insert(part(1).or(part(2)).unwrap_or_default(), part(3), after, notes);
        } else if action == "end" {
            self.branches.pop();
        } else if let Some(branch) = self.branches.last_mut().filter(|_| action == "else") {
            *branch = (!branch.1, true);
        }
        true
    }

    fn insert(&mut self, name: &str, default: Option<&str>, after: &str, notes: &mut Notes) {
        let key = self.key.clone();
        let (is_bare, is_namespace) = (self.closer.is_empty(), key.contains("namespace") && !key.ends_with("regex"));
        let is_code = ["script", "path"].contains(&key.as_str());
        let given = std::env::var(name).ok().filter(|value| !value.is_empty());
        let value = given.clone().or(default.filter(|_| is_bare || is_code).map(str::to_owned));
        let is_whole = is_bare || (self.output.ends_with(self.closer) && after.starts_with(self.closer));
        let default = default.map(|default| format!(":-{default}")).unwrap_or_default();
        let variable = format!("{VARIABLE}{name}{default}{}}}", if is_namespace && is_whole { WHOLE } else { "" });
        let is_list = key.ends_with("-urls") || key.ends_with("-namespaces");
        let is_text = is_list || self.depth > 0 || TEXT_KEYS.split(' ').any(|text| text == key);
        let (open, close) = if is_list && self.depth == 0 { ("['", "']") } else { ("'", "'") };
        match value.filter(|_| is_bare || is_code || is_namespace || key.ends_with("regex")) {
            // The variable is already set as Opgate needs it, without TOML's quotes.
            Some(value) if is_bare && is_text && !value.trim_start().starts_with(['"', '\'', '[']) => {
                self.copy_all(&[open, if is_namespace { &value } else { &variable }, close].concat());
            }
            Some(value) => self.copy_all(&value),
            None if !is_bare => {
                if is_code {
                    self.needed(name, notes);
                }
                self.output.push_str(&variable);
            }
            None if is_text => {
                notes.differs(&format!("{name} must now hold one plain value, without TOML's quotes or brackets."));
                self.output.push_str(&[open, &variable, close].concat());
            }
            None => {
                if !is_harmless(&key) && !is_harmless(&self.table) {
                    self.needed(name, notes);
                }
                self.output.insert(self.output.rfind('\n').map_or(0, |end| end + 1), '#');
                self.closer = "\n";
            }
        }
    }

    /// A value that no Opgate variable can stand for.
    fn needed(&self, name: &str, notes: &mut Notes) -> Option<String> {
        let value = std::env::var(name).ok();
        if value.is_none() {
            notes.undecided(&format!(
                "the template needs {name}, which was not set for the import; if monstache has it, set it and import again"
            ));
        }
        value
    }

    fn copy_all(&mut self, mut text: &str) {
        while !text.is_empty() {
            text = &text[self.copy(text)..];
        }
    }

    /// Copies the next token, and returns its length.
    fn copy(&mut self, text: &str) -> usize {
        let first = |count| text.chars().take(count).map(char::len_utf8).sum();
        let mut length = first(1);
        if !self.is_active() {
            return length;
        }
        let line = || self.output.rsplit('\n').next().unwrap_or_default().trim().to_owned();
        if self.closer.starts_with('"') && text.starts_with('\\') && !text.starts_with("\\{") {
            length = first(2);
        } else if !self.closer.is_empty() {
            if text.starts_with(self.closer) {
                length = std::mem::take(&mut self.closer).len();
            }
        } else if let Some(quote) = ["\"\"\"", "'''", "\"", "'"].into_iter().find(|quote| text.starts_with(quote)) {
            (self.closer, length) = (quote, quote.len());
        } else if text.starts_with('#') {
            self.closer = "\n";
        } else if text.starts_with('=') && self.depth == 0 {
            self.key = line();
        } else if text.starts_with('[') {
            self.depth += 1;
        } else if text.starts_with(']') {
            self.depth = self.depth.saturating_sub(1);
            if self.key.is_empty() {
                self.table = line().replace(['[', ']'], "");
            }
        }
        if text.starts_with('\n') && self.closer.is_empty() && self.depth == 0 {
            self.key.clear();
        }
        self.output.push_str(&text[..length]);
        length
    }
}

/// The variable in `printf "%q" VARIABLE` or `VARIABLE | printf "%q"`.
fn quoted(action: &str) -> Option<&str> {
    let found = QUOTED.captures(action)?;
    found.get(1).or(found.get(2)).map(|value| value.as_str()).filter(|value| VALUE.is_match(value))
}

/// Escapes a name for a regular expression, and leaves its variables as they are.
pub fn escaped(name: &str) -> String {
    let mut pieces = name.split(VARIABLE);
    let first = regex::escape(pieces.next().unwrap_or_default());
    pieces.fold(first, |escaped, piece| {
        let (variable, text) = piece.split_once('}').unwrap_or((piece, ""));
        format!("{escaped}{VARIABLE}{variable}}}{}", regex::escape(text))
    })
}

pub fn regex(pattern: &str) -> Regex {
    Regex::new(pattern).expect("a valid regex")
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::settings::spelt;

    fn check(template: &str, expected: &str) {
        assert_eq!(render(template, &mut Notes::default()).map(|toml| spelt(&toml)).as_deref(), Ok(expected));
    }

    #[test]
    fn a_variable_may_stand_unquoted_and_in_a_list() {
        check("mongo-url = {{.UNSET_A}}", "mongo-url = '${UNSET_A}'");
        check("elasticsearch-urls = {{.UNSET_A}}", "elasticsearch-urls = ['${UNSET_A}']");
        check(r#"elasticsearch-urls = ["a", {{index . "UNSET_A"}}]"#, r#"elasticsearch-urls = ["a", '${UNSET_A}']"#);
        check(r#"mongo-url = {{ .UNSET_A | printf "%q" }}"#, "mongo-url = '${UNSET_A}'");
        check(r#"mongo-url = {{printf "%q" (index . "UNSET_A")}}"#, "mongo-url = '${UNSET_A}'");
    }

    #[test]
    fn a_value_without_quotes_is_taken_as_text() {
        check("elasticsearch-user = {{.PATH}}", "elasticsearch-user = '${PATH}'");
        check(r#"direct-read-namespaces = {{or .UNSET_A "a.b"}}"#, "direct-read-namespaces = ['a.b']");
    }
}
