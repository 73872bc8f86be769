//! What the conversions need to know of one engine.

use std::rc::Rc;

/// A BSON value, as opposed to a JavaScript one.
pub use opgate_event::Value as Element;
use rquickjs::qjs::JSClassID;

use crate::worker::meter::Meter;

/// MongoDB stores 180 levels at most. The limit also ends the conversion of a value that holds itself.
pub const MAX_DEPTH: usize = 200;

pub struct Realm {
    pub meter: Rc<Meter>,
    pub(super) classes: Classes,
}

/// The classes of the objects that stand for BSON values.
pub struct Classes {
    pub document: JSClassID,
    pub scalar: JSClassID,
}
