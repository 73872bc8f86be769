//! Converts between raw BSON and JavaScript values.
//!
//! A document enters as an object that converts a field only when the script reads it. Whatever the script did not
//! change leaves as the bytes that it came as, so types and the order of keys survive, and unread fields cost nothing.

mod class;
mod fields;
mod read;
mod write;

use std::rc::Rc;

use opgate_event::Payload;
/// A BSON value, as opposed to a JavaScript one.
pub use opgate_event::Value as Element;
use rquickjs::{Ctx, Exception, Function, Object, Result, Value, function::This};

use crate::meter::Meter;

/// MongoDB stores 180 levels at most. The limit also ends the conversion of a value that holds itself.
const MAX_DEPTH: usize = 200;

/// What the conversions need to know of one engine.
pub struct Realm {
    pub meter: Rc<Meter>,
    classes: class::Classes,
}

impl Realm {
    pub fn install<'js>(ctx: &Ctx<'js>, meter: Rc<Meter>) -> Result<Rc<Self>> {
        let scalars = Object::new(ctx.clone())?;
        let realm = Rc::new(Self { meter, classes: class::Classes::register(ctx, &scalars)? });
        let own = realm.clone();
        let print = Function::new(ctx.clone(), move |ctx: Ctx<'js>, this: This<Value<'js>>| {
            own.scalar(&this).map(opgate_event::text).ok_or_else(|| Exception::throw_type(&ctx, "not a BSON value"))
        })?;
        scalars.prop("toString", print.clone())?;
        scalars.prop("toJSON", print)?;
        Ok(realm)
    }

    /// `bytes` are one BSON document.
    pub fn document<'js>(self: &Rc<Self>, ctx: &Ctx<'js>, bytes: Vec<u8>) -> Result<Value<'js>> {
        let buffer = fields::Buffer::new(self, bytes)?;
        read::value(ctx, &buffer, buffer.root(), 0)
    }

    /// A value that still equals the one at its place in `original` gets that one's BSON type back.
    pub fn payload(&self, value: &Value, original: Option<Element>) -> Result<Payload> {
        write::payload(self, value, original)
    }

    /// The BSON behind a decimal, a binary or another type that JavaScript lacks.
    pub fn scalar<'v>(&self, value: &'v Value) -> Option<Element<'v>> {
        self.classes.view(value).map(|view| view.element()).filter(|element| !element.is_document())
    }
}
