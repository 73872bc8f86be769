//! Access control: a caller needs a token if one is set, and requests from another site's page are refused.

use std::net::IpAddr;

use axum::{
    Router,
    extract::{Request, State},
    http::{HeaderName, header, uri::Authority},
    middleware::{self, Next},
    response::Response,
};
use sha2::{Digest, Sha256};
use tonic::{Code, Status};

use crate::{json, read_only};

/// Holds the tokens' hashes, so that the timing of a comparison reveals nothing about a token.
#[derive(Clone, Copy)]
pub(crate) struct Guard {
    token: Option<[u8; 32]>,
    read_token: Option<[u8; 32]>,
}

/// What a caller may do. The guard adds it to each request that it admits.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Access {
    Full,
    ReadOnly,
}

impl Guard {
    /// An empty token counts as none.
    pub fn new(token: &str, read_token: &str) -> Result<Self, &'static str> {
        match (hash(token), hash(read_token)) {
            (None, Some(_)) => Err("--read-token needs OPGATE_TOKEN, or any caller could change everything; set both"),
            (Some(full), Some(read)) if full == read => {
                Err("--read-token is the same as OPGATE_TOKEN; give each its own long random text")
            }
            (token, read_token) => Ok(Self { token, read_token }),
        }
    }

    pub fn has_token(self) -> bool {
        self.token.is_some()
    }

    pub fn around(self, routes: Router) -> Router {
        routes.layer(middleware::from_fn_with_state(self, admit))
    }

    fn check(self, request: &Request) -> Result<Access, Status> {
        let text = |name| request.headers().get(name).map(|value| value.to_str().unwrap_or_default());
        let host = request.uri().authority().map(Authority::as_str).or(text(header::HOST)).unwrap_or_default();
        // Prefer `Sec-Fetch-Site`, which stays correct behind a proxy that rewrites the host.
        let cross_site = match (text(HeaderName::from_static("sec-fetch-site")), text(header::ORIGIN)) {
            (Some(site), _) => site != "same-origin" && site != "none",
            (None, Some(origin)) => origin.split_once("://").is_none_or(|(_, from)| !from.eq_ignore_ascii_case(host)),
            (None, None) => false,
        };
        if cross_site {
            return Err(Status::permission_denied("requests from another site's page are refused"));
        }
        let Some(token) = self.token else {
            // Prevents DNS rebinding: a page whose own name was pointed at this machine would count as the same site.
            let refused = || Status::permission_denied("without OPGATE_TOKEN, call it as localhost or by its address");
            return is_literal(host).then_some(Access::Full).ok_or_else(refused);
        };
        let given = text(header::AUTHORIZATION).and_then(|value| value.split_once(' '));
        match given.filter(|(scheme, _)| scheme.eq_ignore_ascii_case("bearer")).and_then(|(_, given)| hash(given)) {
            Some(given) if given == token => Ok(Access::Full),
            Some(given) if Some(given) == self.read_token => {
                let refusal = "the read-only token sees only status and statistics; use the server's OPGATE_TOKEN";
                read_only::allows(request).then_some(Access::ReadOnly).ok_or_else(|| Status::permission_denied(refusal))
            }
            _ => Err(Status::unauthenticated("the token is missing or wrong; set OPGATE_TOKEN to the server's")),
        }
    }
}

fn hash(token: &str) -> Option<[u8; 32]> {
    Some(token.trim()).filter(|token| !token.is_empty()).map(|token| Sha256::digest(token).into())
}

fn is_literal(host: &str) -> bool {
    host.parse::<Authority>().is_ok_and(|authority| {
        let name = authority.host().trim_matches(['[', ']']);
        name.eq_ignore_ascii_case("localhost") || name.parse::<IpAddr>().is_ok()
    })
}

async fn admit(State(guard): State<Guard>, mut request: Request, next: Next) -> Response {
    let content_type = request.headers().get(header::CONTENT_TYPE);
    let is_grpc = content_type.is_some_and(|kind| kind.as_bytes().starts_with(b"application/grpc"));
    let refuse = |status: Status| -> Response { if is_grpc { status.into_http() } else { json::refusal(&status) } };
    let access = match guard.check(&request) {
        Ok(access) => access,
        Err(status) => return refuse(status),
    };
    request.extensions_mut().insert(access);
    let response = next.run(request).await;
    if access == Access::ReadOnly && is_server_error(&response) {
        return refuse(Status::unavailable(format!("the call failed, and {}", read_only::HIDDEN)));
    }
    response
}

/// The text of such an error comes from NATS, MongoDB or the stored config, and not from the request.
fn is_server_error(response: &Response) -> bool {
    let code = Status::from_header_map(response.headers()).map(|status| status.code());
    response.status().is_server_error() || matches!(code, Some(Code::Unavailable | Code::Internal | Code::Unknown))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn check(token: &str, headers: &[(&str, &str)], expected: Code) {
        let request = headers.iter().fold(Request::builder(), |request, (name, value)| request.header(*name, *value));
        let verdict = Guard::new(token, "").unwrap().check(&request.body(axum::body::Body::empty()).unwrap());
        assert_eq!(verdict.err().map_or(Code::Ok, |status| status.code()), expected, "{headers:?}");
    }

    #[test]
    fn without_a_token_only_this_machines_own_pages_and_programs_pass() {
        let local = ("host", "127.0.0.1:7400");
        check("", &[local], Code::Ok);
        check("", &[("host", "[::1]:7400")], Code::Ok);
        check("", &[local, ("origin", "http://127.0.0.1:7400")], Code::Ok);
        check("", &[local, ("origin", "http://127.0.0.1:3000")], Code::PermissionDenied);
        check("", &[local, ("origin", "null")], Code::PermissionDenied);
        check("", &[local, ("sec-fetch-site", "same-site")], Code::PermissionDenied);
        check("", &[("host", "shop.example:7400"), ("sec-fetch-site", "same-origin")], Code::PermissionDenied);
    }

    #[test]
    fn a_token_is_needed_and_does_not_excuse_another_site() {
        let (host, token) = (("host", "opgate.example"), ("authorization", "Bearer s3cret"));
        check("s3cret\n", &[host, token], Code::Ok);
        check("s3cret", &[host], Code::Unauthenticated);
        check("s3cret", &[host, ("authorization", "Bearer ")], Code::Unauthenticated);
        check("s3cret2", &[host, token], Code::Unauthenticated);
        check("s3cret", &[host, token, ("sec-fetch-site", "cross-site")], Code::PermissionDenied);
    }

    #[test]
    fn the_read_only_token_reaches_only_what_is_listed() {
        let guard = Guard::new("s3cret", "look").unwrap();
        let access = |token: &str, path: &str| {
            let request = Request::builder().uri(path).header("authorization", format!("Bearer {token}"));
            guard.check(&request.body(axum::body::Body::empty()).unwrap()).map_err(|status| status.code())
        };
        assert_eq!(access("look", "/api/Status"), Ok(Access::ReadOnly));
        assert_eq!(access("look", "/opgate.v1.Control/Statistics"), Ok(Access::ReadOnly));
        for path in ["/api/Tail", "/opgate.v1.Control/Pause", "/api/StatusOfDocument", "/added/later"] {
            assert_eq!(access("look", path), Err(Code::PermissionDenied), "{path}");
            assert_eq!(access("s3cret", path), Ok(Access::Full), "{path}");
        }
        assert_eq!(access("", "/api/Status"), Err(Code::Unauthenticated));
        assert!(Guard::new("", "look").is_err() && Guard::new("look", "look\n").is_err());
    }
}
