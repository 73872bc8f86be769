//! Reads the options that all HTTP sinks and steps share. No message shows a URL or a header's value.

use super::{Field, Fields, field::all, scalar::UNKNOWN};
use crate::{EnvString, METHODS, RESERVED_HEADERS, Tls, UrlError, check_url, grammar::TLS_FILES};

pub fn url(field: &Field) -> Option<EnvString> {
    let (text, outline) = field.outline()?;
    // Text after a variable may still be part of the host, so only the scheme before it can be checked.
    let verdict = match outline.split_once(UNKNOWN) {
        Some((before, _)) if !before.contains("://") => Ok(()),
        Some((before, _)) if before.matches('/').count() < 3 => check_url(&format!("{}host", scheme(before))).map(drop),
        _ => check_url(&outline).map(drop),
    };
    let help = match verdict {
        Ok(()) => return Some(text),
        Err(UrlError::TemplatedHost) => "put placeholders after the host's `/`, or use `target` with `allow_hosts`",
        Err(_) => "write it as in `http://localhost:9000/orders`",
    };
    field.fail(format!("`{}` is not a valid URL: {}", field.key, verdict.err()?), help)
}

fn scheme(url: &str) -> &str {
    &url[..url.find("://").map_or(0, |end| end + 3)]
}

pub fn method(field: &Field) -> Option<String> {
    let method = field.resolved()?.to_uppercase();
    if METHODS.contains(&method.as_str()) { Some(method) } else { field.choice(METHODS).and(None) }
}

pub fn headers(fields: &Fields) -> Option<Vec<(String, EnvString)>> {
    let entries = fields.optional("headers", Field::entries)?.unwrap_or_default();
    // A bad name may be a whole header without its colon, and a problem with the value would quote it.
    all(entries.iter().map(|(name, value)| Some((header_name(name)?, header_value(value)?))))
}

fn header_name(field: &Field) -> Option<String> {
    let name = field.verbatim()?;
    if name.is_empty() || !name.chars().all(|c| c.is_ascii_alphanumeric() || "!#$%&'*+-.^_`|~".contains(c)) {
        return field
            .fail("this is not a header's name", "write `Name: value`, with letters, digits and `-` in the name");
    }
    if RESERVED_HEADERS.contains(&name.to_lowercase().as_str()) {
        return field.fail(format!("Opgate sets the header `{name}` itself"), "remove it");
    }
    Some(name.to_owned())
}

pub fn header_value(field: &Field) -> Option<EnvString> {
    if field.verbatim()?.contains(|c: char| c.is_ascii_control() && c != '\t') {
        return field.fail(format!("`{}` has a line break or a control character", field.key), "write it on one line");
    }
    field.text()
}

pub fn tls(parent: &Fields) -> Option<Tls> {
    let fields = parent.section_or_defaults("tls", &TLS_FILES)?;
    fields.needs("cert_file", "key_file");
    fields.needs("key_file", "cert_file");
    let [ca_file, cert_file, key_file] =
        ["ca_file", "cert_file", "key_file"].map(|key| fields.optional(key, Field::text));
    let accepts_any_certificate = !fields.read("verify", Field::flag)?;
    if accepts_any_certificate {
        fields.get("verify")?.warn(
            "with `verify: false`, anyone on the network can pose as the server, and read what is sent to it",
            "name the server's certificate authority in `ca_file` instead",
        );
    }
    Some(Tls { ca_file: ca_file?, cert_file: cert_file?, key_file: key_file?, accepts_any_certificate })
}
