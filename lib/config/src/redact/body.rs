//! A sink as the API may preview it: without the literal secrets in its `body`.

use super::{SECRET_KEYS, text};
use crate::{Body, EnvString, Sink, SinkKind};

impl Sink {
    /// Its `body` hides what [`crate::ConfigSource::redacted`] hides.
    pub fn redacted(&self) -> Self {
        let mut sink = self.clone();
        if let SinkKind::Rest(options) = &mut sink.kind {
            options.body.iter_mut().for_each(|body| redact(body, false));
        }
        sink
    }
}

fn redact(body: &mut Body, is_secret: bool) {
    match body {
        Body::Text(value) if is_secret => *value = EnvString::new(text::secret(value.written())),
        Body::Text(value) => *value = EnvString::new(text::script(value.written(), &|_| false)),
        Body::Constant(value) if is_secret => *value = text::HIDDEN.into(),
        Body::Constant(_) => {}
        Body::List(items) => items.iter_mut().for_each(|item| redact(item, is_secret)),
        Body::Fields(fields) => {
            for (name, value) in fields {
                redact(value, is_secret || SECRET_KEYS.iter().any(|word| name.contains(word)));
            }
        }
    }
}
