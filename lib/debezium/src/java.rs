//! JSON's scalars as Java and Jackson write them.

use std::io::Write;

use opgate_event::json::scalar;

/// Appends to JSON text.
pub trait Append {
    fn raw(&mut self, text: impl AsRef<[u8]>) -> &mut Self;
    fn integer(&mut self, integer: i64) -> &mut Self;
    fn integer_or_null(&mut self, integer: Option<i64>) -> &mut Self;
    /// Quoted and escaped.
    fn string(&mut self, text: &[u8]) -> &mut Self;
    /// As `Double.toString` of Java 19 and later. `plus` is written before a positive exponent.
    fn double(&mut self, double: f64, plus: &str) -> &mut Self;
}

impl Append for Vec<u8> {
    #[inline]
    fn raw(&mut self, text: impl AsRef<[u8]>) -> &mut Self {
        self.extend_from_slice(text.as_ref());
        self
    }

    fn integer(&mut self, integer: i64) -> &mut Self {
        self.raw(itoa::Buffer::new().format(integer))
    }

    fn integer_or_null(&mut self, integer: Option<i64>) -> &mut Self {
        match integer {
            Some(integer) => self.integer(integer),
            None => self.raw("null"),
        }
    }

    fn string(&mut self, text: &[u8]) -> &mut Self {
        if scalar::is_bare(text) {
            return self.raw("\"").raw(text).raw("\"");
        }
        self.push(b'"');
        for character in scalar::valid_utf8(text).chars() {
            if let Some(letter) = short_escape(character) {
                self.extend([b'\\', letter]);
            } else if character < ' ' || character.len_utf16() > 1 {
                for unit in character.encode_utf16(&mut [0; 2]) {
                    write!(self, "\\u{unit:04X}").expect("writing to memory cannot fail");
                }
            } else {
                self.raw(character.encode_utf8(&mut [0; 4]).as_bytes());
            }
        }
        self.raw("\"")
    }

    fn double(&mut self, double: f64, plus: &str) -> &mut Self {
        if double.is_nan() {
            return self.raw("NaN");
        }
        if double.is_infinite() {
            return self.raw(if double > 0.0 { "Infinity" } else { "-Infinity" });
        }
        // The shortest digits, of which two that are equally close round to the even one, as in Java.
        let mut buffer = zmij::Buffer::new();
        let shortest = buffer.format_finite(double);
        if double == 0.0 || (1e-3..1e7).contains(&double.abs()) {
            return self.raw(shortest);
        }
        let (mut digits, mut exponent) = scientific(shortest);
        if digits.len() == 1 {
            // Java writes the closest two digits, so the least double is 4.9E-324.
            (digits, exponent) = scientific(&format!("{double:.1e}"));
        }
        let (first, rest) = digits.split_at(1);
        self.raw(if double < 0.0 { "-" } else { "" }).raw(first).raw(".").raw(if rest.is_empty() { "0" } else { rest });
        self.raw("E").raw(if exponent > 0 { plus } else { "" }).integer(exponent)
    }
}

/// The significant digits of a number that is not zero, and the power of ten of the first.
fn scientific(number: &str) -> (String, i64) {
    let (mantissa, exponent) =
        number.trim_start_matches('-').split_once('e').unwrap_or((number.trim_start_matches('-'), "0"));
    let (whole, fraction) = mantissa.split_once('.').unwrap_or((mantissa, ""));
    let digits = [whole, fraction].concat();
    let zeros = digits.len() - digits.trim_start_matches('0').len();
    let power = exponent.parse().unwrap_or(0) + whole.len() as i64 - zeros as i64 - 1;
    (digits.trim_matches('0').to_owned(), power)
}

/// What follows the backslash, for the characters that JSON escapes with one letter.
pub fn short_escape(character: char) -> Option<u8> {
    match character {
        '"' | '\\' => Some(character as u8),
        '\u{8}' => Some(b'b'),
        '\u{c}' => Some(b'f'),
        '\n' => Some(b'n'),
        '\r' => Some(b'r'),
        '\t' => Some(b't'),
        _ => None,
    }
}
