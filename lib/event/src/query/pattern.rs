//! A query's regular expressions, read as MongoDB's PCRE reads them.

use bson::spec::ElementType as Kind;
use fancy_regex::{Regex, RegexBuilder};

use super::QueryError;
use crate::Value;

const WORD: &str = "0-9A-Za-z_";
/// Each starting position counts, so this leaves a few steps for every byte of the longest string.
const MAX_BACKTRACKS: usize = 50_000_000;

pub struct Pattern {
    regex: Regex,
    /// A stored regular expression matches if it is this same one.
    source: (Vec<u8>, Vec<u8>),
}

impl Pattern {
    pub fn new(pattern: &[u8], options: &[u8]) -> Result<Self, QueryError> {
        let mut flags = String::new();
        for option in String::from_utf8_lossy(options).chars() {
            match option {
                'i' | 'm' | 's' | 'x' => flags.extend(['(', '?', option, ')']),
                'u' => {}
                _ => return Err(QueryError::Regex(format!("unknown option `{option}`; use i, m, s or x"))),
            }
        }
        let translated = translate(&(flags + &String::from_utf8_lossy(pattern)));
        let regex = RegexBuilder::new(&translated).backtrack_limit(MAX_BACKTRACKS).build();
        let regex = regex.map_err(|error| QueryError::Regex(error.to_string()))?;
        Ok(Self { regex, source: (pattern.into(), options.into()) })
    }

    pub fn matches(&self, value: Value<'_>) -> bool {
        match value.kind() {
            // As in MongoDB, a search that exhausts its backtracking limit is no match.
            Kind::String | Kind::Symbol => {
                self.regex.is_match(&*String::from_utf8_lossy(value.string_bytes())).unwrap_or(false)
            }
            Kind::RegularExpression => value.regex() == (&self.source.0[..], &self.source.1[..]),
            _ => false,
        }
    }
}

/// Rewrites what PCRE means differently: its classes are ASCII, its `$` also matches before a final newline, it has
/// `\Q…\E`, no line starts after a final newline, and inside brackets `[`, `&` and `~` are ordinary.
fn translate(pattern: &str) -> String {
    let mut out = String::new();
    let mut in_class = false;
    let mut flags = pattern.split("(?").skip(1).flat_map(|group| group.chars().take_while(char::is_ascii_lowercase));
    let multiline = flags.any(|flag| flag == 'm');
    let mut rest = pattern;
    while let Some(next) = rest.chars().next() {
        rest = &rest[next.len_utf8()..];
        match next {
            '\\' => rest = escape(rest, in_class, &mut out),
            '[' if !in_class => {
                in_class = true;
                out.push('[');
                for (opening, written) in [('^', "^"), (']', r"\]")] {
                    if let Some(after) = rest.strip_prefix(opening) {
                        out.push_str(written);
                        rest = after;
                    }
                }
            }
            '[' if rest.starts_with(':') && rest.contains(":]") => {
                let (name, after) = rest.split_once(":]").unwrap_or_default();
                out.extend(["[", name, ":]"]);
                rest = after;
            }
            '[' | '&' | '~' | ' ' | '#' if in_class => out.push_str(&format!(r"\x{:02x}", next as u32)),
            ']' if in_class => {
                in_class = false;
                out.push(']');
            }
            '^' if !in_class && multiline => out.push_str(r"(?:\A|^(?!\z))"),
            // Look-ahead needs the slower engine, and at the very end consuming the newline is as good.
            '$' if !in_class && rest.is_empty() => out.push_str(r"(?:$|\n\z)"),
            '$' if !in_class => out.push_str(r"(?:$|(?=\n\z))"),
            _ => out.push(next),
        }
    }
    out
}

/// Translates the escape whose backslash came before `rest`, and returns what follows it.
fn escape<'p>(rest: &'p str, in_class: bool, out: &mut String) -> &'p str {
    let mut chars = rest.chars();
    match chars.next() {
        Some('Q') => {
            let (quoted, after) = chars.as_str().split_once(r"\E").unwrap_or((chars.as_str(), ""));
            out.extend(quoted.chars().map(|literal| format!(r"\x{{{:x}}}", literal as u32)));
            return after;
        }
        Some(class @ ('d' | 'D' | 'w' | 'W' | 's' | 'S')) => {
            let members = match class.to_ascii_lowercase() {
                'd' => "0-9",
                'w' => WORD,
                _ => r"\t-\r\x20",
            };
            out.extend([if class.is_ascii_uppercase() { "[^" } else { "[" }, members, "]"]);
        }
        Some('b') if !in_class => out.push_str(&format!("(?:(?<=[{WORD}])(?![{WORD}])|(?<![{WORD}])(?=[{WORD}]))")),
        Some('B') if !in_class => out.push_str(&format!("(?:(?<=[{WORD}])(?=[{WORD}])|(?<![{WORD}])(?![{WORD}]))")),
        Some('Z') if !in_class => out.push_str(r"(?=\n?\z)"),
        Some(literal @ ('<' | '>')) => out.push(literal),
        other => out.extend(Some('\\').into_iter().chain(other)),
    }
    chars.as_str()
}
