//! What an event would do to an index, for `opgate test`.

use opgate_bus::Fault;
use opgate_config::{Elastic, Route};
use opgate_event::Event;

use crate::layout::{Intent, Layout, as_it_was};

#[derive(Debug, PartialEq)]
pub struct Preview {
    /// For a removal, None where only the stored location or a search could tell.
    pub index: Option<String>,
    pub id: Option<String>,
    pub routing: Option<String>,
    /// The JSON that is indexed, before any `patches` are added. None means that the document is removed.
    pub body: Option<Vec<u8>>,
}

/// None if the event changes no document; an error if it would be a dead letter. Does no I/O.
pub fn preview(route: &Route, options: &Elastic, event: &Event) -> Result<Option<Preview>, Fault> {
    if !event.op.is_document() {
        return Ok(None);
    }
    let layout = Layout::new(route, options)?;
    Ok(match layout.intent(event)? {
        Intent::Put(put) => Some(Preview {
            index: Some(put.place.index),
            id: Some(put.place.id),
            routing: put.place.routing,
            body: Some(put.body),
        }),
        Intent::Remove => {
            let event = as_it_was(event);
            let (index, routing) = match layout.place(&event) {
                Ok(place) => (Some(place.index), place.routing),
                Err(_) => (layout.index_of(&event.namespace), None),
            };
            Some(Preview { index, id: layout.id(&event).ok(), routing, body: None })
        }
        Intent::Keep | Intent::Unknown => None,
    })
}
