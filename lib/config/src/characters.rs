//! Characters that come along when text is copied from a web page or a chat, and how messages show text.

use unicode_normalization::UnicodeNormalization;

const CURLY_QUOTES: [char; 5] = ['“', '”', '„', '‘', '’'];
const MAX_SHOWN: usize = 120;

/// White space of any kind, or a character that has no width.
pub fn is_blank(c: char) -> bool {
    c.is_whitespace() || is_invisible(c) || is_joiner(c)
}

fn is_invisible(c: char) -> bool {
    matches!(c, '\u{ad}' | '\u{200b}' | '\u{200e}' | '\u{200f}' | '\u{202a}'..='\u{202e}' | '\u{2060}' | '\u{feff}')
}

/// Emoji and some scripts need these inside a word.
fn is_joiner(c: char) -> bool {
    matches!(c, '\u{200c}' | '\u{200d}')
}

fn is_odd_space(c: char) -> bool {
    matches!(c, '\u{a0}' | '\u{2000}'..='\u{200a}' | '\u{202f}')
}

/// An accent that follows its letter as a character of its own, as in text copied from a PDF or a macOS file name.
fn is_separate_accent(c: char) -> bool {
    matches!(c, '\u{300}'..='\u{36f}')
}

/// Returns a description of what was probably pasted into `text` by accident, and the cleaned text. Curly quotes count
/// only in a `plain` (unquoted) scalar, where they were meant as its quotes.
pub fn pasted(text: &str, plain: bool) -> Option<(&'static str, String)> {
    let joiners_are_stray = text.chars().all(|c| c.is_ascii() || is_blank(c));
    let visible = text.chars().filter(|c| !(is_invisible(*c) || joiners_are_stray && is_joiner(*c)));
    let cleaned: String = visible.map(|c| if is_odd_space(c) { ' ' } else { c }).collect();
    let bare = cleaned.trim();
    if plain && bare.starts_with(CURLY_QUOTES) {
        let bare = bare.trim_start_matches(CURLY_QUOTES).trim_end_matches(CURLY_QUOTES).trim_end_matches(['"', '\'']);
        Some(("curly quotes, which become part of the text", bare.to_owned()))
    } else if text.contains(is_odd_space) {
        Some(("a no-break or other special space", bare.to_owned()))
    } else if text.contains(is_separate_accent) && !unicode_normalization::is_nfc(text) {
        Some(("an accent that is a separate character", bare.nfc().collect()))
    } else {
        (cleaned != text).then(|| ("an invisible character", bare.to_owned()))
    }
}

/// The start of the text with each digit as `9`, to compare with a form such as `9999-99-99`.
pub fn shape(text: &str) -> String {
    text.chars().take(40).map(|c| if c.is_ascii_digit() { '9' } else { c }).collect()
}

/// Formats text for a message: one short line, with invisible characters escaped.
pub fn shown(text: &str) -> String {
    let ellipsis = if text.chars().nth(MAX_SHOWN).is_some() { "…" } else { "" };
    escaped(text.chars().take(MAX_SHOWN)) + ellipsis
}

/// Puts text in double quotes, in a form that YAML, JSON and mongosh all read the same way.
pub fn quoted(text: &str) -> String {
    escaped(serde_json::Value::from(text).to_string().chars())
}

fn escaped(text: impl Iterator<Item = char>) -> String {
    let is_hidden = |c: char| c != ' ' && (c.is_control() || is_blank(c) || is_separate_accent(c));
    text.map(|c| if is_hidden(c) { format!("\\u{:04x}", u32::from(c)) } else { c.to_string() }).collect()
}
