//! Patterns that Opgate 0.1 accepted, and that PCRE2 and MongoDB refuse. A config that holds one must still load.

use super::pattern::{Engine, compile, offset};

/// PCRE2's codes for mistakes that every release refuses: a trailing backslash, an unclosed class, a reversed range,
/// an unclosed group, a reference to no group, and an unopened group.
const MISTAKES: [i32; 6] = [101, 106, 108, 114, 115, 122];
const NOTHING_TO_REPEAT: i32 = 109;
const UNICODE_ESCAPE: i32 = 137;
const HYPHEN_BESIDE_CLASS: i32 = 150;

/// An engine for a pattern that PCRE2 refused with `error`. None if the pattern was never valid.
pub fn engine(pattern: &str, flags: &str, mut error: pcre2::Error) -> Option<Engine> {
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
