//! A service's file of variables.

use anyhow::{Context, ensure};

/// Reads lines of `NAME=value`. An error gives the line's number but not its text, which may be a secret.
pub fn parse(file: &[u8]) -> anyhow::Result<Vec<(String, String)>> {
    let text = opgate_config::decode_text(file.to_vec()).ok().filter(|text| !text.contains('\0'));
    let text = text.context("it is not text; save it as UTF-8")?;
    let mut variables = Vec::new();
    for (number, line) in (1..).zip(text.lines().map(str::trim)) {
        if line.is_empty() || line.starts_with('#') {
            continue;
        }
        let (name, value) = line.split_once('=').map_or(("", ""), |(name, value)| (name.trim(), value.trim()));
        let is_name = !name.is_empty() && name.chars().all(|letter| letter.is_ascii_alphanumeric() || letter == '_');
        ensure!(is_name, "line {number} must have the form NAME=value");
        let unquoted = ['"', '\''].into_iter().find_map(|quote| value.strip_prefix(quote)?.strip_suffix(quote));
        variables.push((name.to_owned(), unquoted.unwrap_or(value).to_owned()));
    }
    Ok(variables)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_encoding_that_windows_writes_is_read() {
        let text = "URI=mongodb://a/?b=c#d\r\n\r\n# note\r\n KEY = \" é \" \r\nDIR='C:\\new'\nNONE=\nQUOTE=\"";
        let expected =
            [("URI", "mongodb://a/?b=c#d"), ("KEY", " é "), ("DIR", "C:\\new"), ("NONE", ""), ("QUOTE", "\"")];
        let marked = format!("\u{feff}{text}");
        let utf16: Vec<u8> = marked.encode_utf16().flat_map(u16::to_le_bytes).collect();
        for file in [text.as_bytes(), marked.as_bytes(), &utf16] {
            assert_eq!(parse(file).unwrap(), expected.map(|(name, value)| (name.to_owned(), value.to_owned())));
        }
    }

    #[test]
    fn an_error_does_not_show_the_line() {
        for (file, expected) in [
            (&b"A=1\nsecret"[..], "line 2 must have the form NAME=value"),
            (b"set A=secret", "line 1 must have the form NAME=value"),
            (b"=secret", "line 1 must have the form NAME=value"),
            (b"A=\xe9", "it is not text; save it as UTF-8"),
            (b"A=\0", "it is not text; save it as UTF-8"),
        ] {
            assert_eq!(format!("{:#}", parse(file).unwrap_err()), expected);
        }
    }
}
