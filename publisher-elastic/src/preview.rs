//! The `elastic` sink for the command line.

use opgate_bus::Fault;
use opgate_config::{Elastic, Pending, Preview, PreviewInput, Route, SinkClient, SinkKind};
use opgate_event::Event;

use crate::{
    cluster,
    layout::{Intent, Layout, as_it_was},
};

pub fn client(kind: &SinkKind) -> Option<Box<dyn SinkClient<'_> + '_>> {
    if let SinkKind::Elastic(options) = kind { Some(Box::new(Client(options))) } else { None }
}

struct Client<'a>(&'a Elastic);

impl<'a> SinkClient<'a> for Client<'a> {
    fn preview(&self, input: PreviewInput<'a>) -> Pending<'a, Vec<Preview>> {
        Box::pin(std::future::ready(preview(input.route, self.0, input.event).map(Vec::from_iter)))
    }

    fn probe(&self) -> Option<Pending<'a, ()>> {
        Some(Box::pin(cluster::probe(self.0)))
    }
}

/// The body has no `patches` yet. A removal has no index or id where only the stored location or a search could tell.
fn preview(route: &Route, options: &Elastic, event: &Event) -> Result<Option<Preview>, Fault> {
    if !event.op.is_document() {
        return Ok(None);
    }
    let layout = Layout::new(route, options)?;
    Ok(match layout.intent(event)? {
        Intent::Put(put) => Some(Preview {
            index: Some(put.address.index),
            id: Some(put.address.id),
            body: Some(put.body),
            ..Preview::default()
        }),
        Intent::Remove => {
            let event = as_it_was(event);
            let index = layout.address(&event).ok().map(|at| at.index).or_else(|| layout.index_of(&event.namespace));
            Some(Preview { index, id: layout.id(&event).ok(), removed: true, ..Preview::default() })
        }
        Intent::Keep | Intent::Unknown => None,
    })
}
