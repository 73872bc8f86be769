//! The tokens of mongosh's syntax. Curly quotes count as quotes, and invisible characters as white space.

use crate::{characters::is_blank, tree::Node};

pub struct SyntaxError {
    /// An empty node at the position of the error.
    pub at: Node,
    pub cause: String,
}

pub type Parsed<T = Node> = Result<T, SyntaxError>;

/// Every method that reads a token first skips white space and comments.
#[derive(Clone)]
pub struct Scanner<'t> {
    rest: &'t str,
    line: usize,
    column: usize,
    /// The column at which each line of the text begins in the file.
    margin: usize,
}

impl<'t> Scanner<'t> {
    pub fn new(text: &'t str, start: &Node) -> Self {
        Self { rest: text, line: start.line, column: start.column, margin: start.column }
    }

    pub fn rest(&self) -> &'t str {
        self.rest
    }

    /// An empty node at the next token.
    pub fn position(&mut self) -> Node {
        self.skip();
        Node::at(self.line, self.column)
    }

    pub fn fail<T>(&mut self, cause: impl Into<String>) -> Parsed<T> {
        Err(SyntaxError { at: self.position(), cause: cause.into() })
    }

    pub fn peek(&mut self) -> Option<char> {
        self.skip();
        self.rest.chars().next()
    }

    pub fn take(&mut self, symbol: char) -> bool {
        let found = self.peek() == Some(symbol);
        if found {
            self.advance(symbol.len_utf8());
        }
        found
    }

    pub fn expect(&mut self, symbol: char) -> Parsed<()> {
        if self.take(symbol) { Ok(()) } else { self.fail(format!("expected `{symbol}`")) }
    }

    pub fn end(&mut self) -> Parsed<()> {
        if self.peek().is_none() { Ok(()) } else { self.fail("expected the end of the query") }
    }

    /// Skips Markdown's backticks, and the name of a language after them.
    pub fn skip_code_fence(&mut self) {
        while self.take('`') {
            let first_line = self.rest.split_once('\n').map_or("", |(line, _)| line);
            if first_line.chars().all(|c| c.is_ascii_alphabetic()) {
                self.advance(first_line.len());
            }
        }
    }

    /// A name, a number or other text without quotes. It may hold a `${VAR}`. Empty if there is none.
    pub fn word(&mut self, ends_at_colon: bool) -> &'t str {
        self.skip();
        let (mut in_variable, mut previous) = (false, ' ');
        let end = self.rest.find(|c: char| {
            let inside = in_variable || (previous == '$' && c == '{');
            (in_variable, previous) = (inside && c != '}', c);
            !inside && (is_blank(c) || ",;{}[]()\"'`".contains(c) || (ends_at_colon && c == ':'))
        });
        self.advance(end.unwrap_or(self.rest.len()))
    }

    /// Looks ahead for a function's name, skipping `new`. Returns a scanner positioned after it, and the name.
    pub fn try_call_name(&self) -> (Self, &'t str) {
        let mut after = self.clone();
        let name = match after.word(true) {
            "new" => after.word(true),
            name => name,
        };
        (after, name)
    }

    /// None if the next token is not a string.
    pub fn string(&mut self) -> Parsed<Option<String>> {
        let closers = match self.peek() {
            Some('"') => "\"",
            Some('\'') => "'",
            Some('“' | '”' | '„') => "”“\"",
            Some('‘' | '’') => "’'",
            _ => return Ok(None),
        };
        // UTF-16, because two escapes can make one character.
        let mut units = Vec::new();
        let mut chars = self.rest.chars();
        chars.next();
        while let Some(c) = chars.next() {
            if closers.contains(c) {
                self.advance(self.rest.len() - chars.as_str().len());
                return Ok(Some(String::from_utf16_lossy(&units)));
            }
            match c {
                '\\' => unescape(&mut chars, &mut units),
                _ => units.extend_from_slice(c.encode_utf16(&mut [0; 2])),
            }
        }
        self.fail("this string has no closing quote")
    }

    /// The pattern and the flags of `/pattern/flags`. None if the next token is something else.
    pub fn regex(&mut self) -> Parsed<Option<(&'t str, &'t str)>> {
        if self.peek() != Some('/') {
            return Ok(None);
        }
        let (mut escaped, mut in_class) = (false, false);
        let length = self.rest[1..].find(|c| {
            let ends = c == '\n' || (c == '/' && !escaped && !in_class);
            in_class = if escaped { in_class } else { c == '[' || (in_class && c != ']') };
            escaped = !escaped && c == '\\';
            ends
        });
        let Some((pattern, after)) = length.map(|length| self.rest[1..].split_at(length)) else {
            return self.fail("this regular expression has no closing `/`");
        };
        let flags = after[1..].split(|c: char| !c.is_alphanumeric()).next().unwrap_or_default();
        if after.starts_with('\n') || !flags.chars().all(|flag| "dgimsuxy".contains(flag)) {
            return self.fail("this is not a regular expression, and text needs quotes");
        }
        self.advance(pattern.len() + flags.len() + 2);
        Ok(Some((pattern, flags)))
    }

    fn skip(&mut self) {
        loop {
            self.advance(self.rest.len() - self.rest.trim_start_matches(is_blank).len());
            let closer = match self.rest.as_bytes() {
                [b'/', b'/', ..] | [b'#', ..] => "\n",
                [b'/', b'*', ..] => "*/",
                _ => return,
            };
            self.advance(self.rest.find(closer).map_or(self.rest.len(), |end| end + closer.len()));
        }
    }

    fn advance(&mut self, bytes: usize) -> &'t str {
        let (taken, rest) = self.rest.split_at(bytes);
        for c in taken.chars() {
            (self.line, self.column) =
                if c == '\n' { (self.line + 1, self.margin) } else { (self.line, self.column + 1) };
        }
        self.rest = rest;
        taken
    }
}

/// Reads what follows a backslash. An unknown escape keeps its backslash, which a pattern such as `"\d"` needs.
fn unescape(chars: &mut std::str::Chars, units: &mut Vec<u16>) {
    let rest = chars.as_str();
    let hex = |digits: usize| Some((u16::from_str_radix(rest.get(1..=digits)?, 16).ok()?, 1 + digits));
    let known = match rest.bytes().next() {
        Some(b'u') => hex(4),
        Some(b'x') => hex(2),
        Some(b'b') => Some((8, 1)),
        Some(b't') => Some((9, 1)),
        Some(b'n') => Some((10, 1)),
        Some(b'f') => Some((12, 1)),
        Some(b'r') => Some((13, 1)),
        Some(itself @ (b'"' | b'\'' | b'\\' | b'/')) => Some((itself.into(), 1)),
        _ => None,
    };
    let (unit, length) = known.unwrap_or((b'\\'.into(), 0));
    units.push(unit);
    *chars = rest[length..].chars();
}
