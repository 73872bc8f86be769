//! Values that may hold `${VAR}` or `${VAR:-default}`. They print as written, never resolved, and without the parts
//! of a URL that can hold a secret.

use std::fmt;

use opgate_event::Template;

const HIDDEN: &str = "…";
/// Hiding shorter words, such as `api` or `https`, would garble a message.
const SHORTEST_SECRET: usize = 6;

/// A string whose variables are resolved by the service that needs it. `$${` stands for a literal `${`.
#[derive(Clone, PartialEq, Eq, Hash)]
pub struct EnvString(String);

#[derive(Clone, Debug, PartialEq, thiserror::Error)]
pub enum ResolveError {
    #[error("the environment variable {0} is not set; set it for this service, or write `${{{0}:-default}}`")]
    Unset(String),
    #[error("`${{` does not begin a variable; write `${{NAME}}`, `${{NAME:-default}}`, or `$${{` for a literal `${{`")]
    Malformed,
    #[error("`{0}` is not a valid template once its variables are resolved; check their values for stray braces")]
    Template(String),
}

/// A variable's name and its default.
type Variable<'t> = (&'t str, Option<&'t str>);

impl EnvString {
    pub fn new(written: impl Into<String>) -> Self {
        Self(written.into())
    }

    /// As in the config, where it may hold a literal password. To show it, use `Display`.
    pub fn written(&self) -> &str {
        &self.0
    }

    /// The value, from this process's environment. Keep it out of logs and errors.
    pub fn resolve(&self) -> Result<String, ResolveError> {
        self.expand(|(name, default)| value_of((name, default)).ok_or_else(|| ResolveError::Unset(name.to_owned())))
    }

    /// Like [`Self::resolve`], for JSON whose variables are inside its strings.
    pub fn resolve_json(&self) -> Result<String, ResolveError> {
        self.expand(|(name, default)| match (value_of((name, None)), default) {
            (Some(value), _) if !value.is_empty() || default.is_none() => {
                let quoted = serde_json::Value::from(value).to_string();
                Ok(quoted[1..quoted.len() - 1].to_owned())
            }
            // A default is part of the JSON, so it is escaped already.
            (_, default) => default.map(str::to_owned).ok_or_else(|| ResolveError::Unset(name.to_owned())),
        })
    }

    /// The text as a template in which braces that are no placeholder stay as they are. A variable's value is only
    /// text. The written text must have no NUL.
    pub fn lenient_template(&self) -> Result<Template, ResolveError> {
        self.template_with(|(name, default)| {
            value_of((name, default)).ok_or_else(|| ResolveError::Unset(name.to_owned()))
        })
    }

    /// Like [`Self::lenient_template`], with each variable as its default, or else as `${NAME}`.
    pub fn shown_template(&self) -> Template {
        let shown =
            self.template_with(|(name, default)| Ok(default.map_or_else(|| format!("${{{name}}}"), str::to_owned)));
        shown.unwrap_or_else(|_| Template::parse_lenient(&self.0))
    }

