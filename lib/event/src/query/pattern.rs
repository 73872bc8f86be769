//! A query's regular expressions, run by PCRE2 with the options that MongoDB gives it.

use bson::spec::ElementType as Kind;

use super::{
    QueryError,
    answer::{Answer, Undecided},
    old_syntax,
};
use crate::Value;

/// Limits a search to 32 MiB. Its steps keep PCRE2's own limit of ten million. MongoDB allows less of both.
const LIMITS: &str = "(*LIMIT_HEAP=32768)";

pub struct Pattern {
    engine: Engine,
    /// PCRE2's error, if the pattern loaded only because an earlier release accepted its syntax.
    pub refusal: Option<String>,
    /// The pattern and its options. A stored regular expression matches if both are identical.
    source: (Vec<u8>, Vec<u8>),
}

pub enum Engine {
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
                let engine =
                    old_syntax::engine(&text, &flags, error).ok_or_else(|| QueryError::Regex(cause.clone()))?;
                (engine, Some(cause))
            }
        };
        Ok(Self { engine, refusal, source: (pattern.into(), options.into()) })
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
            Engine::Pcre(regex) => regex.is_match(text.as_bytes()).map_err(|_| Undecided::SearchLimit),
            Engine::Rust(regex) => Ok(regex.is_match(text)),
            Engine::None => Err(Undecided::InvalidPattern),
        }
    }
}

/// Like MongoDB, it uses no JIT compiler. The JIT's limits differ between machines, and so would the answers.
pub fn compile(pattern: &str, flags: &str) -> Result<pcre2::bytes::Regex, pcre2::Error> {
    pcre2::bytes::RegexBuilder::new()
        .utf(true)
        .caseless(flags.contains('i'))
        .multi_line(flags.contains('m'))
        .dotall(flags.contains('s'))
        .extended(flags.contains('x'))
        .build(&format!("{LIMITS}{pattern}"))
}

/// Where in the pattern PCRE2 stopped.
pub fn offset(error: &pcre2::Error) -> usize {
    error.offset().unwrap_or_default().saturating_sub(LIMITS.len())
}

/// PCRE2's message without its offset, which counts [`LIMITS`] too.
fn cause(error: &pcre2::Error) -> String {
    error.to_string().splitn(3, ": ").last().unwrap_or_default().to_owned()
}
