//! Access control: a caller needs the token if one is set, and requests from another site's page are refused.

use std::net::IpAddr;

use axum::{
    Router,
    extract::{Request, State},
    http::{HeaderName, header, uri::Authority},
    middleware::{self, Next},
    response::Response,
};
use sha2::{Digest, Sha256};
use tonic::Status;

use crate::json;

/// Holds the token's hash, so that the timing of a comparison reveals nothing about the token.
#[derive(Clone, Copy)]
pub(crate) struct Guard(Option<[u8; 32]>);

impl Guard {
    pub fn from_env() -> Self {
        Self::new(&std::env::var("OPGATE_TOKEN").unwrap_or_default())
    }

    fn new(token: &str) -> Self {
        Self(Some(token.trim()).filter(|token| !token.is_empty()).map(|token| Sha256::digest(token).into()))
    }

    pub fn has_token(self) -> bool {
        self.0.is_some()
    }

    pub fn around(self, routes: Router) -> Router {
        routes.layer(middleware::from_fn_with_state(self, admit))
    }

    fn check(self, request: &Request) -> Result<(), Status> {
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
        let Some(token) = self.0 else {
            // Prevents DNS rebinding: a page whose own name was pointed at this machine would count as the same site.
            let refused = || Status::permission_denied("without OPGATE_TOKEN, call it as localhost or by its address");
            return is_literal(host).then_some(()).ok_or_else(refused);
        };
        match text(header::AUTHORIZATION).and_then(|value| value.split_once(' ')) {
            Some((scheme, given)) if scheme.eq_ignore_ascii_case("bearer") && Self::new(given).0 == Some(token) => {
                Ok(())
            }
            _ => Err(Status::unauthenticated("the token is missing or wrong; set OPGATE_TOKEN to the server's")),
        }
    }
}

fn is_literal(host: &str) -> bool {
    host.parse::<Authority>().is_ok_and(|authority| {
        let name = authority.host().trim_matches(['[', ']']);
        name.eq_ignore_ascii_case("localhost") || name.parse::<IpAddr>().is_ok()
    })
}

async fn admit(State(guard): State<Guard>, request: Request, next: Next) -> Response {
    let Err(status) = guard.check(&request) else { return next.run(request).await };
    let content_type = request.headers().get(header::CONTENT_TYPE);
    let is_grpc = content_type.is_some_and(|kind| kind.as_bytes().starts_with(b"application/grpc"));
    if is_grpc { status.into_http() } else { json::refusal(&status) }
}

#[cfg(test)]
mod tests {
    use tonic::Code;

    use super::*;

    fn check(token: &str, headers: &[(&str, &str)], expected: Code) {
        let request = headers.iter().fold(Request::builder(), |request, (name, value)| request.header(*name, *value));
        let verdict = Guard::new(token).check(&request.body(axum::body::Body::empty()).unwrap());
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
}
