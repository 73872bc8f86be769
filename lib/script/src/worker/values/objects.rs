//! Makes and inspects JavaScript objects, through the calls into QuickJS that rquickjs does not wrap.
//!
//! Every object of our own classes owns one boxed view as its opaque pointer, from its creation until it is finalized.

use std::ffi::c_int;

use rquickjs::{Ctx, Error, Result, Value, qjs, qjs::JSValue};

use super::{fields::View, realm::Classes};

impl Classes {
    pub fn object<'js>(&self, ctx: &Ctx<'js>, view: Box<View>) -> Result<Value<'js>> {
        let class = if view.element().is_document() { self.document } else { self.scalar };
        // SAFETY: the object is new and of a class of ours.
        unsafe {
            let object = adopt(ctx, qjs::JS_NewObjectClass(ctx.as_raw().as_ptr(), class))?;
            qjs::JS_SetOpaque(object.as_raw(), Box::into_raw(view).cast());
            Ok(object)
        }
    }

    pub fn view<'v>(&self, value: &'v Value) -> Option<&'v View> {
        // SAFETY: the class is checked, and the borrowed value keeps the object alive.
        unsafe {
            let class = qjs::JS_GetClassID(value.as_raw());
            (class == self.document || class == self.scalar).then(|| &*view_of(value.as_raw()))
        }
    }
}

/// The value that the script has read from a field or assigned to it.
pub fn held<'js>(ctx: &Ctx<'js>, view: &View, at: usize) -> Option<Value<'js>> {
    let value = view.fields.borrow()[at].state.value()?;
    // SAFETY: the view holds a reference, so the value is alive.
    Some(unsafe { Value::from_raw(ctx.clone(), qjs::JS_DupValue(ctx.as_raw().as_ptr(), value)) })
}

pub fn new_date<'js>(ctx: &Ctx<'js>, millis: f64) -> Result<Value<'js>> {
    // SAFETY: the result is a new reference.
    unsafe { adopt(ctx, qjs::JS_NewDate(ctx.as_raw().as_ptr(), millis)) }
}

/// Unlike assignment, it calls no setter that a script has put on the prototype.
pub fn new_array<'js>(ctx: &Ctx<'js>, items: &[Value<'js>]) -> Result<Value<'js>> {
    let raw = ctx.as_raw().as_ptr();
    // SAFETY: the array takes the new references.
    unsafe {
        let items: Vec<_> = items.iter().map(|item| qjs::JS_DupValue(raw, item.as_raw())).collect();
        adopt(ctx, qjs::JS_NewArrayFrom(raw, items.len() as c_int, items.as_ptr()))
    }
}

pub enum Builtin {
    Date,
    RegExp,
    MapOrSet,
}

pub fn builtin(value: &Value) -> Option<Builtin> {
    let raw = value.as_raw();
    // SAFETY: these only read the class of a live value.
    unsafe {
        if qjs::JS_IsDate(raw) {
            Some(Builtin::Date)
        } else if qjs::JS_IsRegExp(raw) {
            Some(Builtin::RegExp)
        } else {
            (qjs::JS_IsMap(raw) || qjs::JS_IsSet(raw)).then_some(Builtin::MapOrSet)
        }
    }
}

pub unsafe fn adopt<'js>(ctx: &Ctx<'js>, value: JSValue) -> Result<Value<'js>> {
    // SAFETY: the caller hands over a new reference.
    unsafe { if qjs::JS_IsException(value) { Err(Error::Exception) } else { Ok(Value::from_raw(ctx.clone(), value)) } }
}

pub unsafe fn view_of(object: JSValue) -> *mut View {
    // SAFETY: the caller passes a live object of a class of ours.
    unsafe { qjs::JS_GetAnyOpaque(object, &mut 0).cast() }
}
