//! The config's own tests, which `opgate test` runs.

use opgate_event::Event;

#[derive(Clone, Debug, PartialEq)]
pub struct Test {
    pub name: String,
    /// Its line in the config.
    pub line: usize,
    /// With the source filled in, and the key taken from the document's `_id` unless it was given.
    pub event: Event,
    /// The events after the first. Their times do not go back.
    pub later: Vec<Event>,
    /// The test's clock after its last `wait`, in epoch milliseconds.
    pub ends_at: i64,
    /// Every route and sink here exists. A sink that is left out must get nothing.
    pub expect: Vec<Expectation>,
    pub answers: Vec<crate::TestAnswer>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Expectation {
    pub route: String,
    pub sink: String,
    pub results: Vec<Expected>,
}

/// One request or write. What is None is not compared.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Expected {
    pub body: Option<serde_json::Value>,
    /// As written, with any `${VAR}` unresolved.
    pub url: Option<String>,
    /// Upper case.
    pub method: Option<String>,
    /// With names in lower case. The request may have others too.
    pub headers: Option<Vec<(String, String)>>,
    pub index: Option<String>,
    pub id: Option<String>,
    pub topic: Option<String>,
    pub key: Option<String>,
    pub subject: Option<String>,
    pub removed: Option<bool>,
    pub dead_letter: Option<DeadLetter>,
}

#[derive(Clone, Debug, PartialEq)]
pub enum DeadLetter {
    /// `true` or `false`
    Is(bool),
    /// A dead letter is expected, and its cause must contain this text.
    Containing(String),
}
