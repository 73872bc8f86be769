//! Reads users' files as text, whichever editor saved them.

use std::{
    fs::{self, File},
    io::{self, Read},
    path::Path,
};

use encoding_rs::UTF_8;

use crate::{characters::is_blank, config_source::MAX_BYTES};

/// Reads a text file of at most 512 KiB: UTF-8, or UTF-16 with a byte order mark, with any line ending.
pub fn read_text(path: &Path) -> io::Result<String> {
    let mut bytes = Vec::new();
    File::open(path)?.take(MAX_BYTES as u64 + 1).read_to_end(&mut bytes)?;
    if bytes.len() > MAX_BYTES {
        return Err(io::Error::other("it is larger than the limit of 512KiB"));
    }
    decode_text(bytes)
}

/// As [`read_text`], for bytes of any length.
pub fn decode_text(bytes: Vec<u8>) -> io::Result<String> {
    let (text, is_malformed) = decode(&bytes);
    // A script may hold a NUL, but not at the start of a line. PowerShell's `>>` puts one there, by appending UTF-16.
    if !is_malformed && !text.contains("\n\0") {
        return Ok(text);
    }
    let before = text.split([char::REPLACEMENT_CHARACTER, '\0']).next().unwrap_or_default();
    let cause = format!("line {} is not UTF-8; save the whole file as UTF-8", before.split('\n').count());
    Err(io::Error::new(io::ErrorKind::InvalidInput, cause))
}

/// Reads a PEM file, or a NATS `.creds` file, with each line trimmed and ended. Their parsers silently skip a section
/// that has anything before its first line, such as the byte order mark of a file that was appended to another.
pub fn read_pem(path: &Path) -> io::Result<String> {
    // The comments between sections may be in any encoding.
    let (text, _) = decode(&fs::read(path)?);
    Ok(text.lines().flat_map(|line| [line.trim_matches(is_blank), "\n"]).collect())
}

/// The text, and whether any malformed bytes were replaced.
fn decode(bytes: &[u8]) -> (String, bool) {
    let (text, _, is_malformed) = UTF_8.decode(bytes);
    (text.trim_start_matches('\u{feff}').replace("\r\n", "\n").replace('\r', "\n"), is_malformed)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{EnvString, Tls};

    const PEM: &str = "-----BEGIN CERTIFICATE-----\nAAAA\n-----END CERTIFICATE-----\n";

    fn utf16(text: &str, unit: fn(u16) -> [u8; 2]) -> Vec<u8> {
        text.encode_utf16().flat_map(unit).collect()
    }

    #[test]
    fn each_encoding_and_line_ending_gives_the_same_text() {
        let (text, windows) = ("a: é😀\nb: '\0\u{fffd}'\n", "\u{feff}a: é😀\r\nb: '\0\u{fffd}'\r\n");
        for bytes in [
            text.as_bytes().to_vec(),
            text.replace('\n', "\r").into_bytes(),
            windows.as_bytes().to_vec(),
            utf16(windows, u16::to_le_bytes),
            utf16(windows, u16::to_be_bytes),
        ] {
            assert_eq!(decode_text(bytes).unwrap(), text);
        }
    }

    #[test]
    fn another_encoding_is_refused_with_its_line() {
        for (bytes, line) in [
            (b"a: 1\r\nb: caf\xe9\r\n".to_vec(), 2),
            (utf16("a: 1\nb: 2\n", u16::to_be_bytes), 1),
            ([b"a: 1\nb: 2\n".to_vec(), utf16("c: 3\r\n", u16::to_le_bytes)].concat(), 3),
        ] {
            let cause = decode_text(bytes).unwrap_err().to_string();
            assert_eq!(cause, format!("line {line} is not UTF-8; save the whole file as UTF-8"));
        }
    }

    #[test]
    fn a_pem_file_keeps_every_section_however_it_was_saved() {
        let directory = tempfile::tempdir().unwrap();
        let path = directory.path().join("ca.pem");
        let tls = Tls { ca_file: Some(EnvString::new(path.to_str().unwrap())), ..Tls::default() };
        let windows = format!("\u{feff}{}", PEM.replace('\n', "\r\n"));
        for (bytes, expected) in [
            (windows.repeat(2).into_bytes(), PEM.repeat(2)),
            (utf16(&windows, u16::to_le_bytes), PEM.to_owned()),
            (format!("  {}", PEM.trim_end().replace('\n', " \n  ")).into_bytes(), PEM.to_owned()),
            ([b"caf\xe9\n".as_slice(), PEM.as_bytes()].concat(), format!("caf\u{fffd}\n{PEM}")),
        ] {
            fs::write(&path, bytes).unwrap();
            assert_eq!(tls.read().unwrap().ca.unwrap(), expected.as_bytes());
        }
    }
}
