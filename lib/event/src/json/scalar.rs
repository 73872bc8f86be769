//! The text of strings, dates and bytes.

use std::{
    borrow::Cow,
    sync::atomic::{AtomicU64, Ordering},
};

use base64::{Engine, engine::general_purpose::STANDARD};

/// 0000-01-01T00:00:00.000Z and 9999-12-31T23:59:59.999Z.
const EARLIEST: i64 = -62_167_219_200_000;
pub const LATEST: i64 = 253_402_300_799_999;
const DAY: i64 = 86_400_000;

static LOSSY: AtomicU64 = AtomicU64::new(0);

/// How many values have lost something in a conversion since this process started.
pub fn lossy_values() -> u64 {
    LOSSY.load(Ordering::Relaxed)
}

/// Counts a value that lost something, here or in another conversion.
pub fn count_lossy() {
    LOSSY.fetch_add(1, Ordering::Relaxed);
}

#[inline]
pub fn string(out: &mut Vec<u8>, text: &[u8]) {
    if is_bare(text) {
        out.reserve(text.len() + 2);
        out.push(b'"');
        out.extend_from_slice(text);
        out.push(b'"');
    } else {
        serde_json::to_writer(out, &valid_utf8(text)).expect("writing to memory cannot fail");
    }
}

/// Whether it is all ASCII that needs no escape, tested eight bytes at a time.
#[inline]
pub fn is_bare(text: &[u8]) -> bool {
    const ONES: u64 = u64::MAX / 255;
    let (words, rest) = text.as_chunks();
    let mut high_bits = 0;
    for word in words {
        let word = u64::from_le_bytes(*word);
        let control = word.wrapping_sub(ONES * 0x20);
        let quote = (word ^ (ONES * b'"' as u64)).wrapping_sub(ONES);
        let backslash = (word ^ (ONES * b'\\' as u64)).wrapping_sub(ONES);
        high_bits |= word | control | quote | backslash;
    }
    high_bits & (ONES << 7) == 0 && rest.iter().all(|&byte| matches!(byte, 0x20..0x80) && byte != b'"' && byte != b'\\')
}

pub fn valid_utf8(text: &[u8]) -> Cow<'_, str> {
    str::from_utf8(text).map(Cow::Borrowed).unwrap_or_else(|_| {
        count_lossy();
        String::from_utf8_lossy(text)
    })
}

pub fn date(millis: i64) -> [u8; 24] {
    let clamped = millis.clamp(EARLIEST, LATEST);
    if clamped != millis {
        count_lossy();
    }
    let day =
        jiff::civil::date(1970, 1, 1).saturating_add(jiff::SignedDuration::from_hours(clamped.div_euclid(DAY) * 24));
    let time = clamped.rem_euclid(DAY);
    let mut text = *b"0000-00-00T00:00:00.000Z";
    for (columns, mut number) in [
        (0..4, day.year().into()),
        (5..7, day.month().into()),
        (8..10, day.day().into()),
        (11..13, time / 3_600_000),
        (14..16, time / 60_000 % 60),
        (17..19, time / 1000 % 60),
        (20..23, time % 1000),
    ] {
        for digit in text[columns].iter_mut().rev() {
            *digit += (number % 10) as u8;
            number /= 10;
        }
    }
    text
}

pub fn hex(out: &mut Vec<u8>, bytes: &[u8]) {
    let start = out.len();
    out.resize(start + 2 * bytes.len(), 0);
    hex::encode_to_slice(bytes, &mut out[start..]).expect("each byte has two digits");
}

/// `bytes` must be 16 long.
pub fn uuid(out: &mut Vec<u8>, bytes: &[u8]) {
    for group in [0..4, 4..6, 6..8, 8..10, 10..16] {
        hex(out, &bytes[group]);
        out.push(b'-');
    }
    out.pop();
}

pub fn base64(out: &mut Vec<u8>, bytes: &[u8]) {
    let start = out.len();
    out.resize(start + bytes.len().div_ceil(3) * 4, 0);
    STANDARD.encode_slice(bytes, &mut out[start..]).expect("room was made for the padded text");
}
