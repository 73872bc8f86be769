//! A request, and the headers that every request gets. No I/O.

use base64::{Engine, prelude::BASE64_STANDARD};
use bytes::Bytes;
use http_body_util::Full;
use hyper::{
    Method, Uri,
    header::{ACCEPT, AUTHORIZATION, HOST, HeaderMap, HeaderValue, USER_AGENT},
};
use percent_encoding::percent_decode_str;
use url::{Position, Url};

use crate::{Error, ErrorKind};

pub struct Request<'u> {
    pub method: Method,
    /// A user and password in it are sent as basic authentication, unless `headers` has `authorization`.
    pub url: &'u Url,
    pub headers: HeaderMap,
    pub body: Bytes,
}

pub(crate) type Message = hyper::Request<Full<Bytes>>;

impl<'u> Request<'u> {
    pub fn new(method: Method, url: &'u Url) -> Self {
        Self { method, url, headers: HeaderMap::new(), body: Bytes::new() }
    }

    /// Its target is the URL's path and query.
    pub(crate) fn into_message(self) -> Result<Message, Error> {
        let Self { method, url, mut headers, body } = self;
        let host = HeaderValue::from_str(&url[Position::BeforeHost..Position::AfterPort]);
        headers.entry(HOST).or_insert(host.map_err(|error| Error::new(ErrorKind::Invalid, error))?);
        headers.entry(ACCEPT).or_insert(const { HeaderValue::from_static("*/*") });
        headers
            .entry(USER_AGENT)
            .or_insert(const { HeaderValue::from_static(concat!("opgate/", env!("CARGO_PKG_VERSION"))) });
        if !url.username().is_empty() || url.password().is_some() {
            let decode = |text| percent_decode_str(text).decode_utf8_lossy();
            let (user, password) = (decode(url.username()), decode(url.password().unwrap_or_default()));
            headers.entry(AUTHORIZATION).or_insert_with(|| basic_auth(&user, &password));
        }
        let mut message = Message::new(Full::new(body));
        *message.uri_mut() = parse(&url[Position::BeforePath..Position::AfterQuery])?;
        (*message.method_mut(), *message.headers_mut()) = (method, headers);
        Ok(message)
    }
}

/// The URL up to `end`, without its user and password.
pub(crate) fn absolute(url: &Url, end: Position) -> Result<Uri, Error> {
    parse(&format!("{}://{}", url.scheme(), &url[Position::BeforeHost..end]))
}

fn parse(text: &str) -> Result<Uri, Error> {
    text.parse::<Uri>().map_err(|error| Error::new(ErrorKind::Invalid, error))
}

pub fn basic_auth(user: &str, password: &str) -> HeaderValue {
    let text = format!("Basic {}", BASE64_STANDARD.encode(format!("{user}:{password}")));
    let mut value = HeaderValue::try_from(text).expect("Base64 is ASCII");
    value.set_sensitive(true);
    value
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_url_gives_the_target_the_host_and_the_credentials() {
        for (url, target, host, authorization) in [
            ("https://h:443", "/", "h", None),
            ("http://[::1]:81//a%2Fb?c=d#e", "//a%2Fb?c=d", "[::1]:81", None),
            ("http://ann:p%40ss@h/", "/", "h", Some("Basic YW5uOnBAc3M=")),
        ] {
            let message = Request::new(Method::GET, &url.parse().unwrap()).into_message().unwrap();
            let header = |name| message.headers().get(name).map(|value| value.to_str().unwrap());
            assert_eq!(message.uri().to_string(), target);
            assert_eq!((header(HOST), header(AUTHORIZATION)), (Some(host), authorization));
        }
    }
}
