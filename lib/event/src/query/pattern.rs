//! A query's regular expressions, run by PCRE2 with the options that MongoDB gives it.

use std::sync::atomic::{AtomicBool, Ordering};

use bson::spec::ElementType as Kind;

use super::{
    QueryError,
    answer::{Answer, Undecided},
};
use crate::Value;

/// Limits a search to 32 MiB. Its steps keep PCRE2's own limit of ten million. MongoDB allows less of both.
const LIMITS: &str = "(*LIMIT_HEAP=32768)";

/// PCRE2's codes for mistakes that every release refuses: a trailing backslash, an unclosed class, a reversed range,
/// an unclosed group, a reference to no group, and an unopened group.
const MISTAKES: [i32; 6] = [101, 106, 108, 114, 115, 122];
const NOTHING_TO_REPEAT: i32 = 109;
const UNICODE_ESCAPE: i32 = 137;
const HYPHEN_BESIDE_CLASS: i32 = 150;

pub struct Pattern {
    engine: Engine,
    /// PCRE2's error, if the pattern loaded only because an earlier release accepted its syntax.
    pub refusal: Option<String>,
    /// The pattern and its options. A stored regular expression matches if both are identical.
    source: (Vec<u8>, Vec<u8>),
    /// False only if a search takes time in proportion to the text.
    pub may_be_slow: bool,
    is_skipped: AtomicBool,
}

enum Engine {
    Pcre(pcre2::bytes::Regex),
    /// These two are only for [old syntax](old_syntax).
    Rust(regex::Regex),
    None,
}

impl Pattern {
    pub fn new(pattern: &[u8], options: &[u8]) -> Result<Self, QueryError> {
        let (text, flags) = (String::from_utf8_lossy(pattern), String::from_utf8_lossy(options));
        if let Some(option) = flags.chars().find(|option| !"imsxu".contains(*option)) {
            return Err(QueryError::Regex(format!("unknown option `{option}`; use i, m, s or x")));
        }
        let (engine, refusal) = match compile(&text, &flags) {
            Ok(regex) => (Engine::Pcre(regex), None),
            Err(error) => {
                let cause = cause(&error);
                let engine = old_syntax(&text, &flags, error).ok_or_else(|| QueryError::Regex(cause.clone()))?;
                (engine, Some(cause))
            }
        };
        let may_be_slow = refusal.is_some() || !is_linear(&text, &flags);
        Ok(Self { engine, refusal, source: (pattern.into(), options.into()), may_be_slow, is_skipped: false.into() })
    }

    /// Leaves every later search undecided.
    pub fn skip_searches(&self) {
        self.is_skipped.store(true, Ordering::Relaxed);
    }

    pub fn matches(&self, value: Value<'_>) -> Answer {
        match value.kind() {
            Kind::String | Kind::Symbol => self.search(&String::from_utf8_lossy(value.string_bytes())),
            Kind::RegularExpression => Ok(value.regex() == (&self.source.0[..], &self.source.1[..])),
            _ => Ok(false),
        }
    }

    fn search(&self, text: &str) -> Answer {
        match &self.engine {
            _ if self.is_skipped.load(Ordering::Relaxed) => Err(Undecided::NotSearched),
            Engine::Pcre(regex) => regex.is_match(text.as_bytes()).map_err(|_| Undecided::SearchLimit),
            Engine::Rust(regex) => Ok(regex.is_match(text)),
            Engine::None => Err(Undecided::InvalidPattern),
        }
    }
}

/// A cautious test that does not parse: a few choices at most, and a repeat only as the single one of an anchored pattern.
fn is_linear(pattern: &str, flags: &str) -> bool {
    let count = |signs: &[char]| pattern.matches(signs).count();
    let is_anchored = pattern.starts_with('^') && !flags.contains('m') && count(&['(', '|']) == 0;
    count(&['*', '+', '{']) <= usize::from(is_anchored)
        && count(&['(', '?']) <= 3
        && !["(?", r"\g", r"\X"].iter().any(|construct| pattern.contains(construct))
}

/// Like MongoDB, it uses no JIT compiler. The JIT's limits differ between machines, and so would the answers.
fn compile(pattern: &str, flags: &str) -> Result<pcre2::bytes::Regex, pcre2::Error> {
    pcre2::bytes::RegexBuilder::new()
        .utf(true)
        .caseless(flags.contains('i'))
        .multi_line(flags.contains('m'))
        .dotall(flags.contains('s'))
        .extended(flags.contains('x'))
        .build(&format!("{LIMITS}{pattern}"))
}

/// Where in the pattern PCRE2 stopped.
fn offset(error: &pcre2::Error) -> usize {
    error.offset().unwrap_or_default().saturating_sub(LIMITS.len())
}

/// PCRE2's message without its offset, which counts [`LIMITS`] too.
fn cause(error: &pcre2::Error) -> String {
    error.to_string().splitn(3, ": ").last().unwrap_or_default().to_owned()
}

/// An engine for a pattern that PCRE2 refused with `error` and Opgate 0.1 accepted, since a config that holds one must
/// still load. None if the pattern was never valid.
fn old_syntax(pattern: &str, flags: &str, mut error: pcre2::Error) -> Option<Engine> {
    let mut text = pattern.to_owned();
    while let Some(corrected) = correct(&text, &error) {
        text = corrected;
        match compile(&text, flags) {
            Ok(regex) => return Some(Engine::Pcre(regex)),
            Err(next) => error = next,
        }
    }
    // The `regex` crate has the rest of the old syntax, such as `\p{Letter}`, apart from look-around.
    let built = regex::RegexBuilder::new(&text)
        .case_insensitive(flags.contains('i'))
        .multi_line(flags.contains('m'))
        .dot_matches_new_line(flags.contains('s'))
        .ignore_whitespace(flags.contains('x'))
        .build();
    match built {
        Ok(regex) => Some(Engine::Rust(regex)),
        Err(_) if MISTAKES.contains(&error.code()) || error.code() == NOTHING_TO_REPEAT => None,
        Err(_) => Some(Engine::None),
    }
}

/// Rewrites `\u00e9` as `\x{00e9}`, or the hyphen of `[\w-.]` as `\x2d`. Each call removes one of them.
fn correct(pattern: &str, error: &pcre2::Error) -> Option<String> {
    // PCRE2 points at the mistake or just past it.
    let up_to_error = &pattern[..pattern.ceil_char_boundary(offset(error) + 1)];
    match error.code() {
        HYPHEN_BESIDE_CLASS => {
            let at = up_to_error.rfind('-')?;
            Some(format!(r"{}\x2d{}", &pattern[..at], &pattern[at + 1..]))
        }
        UNICODE_ESCAPE => {
            let at = up_to_error.rfind(r"\u")?;
            let (digits, rest) = pattern[at + 2..].split_at_checked(4)?;
            let is_hex = digits.bytes().all(|digit| digit.is_ascii_hexdigit());
            is_hex.then(|| format!(r"{}\x{{{digits}}}{rest}", &pattern[..at]))
        }
        _ => None,
    }
}
