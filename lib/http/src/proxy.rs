//! Chooses the proxy for a connection, from `HTTPS_PROXY`, `HTTP_PROXY`, `ALL_PROXY` and `NO_PROXY`.

use std::sync::Once;

use hyper::Uri;
use hyper_util::client::proxy::matcher::{Intercept, Matcher};

use crate::{Error, ErrorKind};

pub struct Proxy {
    /// The variable that names it.
    variable: &'static str,
    pub intercept: Intercept,
}

impl Proxy {
    /// None for a direct connection.
    pub fn of(origin: &Uri) -> Result<Option<Self>, Error> {
        let Some(proxy) = Self::choose(origin, |name| std::env::var(name).ok()) else { return Ok(None) };
        match proxy.intercept.uri().scheme_str() {
            Some("http" | "https") => Ok(Some(proxy)),
            _ => Err(proxy.blame(Error::new(ErrorKind::Connect, "SOCKS is not supported"))),
        }
    }

    fn choose(origin: &Uri, environment: impl Fn(&str) -> Option<String>) -> Option<Self> {
        let read = |name: &str| environment(name).or_else(|| environment(&name.to_lowercase())).unwrap_or_default();
        let (own, usual_port) =
            if origin.scheme_str() == Some("https") { ("HTTPS_PROXY", 443) } else { ("HTTP_PROXY", 80) };
        let (listed, port) = (read("NO_PROXY"), origin.port_u16().unwrap_or(usual_port));
        let exempt: Vec<_> = listed.split([',', ' ']).filter_map(|entry| exempt_host(entry, port)).collect();
        // The matcher applies `*` to names only, and not to addresses.
        if exempt.contains(&"*") {
            return None;
        }
        [own, "ALL_PROXY"].into_iter().find_map(|variable| {
            let url = Some(read(variable).trim().to_owned()).filter(|url| !url.is_empty())?;
            let matcher = |exempt: String| Matcher::builder().all(url.clone()).no(exempt).build();
            if matcher(String::new()).intercept(origin).is_none() {
                static WARNED: Once = Once::new();
                WARNED.call_once(|| {
                    tracing::warn!(
                        "{variable} is not a proxy's URL, and is ignored; write it as http://host:port, with any \
                         password percent-encoded"
                    );
                });
            }
            Some(Self { variable, intercept: matcher(exempt.join(",")).intercept(origin)? })
        })
    }

    /// Marks an error as the proxy's, and not the endpoint's. The proxy's URL may hold a password, so it is not shown.
    pub fn blame(&self, error: Error) -> Error {
        let cause = format!("the proxy in {}: {}", self.variable, error.cause);
        Error { kind: error.kind, cause, is_from_proxy: true }
    }
}

/// An entry of `NO_PROXY` as the matcher takes it: without a port or a leading `*`. None if it is for another port.
fn exempt_host(entry: &str, port: u16) -> Option<&str> {
    let host = match entry.rsplit_once(':') {
        // The colons of an IPv6 address without brackets begin no port.
        Some((host, listed)) if !host.contains(':') || host.ends_with(']') => {
            (listed.parse() == Ok(port)).then_some(host)?
        }
        _ => entry,
    };
    Some(host.strip_prefix("*.").unwrap_or(host).trim_matches(['[', ']']))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn chosen(origin: &str, variables: &[(&str, &str)]) -> Option<&'static str> {
        let environment =
            |name: &str| variables.iter().find(|(set, _)| *set == name).map(|(_, value)| value.to_string());
        Proxy::choose(&origin.parse().unwrap(), environment).map(|proxy| proxy.variable)
    }

    #[test]
    fn each_scheme_has_its_own_variable() {
        let (secure, all) = (("https_proxy", "proxy.example:3128"), ("ALL_PROXY", "http://proxy.example"));
        assert_eq!(chosen("https://a.example", &[secure, all]), Some("HTTPS_PROXY"));
        assert_eq!(chosen("http://a.example", &[secure, all]), Some("ALL_PROXY"));
        assert_eq!(chosen("http://a.example", &[secure]), None);
        assert_eq!(chosen("https://a.example", &[("HTTPS_PROXY", "not a URL")]), None);
    }

    #[test]
    fn no_proxy_takes_domains_addresses_networks_and_ports() {
        for (list, origin, is_direct) in [
            ("a.example", "https://in.a.example", true),
            ("a.example", "https://ba.example", false),
            ("b.example, .a.example", "https://a.example", true),
            ("*.a.example", "https://in.a.example", true),
            ("a.example:443", "https://a.example", true),
            ("a.example:9200", "https://a.example", false),
            ("10.0.0.0/8", "https://10.1.2.3:9200", true),
            ("10.0.0.0/8", "https://192.0.2.1", false),
            ("::1", "https://[::1]:9200", true),
            ("[::1]:9200", "https://[::1]:9200", true),
            ("*", "https://10.1.2.3", true),
            ("", "https://localhost", false),
        ] {
            let variables =
                [("HTTPS_PROXY", "http://proxy.example"), ("ALL_PROXY", "http://all.example"), ("no_proxy", list)];
            assert_eq!(chosen(origin, &variables).is_none(), is_direct, "{origin} with {list}");
        }
    }
}
