//! `keep_response`: the start of the body of an answer that is a failure.

use opgate_bus::Fault;
use opgate_config::{Destination, EnvString, Rest};

use crate::reply::SEE_LOG;

const KEPT_BYTES: usize = 4 << 10;
/// More is read than is kept, so that a secret is still recognized if the cut falls inside it.
const READ_BYTES: usize = 2 * KEPT_BYTES;

/// Holds the sink's secrets, since an endpoint may repeat them in its answer.
pub struct ResponseKeeper(Vec<EnvString>);

impl ResponseKeeper {
    /// None unless the sink keeps responses.
    pub fn new(options: &Rest) -> Option<Self> {
        let url = if let Destination::Url(url) = &options.destination { Some(url.text()) } else { None };
        let secrets = options.headers.iter().map(|(_, value)| value).chain(&options.secrets).chain(url);
        options.keep_response.then(|| Self(secrets.cloned().collect()))
    }

    /// The fault's fix then points to the answer, if there is one.
    pub fn keep(&self, body: &[u8], fault: &mut Fault) {
        if !body.is_empty() {
            let fix = fault.remedy().replace(SEE_LOG, "see the response in `opgate deliveries ROUTE --failed`");
            *fault = fault.clone().fix(fix);
            fault.set_response(&self.excerpt(body));
        }
    }

    fn excerpt(&self, body: &[u8]) -> String {
        let text = String::from_utf8_lossy(&body[..body.len().min(READ_BYTES)]).into_owned();
        let mut text = self.0.iter().fold(text, |text, secret| secret.conceal(&text));
        text.truncate(text.floor_char_boundary(KEPT_BYTES));
        text
    }
}
