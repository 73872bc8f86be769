//! OAuth 2's client credentials grant (RFC 6749, section 4.4).

use std::{
    sync::atomic::{AtomicBool, Ordering::Relaxed},
    time::Duration,
};

use hyper::{
    Method, StatusCode,
    header::{ACCEPT, AUTHORIZATION, CONTENT_TYPE, HeaderValue},
};
use opgate_config::{EnvString, OAuth2, Tls};
use opgate_fault::Fault;
use serde_json::Value as Json;
use url::{Url, form_urlencoded};

use super::{Issued, bearer};
use crate::{Error, Label, Pool, Request, basic_auth, form, unreachable};

const MAX_ANSWER_BYTES: usize = 256 << 10;
/// Only these are quoted from an answer, since anything else in it may repeat a secret.
const ERROR_CODES: [&str; 6] = [
    "invalid_request",
    "invalid_client",
    "invalid_grant",
    "unauthorized_client",
    "unsupported_grant_type",
    "invalid_scope",
];

pub struct Client {
    pool: Pool,
    url: Url,
    written: EnvString,
    id: String,
    secret: String,
    scope: String,
    /// Servers want the id and the secret either as basic authentication or in the form, and do not say which.
    uses_form: AtomicBool,
}

impl Client {
    pub fn open(options: &OAuth2, tls: &Tls, timeout: Duration) -> Result<Self, Fault> {
        let resolve = |text: &EnvString| text.resolve().map_err(Fault::new);
        let url = Url::parse(&resolve(&options.token_url)?).ok().filter(|url| matches!(url.scheme(), "http" | "https"));
        Ok(Self {
            pool: Pool::open(tls, timeout, timeout)?,
            url: url.ok_or_else(|| Fault::new("`token_url` is not an HTTP URL").fix("check its variables"))?,
            written: options.token_url.clone(),
            id: resolve(&options.client_id)?.trim().to_owned(),
            secret: resolve(&options.client_secret)?.trim().to_owned(),
            scope: options.scopes.iter().map(resolve).collect::<Result<Vec<_>, _>>()?.join(" "),
            uses_form: AtomicBool::new(false),
        })
    }

    pub(super) async fn token(&self) -> Result<Issued, Fault> {
        let uses_form = self.uses_form.load(Relaxed);
        let (mut status, mut answer) = self.ask(uses_form).await?;
        if matches!(status.as_u16(), 400 | 401 | 403) {
            let other = self.ask(!uses_form).await?;
            if other.0.is_success() || answer["error"] == "invalid_client" {
                self.uses_form.store(uses_form != other.0.is_success(), Relaxed);
                (status, answer) = other;
            }
        }
        let fault = |what: String| Fault::new(format!("the token endpoint {} {what}", self.written));
        if !status.is_success() {
            let code = ERROR_CODES.iter().find(|code| answer["error"] == **code).map(|code| format!(" ({code})"));
            let fault = fault(format!("answered {status}{}", code.unwrap_or_default()));
            return Err(fault.fix("check `token_url`, `client_id`, `client_secret` and `scopes`"));
        }
        let token = answer["access_token"].as_str().and_then(bearer);
        let token = token.ok_or_else(|| fault("gave no `access_token`".into()).fix("check `token_url`"))?;
        // Some servers give the seconds as a string, and some give 0 for a token that does not expire.
        let life = answer["expires_in"].as_f64().or_else(|| answer["expires_in"].as_str()?.parse().ok());
        Ok((token, life.filter(|life| *life > 0.0).and_then(|life| Duration::try_from_secs_f64(life).ok())))
    }

    async fn ask(&self, uses_form: bool) -> Result<(StatusCode, Json), Fault> {
        let mut request = Request::new(Method::POST, &self.url);
        request.headers.insert(CONTENT_TYPE, HeaderValue::from_static(form::CONTENT_TYPE));
        request.headers.insert(ACCEPT, HeaderValue::from_static("application/json"));
        let mut fields = vec![("grant_type", "client_credentials")];
        fields.extend((!self.scope.is_empty()).then_some(("scope", self.scope.as_str())));
        if uses_form {
            fields.extend([("client_id", self.id.as_str()), ("client_secret", self.secret.as_str())]);
        } else {
            let encoded = |text: &str| form_urlencoded::byte_serialize(text.as_bytes()).collect::<String>();
            request.headers.insert(AUTHORIZATION, basic_auth(&encoded(&self.id), &encoded(&self.secret)));
        }
        request.body = form_urlencoded::Serializer::new(String::new()).extend_pairs(fields).finish().into();
        let failed = |error: Error| {
            let fault = unreachable(&Label { written: Some(&self.written), url: &self.url }, &error);
            Fault::new(format!("cannot get a token: {}", fault.cause())).fix(fault.remedy())
        };
        let response = self.pool.connection(&self.url).await?.send(request).await.map_err(failed)?;
        let status = response.status;
        let body = response.body(MAX_ANSWER_BYTES).await.map_err(failed)?;
        Ok((status, crate::answer::parse(&body).unwrap_or_default()))
    }
}
