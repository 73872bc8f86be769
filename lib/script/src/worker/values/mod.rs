//! Converts between raw BSON and JavaScript values.
//!
//! A document enters as an object that converts a field only when the script reads it. Whatever the script did not
//! change leaves as the bytes that it came as, so types and the order of keys survive, and unread fields cost nothing.
//! A value that the script moves keeps its type too: see [`origin`].

mod class;
mod fields;
mod objects;
mod origin;
mod read;
mod realm;
mod write;

use std::rc::Rc;

use bson::spec::ElementType as Kind;
use opgate_event::Payload;
use rquickjs::{Ctx, Exception, Function, Object, Result, Value, function::This};

pub use self::realm::{Element, Realm};
use super::meter::Meter;

impl Realm {
    pub fn install<'js>(ctx: &Ctx<'js>, meter: Rc<Meter>) -> Result<Rc<Self>> {
        let scalars = Object::new(ctx.clone())?;
        let realm = Rc::new(Self { meter, classes: realm::Classes::register(ctx, &scalars)? });
        let own = realm.clone();
        let print = Function::new(ctx.clone(), move |ctx: Ctx<'js>, this: This<Value<'js>>| {
            own.scalar(&this).map(opgate_event::text).ok_or_else(|| Exception::throw_type(&ctx, "not a BSON value"))
        })?;
        scalars.prop("toString", print.clone())?;
        scalars.prop("toJSON", print)?;
        // Arithmetic and comparison call this. Any scalar but a decimal returns itself, so that `toString` is used.
        let own = realm.clone();
        let number = Function::new(ctx.clone(), move |ctx: Ctx<'js>, this: This<Value<'js>>| {
            let decimal = own.scalar(&this).filter(|scalar| scalar.kind() == Kind::Decimal128);
            let number = decimal.and_then(|decimal| opgate_event::text(decimal).parse().ok());
            number.map_or(this.0, |number| Value::new_number(ctx, number))
        })?;
        scalars.prop("valueOf", number)?;
        ctx.eval::<Function, _>(include_str!("conversions.js"))?.call::<_, ()>((scalars,))?;
        Ok(realm)
    }

    /// `bytes` are one BSON document.
    pub fn document<'js>(self: &Rc<Self>, ctx: &Ctx<'js>, bytes: Vec<u8>) -> Result<Value<'js>> {
        let buffer = fields::Buffer::new(self, bytes)?;
        read::value(ctx, &buffer, buffer.root(), 0)
    }

    /// Converts a result to BSON. A computed value that equals the one at the same path in `original` gets its type.
    pub fn payload(&self, value: &Value, original: Option<Element>) -> Result<Payload> {
        write::payload(self, value, original, write::Ids::Typed, false)
    }

    /// The same for a result that MongoDB will run. See [`Script::evaluate_query`](crate::Script::evaluate_query).
    pub fn statement(&self, value: &Value) -> Result<Payload> {
        write::payload(self, value, None, write::Ids::Typed, true)
    }

    /// The arguments of a find helper. Ids stay hex, which a query matches with both the ObjectId and the string.
    pub fn query(&self, value: &Value) -> Result<Payload> {
        write::payload(self, value, None, write::Ids::Hex, false)
    }

    /// The BSON behind a decimal, a binary or another type that JavaScript lacks.
    pub fn scalar<'v>(&self, value: &'v Value) -> Option<Element<'v>> {
        self.classes.view(value).map(|view| view.element()).filter(|element| !element.is_document())
    }
}
