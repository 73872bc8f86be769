//! Hints about regular expressions.

use super::hint::Hint;
use crate::{
    characters::{pasted, quoted, shown},
    shell,
    tree::Node,
};

/// JavaScript's `/pattern/flags`.
pub struct Literal<'t> {
    pub written: &'t str,
    pattern: String,
    options: String,
}

impl<'t> Literal<'t> {
    /// The literal that `text` begins with.
    pub fn leading(text: &'t str, at: &Node) -> Option<Self> {
        let is_literal = text.starts_with('/') && !text[1..].starts_with(['/', '*']);
        let (node, written) = is_literal.then(|| shell::leading_value(text, at).ok())??;
        let [(_, pattern), (_, options)] = node.entries().first()?.1.entries() else { return None };
        Some(Self { written, pattern: pattern.text()?.to_owned(), options: options.text()?.to_owned() })
    }

    /// Whether it is more likely a pattern than a path such as `/api/`.
    pub fn has_regex_syntax(&self) -> bool {
        self.written.ends_with("/i") || self.pattern.contains(['^', '$', '*', '+', '[', '\\', '|', '('])
    }

    /// The hint for this literal as the operand of `operator`.
    pub fn hint(&self, operator: &str) -> Hint {
        let (pattern, options) = (quoted(&self.pattern), quoted(&self.options));
        let operators = match self.options.is_empty() {
            true => format!("$regex: {pattern}"),
            false => format!("$regex: {pattern}, $options: {options}"),
        };
        let help = match operator {
            "" | "$not" => format!("write `{{{operators}}}`"),
            "$eq" | "$regex" => format!("write `{operators}`"),
            "$ne" => format!("write `$not: {{{operators}}}`"),
            "ids" => format!("write `query: {{_id: {{{operators}}}}}`"),
            _ => format!("write `{{$regularExpression: {{pattern: {pattern}, options: {options}}}}}`"),
        };
        Hint::new(
            format!("`{}` is read as text, slashes included, and not as a regular expression", shown(self.written)),
            help,
        )
    }
}

/// Checks the text of `$regex` if `in_query`, and otherwise of a key such as `namespace_regex`.
pub fn of_pattern(node: &Node, in_query: bool) -> Option<Hint> {
    let Some(text) = node.text() else {
        let (_, pattern) = node.entries().first()?.1.entries().first()?;
        return of_escapes(pattern.text()?);
    };
    if let Some((what, cleaned)) = pasted(text, node.is_plain()) {
        return Some(Hint::new(format!("`{}` has {what}", shown(text)), format!("write `{}`", quoted(&cleaned))));
    }
    let literal = Literal::leading(text, node).filter(|literal| literal.written == text);
    match literal.filter(|literal| node.is_plain() || !in_query || literal.has_regex_syntax()) {
        Some(literal) if in_query => Some(literal.hint("$regex")),
        Some(Literal { pattern, options, .. }) => {
            let flags = if options.is_empty() { options } else { format!("(?{options})") };
            let message = format!("the slashes of `{}` are read as part of the pattern", shown(text));
            Some(Hint::new(message, format!("write `{}`", single_quoted(&format!("{flags}{pattern}")))))
        }
        None => of_escapes(text),
    }
}

/// The hint for a backslash that double quotes have consumed, or that was doubled by mistake.
pub fn of_escapes(pattern: &str) -> Option<Hint> {
    if pattern.contains('\u{8}') {
        let help = format!("write `{}`", quoted(&pattern.replace('\u{8}', r"\b")));
        return Some(Hint::new(r"in double quotes, `\b` is a backspace and not a word boundary", help));
    }
    let is_class = |after: &str| {
        after.starts_with('.')
            || after
                .strip_prefix(['d', 'w', 's', 'b', 'D', 'W', 'S'])
                .is_some_and(|rest| !rest.starts_with(char::is_alphabetic))
    };
    let all_doubled = pattern.split(r"\\").all(|part| !part.contains('\\'));
    (all_doubled && pattern.split(r"\\").skip(1).any(is_class)).then(|| {
        let message =
            format!(r"in `{}`, each `\\` matches a backslash, since only double quotes make it one", shown(pattern));
        Hint::new(message, format!("write `{}`", single_quoted(&pattern.replace(r"\\", r"\"))))
    })
}

fn single_quoted(text: &str) -> String {
    if text.contains(|c: char| c == '\'' || c.is_control()) { quoted(text) } else { format!("'{text}'") }
}
