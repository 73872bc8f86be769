//! `keep_response`: the start of the body of an answer that is a failure, without the request's secrets.

use opgate_config::{Body, EndpointOptions, EnvString};
use opgate_fault::Fault;

use super::reply::SEE_LOG;
use crate::Credential;

const KEPT_BYTES: usize = 4 << 10;
/// More is read than is kept, so that a secret is still recognized if the cut falls inside it.
const READ_BYTES: usize = 4 * KEPT_BYTES;

/// What an endpoint may repeat in its answer, and must not be shown.
pub struct Secrets(Vec<EnvString>);

impl Secrets {
    pub fn new(options: &EndpointOptions, url: Option<&EnvString>, body: Option<&Body>) -> Self {
        let whole = options.headers.iter().map(|(_, value)| value).chain(&options.secrets).chain(url).cloned();
        // A body is mostly ordinary words, so only its variables count.
        let in_body = body.into_iter().flat_map(Body::texts).flat_map(EnvString::variables);
        Self(whole.chain(in_body).collect())
    }

    pub fn conceal(&self, text: &str) -> String {
        self.0.iter().fold(text.to_owned(), |text, secret| secret.conceal(&text))
    }

    /// The fault's fix then points to the answer, if there is one.
    pub fn keep(&self, body: &[u8], credential: Option<&Credential>, fault: &mut Fault) {
        if body.is_empty() {
            return;
        }
        let text = String::from_utf8_lossy(&body[..body.len().min(READ_BYTES)]);
        let mut text =
            self.conceal(&credential.map_or_else(|| text.to_string(), |credential| credential.conceal(&text)));
        text.truncate(text.floor_char_boundary(KEPT_BYTES));
        let fix = fault.remedy().replace(SEE_LOG, "see the response in `opgate deliveries ROUTE --failed`");
        *fault = fault.clone().fix(fix);
        fault.set_response(&text);
    }
}