    fn template_with(
        &self,
        value: impl Fn(Variable<'_>) -> Result<String, ResolveError>,
    ) -> Result<Template, ResolveError> {
        // A NUL stands for each variable while the placeholders are found.
        let mut values = std::collections::VecDeque::new();
        let outline = self.expand(|variable| {
            values.push_back(value(variable)?);
            Ok("\0".to_owned())
        })?;
        Template::parse_lenient(&outline).map_literals(|literal| {
            let mut pieces = literal.split('\0');
            let first = pieces.next().unwrap_or_default().to_owned();
            Ok(pieces.fold(first, |text, piece| text + &values.pop_front().unwrap_or_default() + piece))
        })
    }

    /// Each of its variables, as a text of its own.
    pub fn variables(&self) -> Vec<Self> {
        let mut variables = Vec::new();
        let _ = self.expand(|(name, _)| {
            variables.push(Self(format!("${{{name}}}")));
            Ok(String::new())
        });
        variables
    }

    /// A URL's scheme, host and port as written, with variables by name. This is the part that a message may show.
    pub fn origin(&self) -> String {
        let Ok(named) = self.expand(|(name, _)| Ok(format!("${{{name}}}"))) else { return HIDDEN.to_owned() };
        let (scheme, host) = scheme_and_host(&named);
        // Without a scheme, the first variable may hold the whole origin and the start of the path.
        let end = host.find('}').filter(|_| scheme.is_empty() && host.contains("${")).map_or(host.len(), |end| end + 1);
        format!("{scheme}{}", &host[..end])
    }

    /// The variables that have no default.
    pub(crate) fn required(&self) -> Vec<String> {
        let mut names = Vec::new();
        let _ = self.expand(|(name, default)| {
            names.extend(default.is_none().then(|| name.to_owned()));
            Ok(String::new())
        });
        names
    }

    /// The variables that have no default and are not set.
    pub(crate) fn unset(&self) -> Vec<String> {
        self.required().into_iter().filter(|name| value_of((name, None)).is_none()).collect()
    }

    /// Removes this text's secrets from a message that came from a server or a library. A variable's value becomes
    /// `${NAME}`. Also hidden are the longer words of a URL outside its written origin, and of any other text.
    pub fn conceal(&self, message: &str) -> String {
        let mut concealed = message.to_owned();
        let _ = self.expand(|(name, _)| {
            if let Some(value) = value_of((name, None)).filter(|value| !value.is_empty()) {
                concealed = concealed.replace(&value, &format!("${{{name}}}"));
            }
            Ok(String::new())
        });
        let resolved = self.resolve().unwrap_or_default();
        let shown = if resolved.contains("://") { self.origin() } else { String::new() };
        let words = resolved.split(['/', '?', '#', '&', '=', ':', '@', ';', ' ']);
        let mut words = Vec::from_iter(words.filter(|word| word.len() >= SHORTEST_SECRET && !shown.contains(word)));
        words.sort_by_key(|word| std::cmp::Reverse(word.len()));
        words.into_iter().fold(concealed, |concealed, word| concealed.replace(word, HIDDEN))
    }

    /// The text with each variable replaced by the result of `value`.
    pub fn expand(
        &self,
        mut value: impl FnMut(Variable<'_>) -> Result<String, ResolveError>,
    ) -> Result<String, ResolveError> {
        let (mut expanded, mut rest) = (String::new(), self.0.as_str());
        while let Some((before, after)) = rest.split_once("${") {
            expanded.push_str(before);
            rest = after;
            if before.ends_with('$') {
                expanded.push('{');
                continue;
            }
            let (inside, after) = rest.split_at(closing_brace(rest).ok_or(ResolveError::Malformed)?);
            let (name, default) = inside.split_once(":-").map_or((inside, None), |(name, text)| (name, Some(text)));
            let is_name = name.starts_with(|c: char| !c.is_ascii_digit())
                && name.chars().all(|c| c.is_ascii_alphanumeric() || c == '_');
            if !is_name || default.is_some_and(|default| default.contains("${")) {
                return Err(ResolveError::Malformed);
            }
            expanded.push_str(&value((name, default))?);
            rest = &after[1..];
        }
        Ok(expanded + rest)
    }
}

/// The scheme with its `://`, if there is one, and the host with its port.
fn scheme_and_host(url: &str) -> (&str, &str) {
    let scheme = url.find("://").filter(|&end| !url[..end].contains(['/', '?', '#', '@']));
    let (scheme, rest) = url.split_at(scheme.map_or(0, |end| end + 3));
    let before_path = &rest[..rest.find('/').unwrap_or(rest.len())];
    let (authority, query) = before_path.split_at(before_path.find(['?', '#', '\\']).unwrap_or(before_path.len()));
    // This `@` may be in a query, or may end a password that holds a `?`.
    if query.contains('@') {
        return (scheme, HIDDEN);
    }
    (scheme, &authority[authority.rfind('@').map_or(0, |at| at + 1)..])
}

/// Braces nest, so that a default can be a template.
fn closing_brace(text: &str) -> Option<usize> {
    let mut depth = 1;
    text.bytes().position(|byte| {
        depth += i32::from(byte == b'{') - i32::from(byte == b'}');
        depth == 0
    })
}

fn value_of((name, default): Variable<'_>) -> Option<String> {
    or_default(std::env::var(name).ok(), default)
}

/// As in the shell, an empty variable takes its default.
pub(crate) fn or_default(value: Option<String>, default: Option<&str>) -> Option<String> {
    value.filter(|value| !value.is_empty() || default.is_none()).or(default.map(str::to_owned))
}

/// Shows only [`EnvString::origin`]. Do not use it on a bare password or key.
impl fmt::Display for EnvString {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.origin())
    }
}

