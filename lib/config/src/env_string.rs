//! Values that may hold `${VAR}` or `${VAR:-default}`. They print as written, never resolved.

use std::fmt;

use opgate_event::Template;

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

    /// A URL as written, without its path and credentials. This is the part that a message may show.
    pub fn origin(&self) -> String {
        let named = self.expand(|(name, _)| Ok(format!("${{{name}}}"))).map_or_else(|_| self.clone(), Self).to_string();
        let host = named.find("://").map_or(0, |end| end + 3);
        named[..named[host..].find(['/', '?', '#']).map_or(named.len(), |path| host + path)].to_owned()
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

    /// Puts `${NAME}` back wherever `message` holds the value of one of this text's variables.
    pub fn conceal(&self, message: &str) -> String {
        let mut concealed = message.to_owned();
        let _ = self.expand(|(name, _)| {
            if let Some(value) = value_of((name, None)).filter(|value| !value.is_empty()) {
                concealed = concealed.replace(&value, &format!("${{{name}}}"));
            }
            Ok(String::new())
        });
        concealed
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

/// Shows the text as written, without a URL's credentials. Do not use it on a bare password or key.
impl fmt::Display for EnvString {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Some((scheme, rest)) = self.0.split_once("://") else { return f.write_str(&self.0) };
        let authority = &rest[..rest.find('/').unwrap_or(rest.len())];
        write!(f, "{scheme}://{}", &rest[authority.rfind('@').map_or(0, |at| at + 1)..])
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
