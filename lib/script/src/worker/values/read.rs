//! What a script sees of each BSON type.

use std::rc::Rc;

use bson::spec::ElementType as Kind;
use rquickjs::{Ctx, Exception, Result, Value};

use super::{
    fields::{Buffer, View},
    objects, origin,
    realm::{Element, MAX_DEPTH},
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
        let value = new(ctx.clone(), number);
        return Ok(if number.is_nan() { value } else { origin::mark(value, element.kind()) });
    }
    match element.kind() {
        Kind::String => Ok(origin::mark(string(element.string_bytes())?, Kind::String)),
        Kind::ObjectId => Ok(origin::mark(string(&hex(element))?, Kind::ObjectId)),
        Kind::Int64 => Value::new_big_int(ctx.clone(), element.as_i64().unwrap_or(0)),
        Kind::Boolean => Ok(Value::new_bool(ctx.clone(), element.as_bool() == Some(true))),
        Kind::Null => Ok(Value::new_null(ctx.clone())),
        Kind::DateTime => objects::new_date(ctx, millis(element)),
        Kind::Array if depth == MAX_DEPTH => Err(Exception::throw_range(ctx, "the document is nested too deeply")),
        Kind::Array => {
            let items = element.items().map(|item| value(ctx, buffer, item, depth + 1));
            objects::new_array(ctx, &items.collect::<Result<Vec<_>>>()?)
        }
        _ => buffer.realm.classes.object(ctx, View::new(buffer, element)?),
    }
}

/// The number that a script sees, if it sees one.
pub fn number(element: Element) -> Option<f64> {
    element.as_f64().or(element.as_i64().filter(|whole| whole.unsigned_abs() <= MAX_EXACT).map(|whole| whole as f64))
}

/// The string that a script sees for an ObjectId.
pub fn hex(id: Element) -> [u8; 24] {
    std::array::from_fn(|at| b"0123456789abcdef"[usize::from(id.bytes()[at / 2] >> (4 - at % 2 * 4) & 15)])
}

/// The time of the `Date` that a script sees.
pub fn millis(date: Element) -> f64 {
    date.as_date().unwrap_or(0).clamp(-MAX_DATE, MAX_DATE) as f64
}
