//! What went wrong, in the words that status and the log show.

use std::{fmt, sync::Arc, time::Duration};

/// A cause and its fix. Neither may hold a secret or a document's contents.
#[derive(Clone, Debug, PartialEq)]
pub struct Fault(Box<Details>);

#[derive(Clone, Debug, PartialEq)]
struct Details {
    cause: String,
    fix: String,
    retry_after: Option<Duration>,
    retry_for: Option<Duration>,
    is_history_lost: bool,
    response: Response,
}

/// An endpoint's answer. It may hold a document's contents, so it is never printed, and tells no two faults apart.
#[derive(Clone, Default)]
struct Response(Option<Arc<str>>);

impl fmt::Debug for Response {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("…")
    }
}

impl PartialEq for Response {
    fn eq(&self, _: &Self) -> bool {
        true
    }
}

impl Fault {
    pub fn new(cause: impl fmt::Display) -> Self {
        let cause = cause.to_string();
        Self(Box::new(Details {
            cause,
            fix: String::new(),
            retry_after: None,
            retry_for: None,
            is_history_lost: false,
            response: Response::default(),
        }))
    }

    pub fn fix(mut self, fix: impl fmt::Display) -> Self {
        self.0.fix = fix.to_string();
        self
    }

    /// The least time to wait before sending anything again.
    pub fn retry_after(mut self, wait: Duration) -> Self {
        self.0.retry_after = Some(wait);
        self
    }

    /// How long an event that fails alone with this fault is tried before it is a dead letter.
    pub fn retry_for(mut self, limit: Duration) -> Self {
        self.0.retry_for = Some(limit);
        self
    }

    /// Shows as the state `history_lost`, not as `failing`.
    pub fn history_lost(mut self) -> Self {
        self.0.is_history_lost = true;
        self
    }

    /// For the sink's attempts and the dead letter. No log or status shows it.
    pub fn set_response(&mut self, body: &str) {
        self.0.response = Response((!body.is_empty()).then(|| body.into()));
    }

    /// Empty if none was kept.
    pub fn response(&self) -> &str {
        self.0.response.0.as_deref().unwrap_or_default()
    }

    pub fn cause(&self) -> &str {
        &self.0.cause
    }

    /// Empty if none is known.
    pub fn remedy(&self) -> &str {
        &self.0.fix
    }

    pub fn wait(&self) -> Option<Duration> {
        self.0.retry_after
    }

    pub fn retry_limit(&self) -> Option<Duration> {
        self.0.retry_for
    }

    pub fn is_history_lost(&self) -> bool {
        self.0.is_history_lost
    }

    pub fn newer_format(what: &str, found: u32, known: u32) -> Self {
        Self::new(format!("{what} has format {found}, and this build reads up to {known}"))
            .fix("run the release of Opgate that wrote it, or a later one")
    }

    pub fn damaged(what: &str, cause: impl fmt::Display) -> Self {
        Self::new(format!("{what} is damaged: {cause}")).fix("restore the NATS store from a backup")
    }
}

impl fmt::Display for Fault {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.remedy() {
            "" => f.write_str(self.cause()),
            fix => write!(f, "{}; {fix}", self.cause()),
        }
    }
}

impl std::error::Error for Fault {}
