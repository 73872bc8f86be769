//! The `stats` sink for the command line.

use opgate_config::{Pending, Preview, PreviewInput, SinkClient, SinkKind, Stats};
use opgate_event::{Doc, Value, json};

use crate::measure::{Effect, effect};

pub fn client(kind: &SinkKind) -> Option<Box<dyn SinkClient<'_> + '_>> {
    if let SinkKind::Stats(options) = kind { Some(Box::new(Client(options))) } else { None }
}

struct Client<'a>(&'a Stats);

impl<'a> SinkClient<'a> for Client<'a> {
    fn preview(&self, PreviewInput { plan, route, event, .. }: PreviewInput<'a>) -> Pending<'a, Vec<Preview>> {
        let by_changes = plan.source(&route.source).is_some_and(|source| route.has_only_changes(source));
        Box::pin(std::future::ready(match effect(self.0, by_changes, event) {
            Effect::None => Ok(Vec::new()),
            Effect::Place(_) | Effect::Move(_) => {
                let body =
                    json::to_string(event.document.as_ref().map_or(Value::NULL, Doc::value), json::Format::Plain);
                Ok(vec![Preview { body: Some(body.into()), ..Preview::default() }])
            }
            Effect::Remove => Ok(vec![Preview { removed: true, ..Preview::default() }]),
            Effect::Reject(fault) => Err(fault),
        }))
    }
}
