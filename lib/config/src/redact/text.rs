//! Hides the secret parts of one piece of a config's text. Line breaks and the names of variables always stay.

use std::sync::LazyLock;

use regex::{Captures, Regex};

/// Stands for a secret that is not shown.
pub const HIDDEN: &str = "«hidden»";
/// Stands for a variable or a placeholder while the text around it is redacted.
const KEPT: &str = "\u{1}";
/// A shorter part of a path, such as `api` or `v2`, is shown.
const SHORTEST_SECRET: usize = 6;

static VARIABLE: LazyLock<Regex> = LazyLock::new(|| pattern(r"\$\{(\w+)(?::-((?:[^{}\n]|\{[^{}\n]*\})*))?\}"));
static VARIABLE_OR_PLACEHOLDER: LazyLock<Regex> =
    LazyLock::new(|| pattern(&format!(r"{}|\$?\{{[\w.]+\}}", VARIABLE.as_str())));
static WORD: LazyLock<Regex> = LazyLock::new(|| pattern(r"[^\s\x01]+"));
static COMMENTED_SETTING: LazyLock<Regex> = LazyLock::new(|| pattern(r"#.*[:=].*"));
static URL: LazyLock<Regex> = LazyLock::new(|| pattern(r#"[a-zA-Z][a-zA-Z0-9+]*://[^\s'"`]+"#));
static BEARER: LazyLock<Regex> = LazyLock::new(|| pattern(r#"(['"`](?:Bearer|Basic) )([\w.~+/=-]{8,})(\\?['"`])"#));
static NAMED_SECRET: LazyLock<Regex> = LazyLock::new(|| {
    pattern(r#"(?i)((?:password|secret|token|api[_-]?key|authorization)\w*\\?['"]*\s*[:=]\s*\\?['"`]+)([^'"`\n]+)"#)
});

fn pattern(text: &str) -> Regex {
    Regex::new(text).expect("a valid pattern")
}

/// Shows a URL's scheme, host and port, its variables and placeholders, and the names in its query. A part of its path
/// is shown only if it is short, or `is_public` says that the reader can see that word anyway.
pub fn redact_url(url: &str, is_public: &dyn Fn(&str) -> bool) -> String {
    around_variables(url, &VARIABLE_OR_PLACEHOLDER, is_public, |url| {
        let scheme = url.find("://").filter(|&end| !url[..end].contains(['/', '?', '#', '@']));
        let (scheme, rest) = url.split_at(scheme.map_or(0, |end| end + 3));
        let (authority, rest) = rest.split_at(rest.find(['/', '?', '#', '\\']).unwrap_or(rest.len()));
        // This `@` may end a password that holds a `/` or a `?`.
        if rest.contains('@') {
            return format!("{scheme}{}", words(&url[scheme.len()..]));
        }
        let authority = match authority.rsplit_once('@') {
            Some((user, host)) if user.replace(KEPT, "") == ":" => format!("{user}@{host}"),
            Some((user, host)) => format!("{}@{host}", words(user)),
            // The variable may hold the whole origin and the start of the path.
            None if scheme.is_empty() => words(authority),
            None => authority.to_owned(),
        };
        let (path, query) = rest.split_at(rest.find(['?', '#']).unwrap_or(rest.len()));
        let is_shown = |part: &str| part.len() < SHORTEST_SECRET || is_public(part);
        let path = Vec::from_iter(path.split('/').map(|part| if is_shown(part) { part.into() } else { words(part) }));
        let (mark, query) = query.split_at(query.len().min(1));
        let pair = |pair: &str| match pair.split_once('=') {
            Some((name, value)) if !value.trim_matches('=').is_empty() => format!("{name}={}", words(value)),
            _ => words(pair),
        };
        format!("{scheme}{authority}{}{mark}{}", path.join("/"), Vec::from_iter(query.split('&').map(pair)).join("&"))
    })
}

/// Shows only the variables.
pub(super) fn secret(text: &str) -> String {
    around_variables(text, &VARIABLE, &|_| false, words)
}

/// For a script, or any other text: redacts each URL, each string that is assigned to a name such as `token`, and
/// each string that is the value of an `Authorization` header.
pub(super) fn script(text: &str, is_public: &dyn Fn(&str) -> bool) -> String {
    let text = URL.replace_all(text, |url: &Captures| redact_url(&url[0], is_public));
    let text = BEARER.replace_all(&text, |found: &Captures| format!("{}{HIDDEN}{}", &found[1], &found[3]));
    NAMED_SECRET.replace_all(&text, |found: &Captures| format!("{}{}", &found[1], secret(&found[2]))).into_owned()
}

/// For the text between scalars. A comment with `:` or `=` may be a setting that was commented out, so it is hidden.
pub(super) fn comments(text: &str) -> String {
    COMMENTED_SETTING.replace_all(text, format!("# {HIDDEN}")).into_owned()
}

pub(super) fn inside_quotes(scalar: &str, redact: impl Fn(&str) -> String) -> String {
    let quoted = |quote| Some(format!("{quote}{}{quote}", redact(scalar.strip_prefix(quote)?.strip_suffix(quote)?)));
    let (text, space) = scalar.split_at(scalar.trim_end().len());
    quoted('"').or_else(|| quoted('\'')).unwrap_or_else(|| redact(text) + space)
}

/// Hides every word but an authorization scheme.
fn words(text: &str) -> String {
    let hide = |word: &Captures| ["Bearer", "Basic"].into_iter().find(|scheme| *scheme == &word[0]).unwrap_or(HIDDEN);
    WORD.replace_all(text, hide).into_owned()
}

/// Calls `redact` with [`KEPT`] in place of each match, and puts the matches back. A variable's default is redacted too.
fn around_variables(
    text: &str,
    kept: &Regex,
    is_public: &dyn Fn(&str) -> bool,
    redact: impl Fn(&str) -> String,
) -> String {
    let mut variables = kept.captures_iter(text).map(|found| match found.get(2).map(|default| default.as_str()) {
        Some(default) if URL.find(default).is_some_and(|url| url.start() == 0) => {
            format!("${{{}:-{}}}", &found[1], redact_url(default, is_public))
        }
        Some(default) => format!("${{{}:-{}}}", &found[1], words(default)),
        None => found[0].to_owned(),
    });
    let redacted = redact(&kept.replace_all(text, KEPT));
    redacted.split(KEPT).map(|literal| literal.to_owned() + &variables.next().unwrap_or_default()).collect()
}