/// Shows only a hash, since the text may be a literal secret.
impl fmt::Debug for EnvString {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Text(#{:08x})", xxhash_rust::xxh3::xxh3_64(self.0.as_bytes()) as u32)
    }
}

/// A template over the event that may also hold variables.
#[derive(Clone, Debug, PartialEq)]
pub struct EnvTemplate {
    pub(crate) text: EnvString,
    pub(crate) depends_on_document: bool,
}

impl EnvTemplate {
    pub fn resolve(&self) -> Result<Template, ResolveError> {
        Template::parse(&self.text.resolve()?).map_err(|_| ResolveError::Template(self.to_string()))
    }

    pub fn text(&self) -> &EnvString {
        &self.text
    }

    /// Decided from the template as written, defaults included, so that every service gets the same answer.
    pub fn depends_on_document(&self) -> bool {
        self.depends_on_document
    }
}

impl fmt::Display for EnvTemplate {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.text.fmt(f)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_url_shows_only_its_origin() {
        for (written, shown) in [
            ("https://me:secret@host:8443/secret?key=secret#secret", "https://host:8443"),
            ("https://host?from=a@secret", "https://…"),
            ("https://me:secret?x@${HOST}", "https://…"),
            ("${BASE}/secret?next=http://secret", "${BASE}"),
            ("${BASE}secret", "${BASE}"),
            ("${URL:-https://me:secret@host/secret}", "${URL}"),
            ("me:secret@host:80/secret", "host:80"),
            ("https://host/secret${", "…"),
        ] {
            assert_eq!(EnvString::new(written).to_string(), shown);
        }
    }

    #[test]
    fn only_a_written_placeholder_is_filled_in() {
        let event = opgate_event::Event::new(opgate_event::EventId(1), opgate_event::Op::Insert, Default::default());
        for (written, rendered) in [
            ("{op}: ${CARGO_PKG_NAME}, {op}", "insert: opgate-config, insert"),
            (r#"{"a": {"b": 1}} {x} { op } {{op}} }{"#, r#"{"a": {"b": 1}} {x} { op } {{op}} }{"#),
            (r#"{"a":{op}}"#, r#"{"a":insert}"#),
            ("${OPGATE_NEVER_SET:-{op}} $${op}", "{op} $insert"),
            ("{document.${CARGO_PKG_NAME}}", "{document.opgate-config}"),
        ] {
            assert_eq!(EnvString::new(written).lenient_template().unwrap().render(&event).unwrap(), rendered);
        }
    }

    #[test]
    fn what_a_server_repeats_of_a_url_is_concealed() {
        let url = EnvString::new("https://me:hunter2@example.com/api/s3cr3t-path/${CARGO_PKG_NAME}?key=t0k3n-value");
        let said = "example.com has no /api/s3cr3t-path/opgate-config for hunter2 and t0k3n-value";
        assert_eq!(url.conceal(said), "example.com has no /api/…/${CARGO_PKG_NAME} for … and …");
    }
}
