//! The BSON type that a string or a number was read from, carried inside the value.
//!
//! A script sees an ObjectId as a string, and every kind of number as a number. Primitives have no properties to hold
//! the difference. But a `JSValue` has a 64-bit tag, of which QuickJS reads only the lower half (`JS_VALUE_GET_TAG`).
//! It copies the whole tag when it moves a value, and writes a new one when it computes a value. So a type in the
//! upper half follows a value through variables, arrays and later calls, and is absent from anything derived from it.
//!
//! A 32-bit build has no such room. There a value gets its type back only in the field that it came from.

use bson::spec::ElementType as Kind;
use rquickjs::Value;

/// The same value, tagged with the BSON type that it came from. Not for NaN, which QuickJS detects by its whole tag.
#[cfg(target_pointer_width = "64")]
pub fn mark(value: Value<'_>, kind: Kind) -> Value<'_> {
    let ctx = value.ctx().clone();
    // SAFETY: the new value owns the new reference, and the half of the tag that QuickJS reads is unchanged.
    unsafe {
        let mut raw = rquickjs::qjs::JS_DupValue(ctx.as_raw().as_ptr(), value.as_raw());
        raw.tag = i64::from(kind as u8) << 32 | i64::from(raw.tag as u32);
        Value::from_raw(ctx, raw)
    }
}

/// None if the script made the value.
#[cfg(target_pointer_width = "64")]
pub fn of(value: &Value) -> Option<Kind> {
    // The upper half of a tag that QuickJS wrote is 0 or -1.
    Kind::from(u8::try_from(value.as_raw().tag >> 32).ok()?)
}

#[cfg(not(target_pointer_width = "64"))]
pub fn mark(value: Value<'_>, _: Kind) -> Value<'_> {
    value
}

#[cfg(not(target_pointer_width = "64"))]
pub fn of(_: &Value) -> Option<Kind> {
    None
}
