//! What a script sees of each BSON type.

use std::rc::Rc;

use rquickjs::{Ctx, Exception, Result, Value};

use super::{
    MAX_DEPTH, class,
    element::*,
    fields::{Buffer, View},
};

/// Every whole number up to this is a JavaScript number.
pub const MAX_EXACT: u64 = 1 << 53;
/// A `Date` reaches this many milliseconds to either side of 1970.
const MAX_DATE: i64 = 8_640_000_000_000_000;

/// `element` must lie in `buffer`. `depth` counts the arrays around it, since only they are converted at once.
pub fn value<'js>(ctx: &Ctx<'js>, buffer: &Rc<Buffer>, element: Element, depth: usize) -> Result<Value<'js>> {
    let string = |bytes| match std::str::from_utf8(bytes) {
        Ok(text) => rquickjs::String::from_str(ctx.clone(), text).map(Value::from),
        Err(_) => rquickjs::String::from_str(ctx.clone(), &String::from_utf8_lossy(bytes)).map(Value::from),
    };
    if let Some(number) = number(element) {
        // `new_number` would turn -0 into 0.
        let new = if number == 0.0 && number.is_sign_negative() { Value::new_float } else { Value::new_number };
        return Ok(new(ctx.clone(), number));
    }
    match element.kind {
        STRING => string(element.string()),
        OBJECT_ID => string(&element.hex()),
        INT64 => Value::new_big_int(ctx.clone(), i64::from_le_bytes(element.fixed())),
        BOOLEAN => Ok(Value::new_bool(ctx.clone(), element.bytes != [0])),
        NULL => Ok(Value::new_null(ctx.clone())),
        DATE => class::new_date(ctx, millis(element)),
        ARRAY if depth == MAX_DEPTH => Err(Exception::throw_range(ctx, "the document is nested too deeply")),
        ARRAY => {
            let items = element.children().map(|(_, item)| value(ctx, buffer, item, depth + 1));
            class::new_array(ctx, &items.collect::<Result<Vec<_>>>()?)
        }
        _ => buffer.realm.classes.object(ctx, View::new(buffer, element)?),
    }
}

/// The number that a script sees, if it sees one.
pub fn number(element: Element) -> Option<f64> {
    match element.kind {
        DOUBLE => Some(f64::from_le_bytes(element.fixed())),
        INT32 => Some(i32::from_le_bytes(element.fixed()).into()),
        INT64 => Some(i64::from_le_bytes(element.fixed())).filter(|n| n.unsigned_abs() <= MAX_EXACT).map(|n| n as f64),
        _ => None,
    }
}

/// The time of the `Date` that a script sees.
pub fn millis(date: Element) -> f64 {
    i64::from_le_bytes(date.fixed()).clamp(-MAX_DATE, MAX_DATE) as f64
}
