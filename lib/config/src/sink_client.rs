//! What the command line asks of a sink that has a network client. Its publisher's crate implements this.

use std::{pin::Pin, sync::Arc};

use opgate_event::Event;
use opgate_fault::Fault;
use opgate_script::Finder;
use url::Url;

use crate::{EnvString, Plan, Route};

pub type Pending<'a, T> = Pin<Box<dyn Future<Output = Result<T, Fault>> + 'a>>;

/// `'a` is the lifetime of the plan that holds the sink's options.
pub trait SinkClient<'a> {
    /// What the sink would do, for `opgate test`. It sends nothing. An error is the cause of a dead letter.
    fn preview(&self, input: PreviewInput<'a>) -> Pending<'a, Vec<Preview>>;

    /// Checks its destination and changes nothing, for `opgate validate --connect`. None if there is nothing to check.
    fn probe(&self) -> Option<Pending<'a, ()>> {
        None
    }
}

pub struct PreviewInput<'a> {
    pub plan: &'a Plan,
    pub route: &'a Route,
    pub event: &'a Event,
    /// For the find helpers of the sink's scripts.
    pub finder: Arc<dyn Finder>,
}

/// One request or write, with the keys that a config's test can expect. A sink fills in those that it has.
#[derive(Clone, Debug, Default)]
pub struct Preview {
    /// See [`Self::shown`].
    pub url: Option<String>,
    /// What would be called, if the variables are set.
    pub resolved_url: Option<Url>,
    pub topic: Option<String>,
    pub subject: Option<String>,
    /// A Kafka record's key.
    pub key: Option<String>,
    pub method: Option<String>,
    pub index: Option<String>,
    pub id: Option<String>,
    /// In lower case. A later one replaces an earlier one of the same name. Values may be literal secrets.
    pub headers: Vec<(String, String)>,
    /// JSON. A body in another format is a JSON string.
    pub body: Option<Vec<u8>>,
    pub removed: bool,
}

impl Preview {
    /// The text with each variable as its default, or else as `${NAME}`.
    pub fn shown(text: &EnvString) -> String {
        let expanded = text.expand(|(name, default)| Ok(default.map_or_else(|| format!("${{{name}}}"), str::to_owned)));
        expanded.unwrap_or_else(|_| text.written().to_owned())
    }

    /// A header's value. It is `expected` itself if that means the same.
    pub fn header(&self, name: &str, expected: &str) -> Option<String> {
        let (_, value) = self.headers.iter().rfind(|(own, _)| own == name)?;
        Some(if Self::shown(&EnvString::new(expected)) == *value { expected } else { value }.to_owned())
    }

    /// Whether a test's `url` means this request's, with variables or with their values.
    pub fn has_url(&self, expected: &str) -> bool {
        let expected = EnvString::new(expected);
        let resolved = expected.resolve().ok().and_then(|url| url.parse::<Url>().ok());
        Some(Self::shown(&expected)) == self.url || (resolved.is_some() && resolved == self.resolved_url)
    }
}
