//! `auth`: gets a credential, keeps it until it is due for renewal, and puts it on requests.

mod aws;
mod oauth2;

use std::{
    path::Path,
    sync::Arc,
    time::{Duration, Instant},
};

use hyper::{
    HeaderMap, StatusCode,
    header::{AUTHORIZATION, HeaderValue},
};
use opgate_config::{Auth, EnvString, Tls};
use opgate_fault::Fault;
use tokio::sync::Mutex;

use crate::Request;

/// A token's file is read again after this long.
const FILE_AGE: Duration = Duration::from_secs(1);
/// A credential is renewed this long before it expires, or after half its life if that is later.
const MARGIN: Duration = Duration::from_secs(300);
/// Between attempts to renew a credential that still works.
const RENEWAL_PAUSE: Duration = Duration::from_secs(5);
/// An endpoint that refuses every credential causes one renewal in this time, since issuers limit or charge for them.
const REFUSAL_PAUSE: Duration = Duration::from_secs(10);

pub struct Authenticator {
    issuer: Issuer,
    /// Locked during a renewal, so that concurrent requests cause only one.
    state: Mutex<State>,
}

enum Issuer {
    File { path: String, written: EnvString },
    OAuth2(Box<oauth2::Client>),
    Aws(aws::Scope),
}

#[derive(Clone)]
pub struct Credential(Arc<Secret>);

enum Secret {
    Bearer(HeaderValue),
    Aws(aws::Keys),
}

/// A new secret, and how long it lasts if that is known.
type Issued = (Secret, Option<Duration>);

#[derive(Default)]
struct State {
    current: Option<Current>,
    failure: Option<(Instant, Fault)>,
    refused_at: Option<Instant>,
}

struct Current {
    credential: Credential,
    renew_at: Option<Instant>,
    expires_at: Option<Instant>,
}

impl Authenticator {
    /// Resolves the options' variables, and gets no credential yet.
    pub fn open(options: &Auth, tls: &Tls, timeout: Duration) -> Result<Self, Fault> {
        let issuer = match options {
            Auth::BearerFile(path) => Issuer::File { path: path.resolve().map_err(Fault::new)?, written: path.clone() },
            Auth::OAuth2(options) => Issuer::OAuth2(oauth2::Client::open(options, tls, timeout)?.into()),
            Auth::Aws { region, service } => {
                Issuer::Aws(aws::Scope { region: region.clone(), service: service.clone() })
            }
        };
        Ok(Self { issuer, state: Mutex::default() })
    }

    /// Call it before taking a connection, since it may need one itself. A fault is an outage.
    pub async fn credential(&self) -> Result<Credential, Fault> {
        let asked = Instant::now();
        let mut state = self.state.lock().await;
        let is_ahead = |time: Option<Instant>| time.is_none_or(|time| Instant::now() < time);
        if let Some(current) =
            state.current.as_ref().filter(|current| is_ahead(current.renew_at) && is_ahead(current.expires_at))
        {
            return Ok(current.credential.clone());
        }
        // The requests that waited for a renewal share its failure.
        if let Some((_, fault)) = state.failure.as_ref().filter(|(at, _)| *at > asked) {
            return Err(fault.clone());
        }
        let began = Instant::now();
        match Box::pin(self.issue()).await {
            Ok((secret, life)) => {
                let credential = Credential(Arc::new(secret));
                let renew_at = life.and_then(|life| began.checked_add(life - MARGIN.min(life / 2)));
                let expires_at = life.and_then(|life| began.checked_add(life));
                state.current = Some(Current { credential: credential.clone(), renew_at, expires_at });
                Ok(credential)
            }
            Err(fault) => match state.current.as_mut().filter(|current| is_ahead(current.expires_at)) {
                Some(current) => {
                    current.renew_at = Some(Instant::now() + RENEWAL_PAUSE);
                    Ok(current.credential.clone())
                }
                None => {
                    state.failure = Some((Instant::now(), fault.clone()));
                    Err(fault)
                }
            },
        }
    }

    /// The status that other APIs give in place of this answer, if it only looks like the request's fault.
    pub(crate) fn usual_status(&self, status: StatusCode, headers: &HeaderMap, body: &[u8]) -> Option<StatusCode> {
        let is_ambiguous = status == StatusCode::BAD_REQUEST && matches!(self.issuer, Issuer::Aws(_));
        is_ambiguous.then(|| aws::usual_status(headers, body)).flatten()
    }

    /// Forgets a credential that the answer refuses. Returns whether the next request will have a new one.
    pub async fn note_answer(&self, used: &Credential, status: StatusCode) -> bool {
        // AWS answers 403 to keys that have expired.
        let is_aws = matches!(self.issuer, Issuer::Aws(_));
        if status != StatusCode::UNAUTHORIZED && !(is_aws && status == StatusCode::FORBIDDEN) {
            return false;
        }
        let mut state = self.state.lock().await;
        if state.current.as_ref().is_some_and(|current| Arc::ptr_eq(&current.credential.0, &used.0)) {
            if state.refused_at.is_some_and(|at| at.elapsed() < REFUSAL_PAUSE) {
                return false;
            }
            (state.current, state.refused_at) = (None, Some(Instant::now()));
        }
        true
    }

    async fn issue(&self) -> Result<Issued, Fault> {
        match &self.issuer {
            Issuer::File { path, written } => Ok((read_token(path, written)?, Some(FILE_AGE))),
            Issuer::OAuth2(client) => client.token().await,
            Issuer::Aws(scope) => scope.keys().await,
        }
    }
}

impl Credential {
    /// Call it last, since a signature covers the headers and the body.
    pub fn apply(&self, request: &mut Request<'_>) -> Result<(), Fault> {
        match &*self.0 {
            Secret::Bearer(value) => {
                request.headers.insert(AUTHORIZATION, value.clone());
                Ok(())
            }
            Secret::Aws(keys) => keys.sign(request),
        }
    }

    /// Removes the token from something that a server said.
    pub fn conceal(&self, text: &str) -> String {
        let token = match &*self.0 {
            Secret::Bearer(value) => value.to_str().ok().and_then(|value| value.strip_prefix("Bearer ")),
            Secret::Aws(keys) => keys.session_token(),
        };
        token.filter(|token| !token.is_empty()).map_or_else(|| text.to_owned(), |token| text.replace(token, "…"))
    }
}

fn read_token(path: &str, written: &EnvString) -> Result<Secret, Fault> {
    // A token may have been given in place of its file, so only something that looks like a path is shown.
    let is_path = written.written().starts_with(['/', '.', '$']);
    let name = if is_path { format!("`auth.bearer_file` {}", written.written()) } else { "`auth.bearer_file`".into() };
    let text = opgate_config::read_text(Path::new(path)).map_err(|cause| {
        Fault::new(format!("cannot read {name}: {cause}"))
            .fix("put the file on the machine of the service that connects")
    })?;
    bearer(text.trim_start_matches('\u{feff}').trim()).ok_or_else(|| {
        Fault::new(format!("{name} does not hold a token")).fix("write only the token in it, on one line")
    })
}

fn bearer(token: &str) -> Option<Secret> {
    let mut value = HeaderValue::try_from(format!("Bearer {token}")).ok().filter(|_| !token.is_empty())?;
    value.set_sensitive(true);
    Some(Secret::Bearer(value))
}
