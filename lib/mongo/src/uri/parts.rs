//! A connection string, split into its address and its options.

use opgate_config::closest;
use percent_encoding::{AsciiSet, CONTROLS, utf8_percent_encode};

use super::{
    bad_option, malformed,
    options::{self, Rule},
};
use crate::{Error, ErrorKind, Result};

/// Other drivers take these unencoded in a user name or a password. Whatever is not ASCII is encoded too.
const ENCODED_IN_CREDENTIALS: &AsciiSet = &CONTROLS.add(b'#').add(b'[').add(b']');
const MAY_HOLD_SECRETS: [&str; 3] = ["authMechanismProperties", "proxyPassword", "tlsCertificateKeyFilePassword"];

pub(super) struct Uri {
    /// Everything before the `?`.
    address: String,
    /// By the driver's names, with values still percent-encoded. Only `readPreferenceTags` may be repeated.
    pub(super) options: Vec<(&'static str, String)>,
}

impl Uri {
    /// Leaves out the options that have no effect here, and fails on one that is unknown or cannot be honoured.
    pub(super) fn parse(text: &str) -> Result<Self> {
        let (address, query) = text.split_once('?').unwrap_or((text, ""));
        let mut uri = Self { address: encode_credentials(address), options: Vec::new() };
        let (pairs, mut follows_secret) = (split(query), false);
        for (index, pair) in pairs.iter().enumerate() {
            let Some((written, value)) = pair.split_once('=') else {
                return Err(malformed(&format!("its option number {} has no `=`", index + 1)));
            };
            let Some((name, rule)) = options::find(written) else {
                // What looks like an option may be the rest of a password that has an unencoded `?` or `&`.
                let may_be_secret = follows_secret || pairs[index..].iter().any(|pair| pair.contains('@'));
                return Err(unknown(written, index, may_be_secret));
            };
            follows_secret |= MAY_HOLD_SECRETS.contains(&name);
            match rule {
                Rule::Text => uri.set(name, value),
                // MongoDB's specification forbids this, since the last value could turn TLS off unnoticed.
                Rule::Flag if matches!(name, "tls" | "ssl") && uri.get(name).is_some_and(|it| it != flag(value)) => {
                    return Err(bad_option(name, "it is given twice, with different values", "remove one of them"));
                }
                Rule::Flag => uri.set(name, flag(value)),
                Rule::Ignored => {}
                Rule::Refused { reason, fix } => return Err(bad_option(name, reason, fix)),
            }
        }
        Ok(uri)
    }

    pub(super) fn get(&self, name: &str) -> Option<&str> {
        self.options.iter().find(|(own, _)| *own == name).map(|(_, value)| value.as_str())
    }

    /// The last value of a repeated option counts, as in Python and Java.
    pub(super) fn set(&mut self, name: &'static str, value: &str) {
        if name != "readPreferenceTags" {
            self.remove(name);
        }
        self.options.push((name, value.to_owned()));
    }

    pub(super) fn remove(&mut self, name: &str) -> Option<String> {
        let index = self.options.iter().position(|(own, _)| *own == name)?;
        Some(self.options.remove(index).1)
    }

    /// The string for the driver, with the first `count` options.
    pub(super) fn with_options(&self, count: usize) -> String {
        let pairs: Vec<_> = self.options[..count].iter().map(|(name, value)| format!("{name}={value}")).collect();
        format!("{}?{}", self.address, pairs.join("&"))
    }
}

fn encode_credentials(address: &str) -> String {
    match address.rsplit_once('@') {
        Some((before, hosts)) => format!("{}@{hosts}", utf8_percent_encode(before, ENCODED_IN_CREDENTIALS)),
        None => address.to_owned(),
    }
}

/// Python and Java also take `;` between options. Unless a known option follows it, it is part of a value.
fn split(query: &str) -> Vec<&str> {
    let begins_option =
        |rest: &str| rest.is_empty() || rest.split_once('=').is_some_and(|(name, _)| options::find(name).is_some());
    let mut pairs = Vec::new();
    for part in query.split('&') {
        let mut start = 0;
        for (at, _) in part.match_indices(';').filter(|(at, _)| begins_option(&part[at + 1..])) {
            pairs.push(&part[start..at]);
            start = at + 1;
        }
        pairs.push(&part[start..]);
    }
    pairs.retain(|pair| !pair.is_empty());
    pairs
}

fn flag(value: &str) -> &str {
    match value.to_ascii_lowercase().as_str() {
        "true" | "yes" | "1" => "true",
        "false" | "no" | "0" => "false",
        _ => value,
    }
}

/// Python and Java only warn of an unknown option. Here it is an error, since it may be a misspelt `tls`.
fn unknown(written: &str, index: usize, may_be_secret: bool) -> Error {
    let is_word = written.len() <= 40 && written.chars().all(|c| c.is_ascii_alphanumeric() || "_.-".contains(c));
    let (option, mut fix) = if is_word && !may_be_secret {
        (format!("`{written}`"), "remove it".to_owned())
    } else {
        (format!("number {}", index + 1), "remove it, or percent-encode any `?` and `&` in passwords".to_owned())
    };
    if let Some(similar) = closest(written, options::names()) {
        fix = format!("did you mean `{similar}`?");
    }
    Error::new(ErrorKind::Unsupported, format!("the MongoDB URI's option {option} is unknown"), fix)
}
