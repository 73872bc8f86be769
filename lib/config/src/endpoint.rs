//! Rules for URLs, hosts and signing secrets. They are applied to what is written when a config is checked, and again
//! by the service once it has resolved the variables.

use std::str::FromStr;

use base64::{Engine, prelude::*};
use url::{Host, Url};

pub const METHODS: &[&str] = &["POST", "PUT", "PATCH", "DELETE", "GET", "HEAD", "OPTIONS"];

/// These headers differ for each request, so Opgate has to set them.
pub const RESERVED_HEADERS: [&str; 7] = [
    "content-length",
    "transfer-encoding",
    "traceparent",
    "webhook-id",
    "webhook-timestamp",
    "webhook-signature",
    "opgate-replay",
];

#[derive(Debug, PartialEq, thiserror::Error)]
pub enum UrlError {
    #[error("it does not begin with http:// or https://")]
    Scheme,
    #[error("it has a placeholder in its host, which a document must not be able to choose")]
    TemplatedHost,
    #[error(transparent)]
    Malformed(#[from] url::ParseError),
}

/// Checks a URL or a URL template, and gives the part before its path.
pub fn check_url(text: &str) -> Result<Url, UrlError> {
    let (scheme, rest) = text.split_once("://").ok_or(UrlError::Scheme)?;
    if !matches!(scheme.to_ascii_lowercase().as_str(), "http" | "https") {
        return Err(UrlError::Scheme);
    }
    let authority = &rest[..rest.find(['/', '\\', '?', '#']).unwrap_or(rest.len())];
    if authority.contains('{') {
        return Err(UrlError::TemplatedHost);
    }
    Ok(format!("{scheme}://{authority}").parse()?)
}

/// An entry of `allow_hosts`: `api.example.com`, or `*.example.com` for any subdomain. Either may have a `:port`.
#[derive(Clone, Debug, PartialEq)]
pub struct AllowedHost {
    host: Host,
    below: bool,
    port: Option<u16>,
}

impl AllowedHost {
    pub fn allows(&self, url: &Url) -> bool {
        let host_fits = match (&self.host, url.host()) {
            (Host::Domain(parent), Some(Host::Domain(name))) if self.below => {
                name.strip_suffix(parent.as_str()).is_some_and(|child| child.len() > 1 && child.ends_with('.'))
            }
            (allowed, host) => host.is_some_and(|host| host == *allowed),
        };
        host_fits && self.port.is_none_or(|port| url.port_or_known_default() == Some(port))
    }
}

impl FromStr for AllowedHost {
    type Err = url::ParseError;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let (below, text) = text.strip_prefix("*.").map_or((false, text), |parent| (true, parent));
        let (host, port) = match text.rsplit_once(':').filter(|_| !text.ends_with(']')) {
            Some((host, port)) => (host, Some(port.parse().map_err(|_| url::ParseError::InvalidPort)?)),
            None => (text, None),
        };
        match Host::parse(host)? {
            Host::Domain(name) if name.contains(['*', ',']) => Err(url::ParseError::InvalidDomainCharacter),
            Host::Ipv4(_) | Host::Ipv6(_) if below => Err(url::ParseError::InvalidDomainCharacter),
            host => Ok(Self { host, below, port }),
        }
    }
}

/// Decodes space-separated Standard Webhooks secrets (`whsec_` and base64) into keys. None if one is malformed.
pub fn signing_keys(secrets: &str) -> Option<Vec<Vec<u8>>> {
    let key = |secret: &str| {
        let encoded = secret.strip_prefix("whsec_").unwrap_or(secret).trim_end_matches('=');
        BASE64_STANDARD_NO_PAD.decode(encoded).ok().filter(|key| !key.is_empty())
    };
    secrets.split_whitespace().map(key).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_listed_host_and_port_are_allowed() {
        for (entry, url, allowed) in [
            ("api.example.com", "https://API.example.com:8443/x", true),
            ("api.example.com", "https://api.example.com.other.test/", false),
            ("api.example.com", "https://api.example.com@other.test/", false),
            ("api.example.com", "https://other.test\\@api.example.com/", false),
            ("api.example.com:443", "https://api.example.com/", true),
            ("api.example.com:443", "http://api.example.com/", false),
            ("*.example.com", "http://a.b.example.com/", true),
            ("*.example.com", "http://example.com/", false),
            ("*.example.com", "http://badexample.com/", false),
            ("[::1]", "http://[::1]:9000/", true),
            ("127.0.0.1:9000", "http://127.0.0.1:9001/", false),
        ] {
            assert_eq!(entry.parse::<AllowedHost>().unwrap().allows(&url.parse().unwrap()), allowed, "{entry} {url}");
        }
    }
}
