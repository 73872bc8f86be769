//! The QuickJS classes whose objects are [`View`]s, and their callbacks.
//!
//! QuickJS passes the callbacks live objects of these classes only, and only borrows the values that it passes.

use std::{ffi::c_int, ptr::NonNull};

use rquickjs::{CString, Ctx, Error, Exception, Object, Result, qjs, qjs::JSValue};

use super::{
    fields::{State, View},
    objects::{adopt, view_of},
    read,
    realm::Classes,
};

static FIELD_ACCESS: qjs::JSClassExoticMethods = qjs::JSClassExoticMethods {
    get_own_property: Some(get),
    get_own_property_names: Some(names),
    delete_property: Some(delete),
    define_own_property: Some(define),
    has_property: None,
    get_property: None,
    set_property: None,
};

impl Classes {
    pub fn register<'js>(ctx: &Ctx<'js>, scalar_prototype: &Object<'js>) -> Result<Self> {
        let register = |prototype: &Object<'js>, exotic: *const qjs::JSClassExoticMethods| {
            let (class_name, exotic) = (c"Object".as_ptr(), exotic.cast_mut());
            let class =
                qjs::JSClassDef { class_name, finalizer: Some(finalize), gc_mark: Some(mark), call: None, exotic };
            let (ctx, mut id) = (ctx.as_raw().as_ptr(), 0);
            // SAFETY: QuickJS copies the definition, only reads the static methods, and takes the new reference.
            unsafe {
                qjs::JS_NewClassID(qjs::JS_GetRuntime(ctx), &mut id);
                if qjs::JS_NewClass(qjs::JS_GetRuntime(ctx), id, &class) != 0 {
                    return Err(Error::Allocation);
                }
                qjs::JS_SetClassProto(ctx, id, qjs::JS_DupValue(ctx, prototype.as_raw()));
            }
            Ok(id)
        };
        let plain = Object::new(ctx.clone())?.get_prototype().ok_or(Error::Unknown)?;
        Ok(Self { document: register(&plain, &FIELD_ACCESS)?, scalar: register(scalar_prototype, std::ptr::null())? })
    }
}

/// Runs a callback's work, and returns what QuickJS expects: 1, 0, or -1 with an exception set.
unsafe fn answer(raw: *mut qjs::JSContext, object: JSValue, work: impl FnOnce(&Ctx, &View) -> Result<bool>) -> c_int {
    // SAFETY: QuickJS passed the callback a live context, and a live object of a class of ours.
    unsafe {
        match work(&Ctx::from_raw(NonNull::new_unchecked(raw)), &*view_of(object)) {
            Ok(found) => found.into(),
            Err(Error::Exception) => -1,
            Err(_) => {
                qjs::JS_ThrowOutOfMemory(raw);
                -1
            }
        }
    }
}

/// None for a symbol, which names no field.
unsafe fn name_of<'js>(ctx: &Ctx<'js>, atom: qjs::JSAtom) -> Result<Option<CString<'js>>> {
    // SAFETY: the atom is live, and its value is a new reference.
    let key = unsafe { adopt(ctx, qjs::JS_AtomToValue(ctx.as_raw().as_ptr(), atom))? };
    key.into_string().map(rquickjs::String::to_cstring).transpose()
}

unsafe fn position(ctx: &Ctx, view: &View, atom: qjs::JSAtom) -> Result<Option<usize>> {
    // SAFETY: the caller passes a live atom.
    unsafe { name_of(ctx, atom) }?.map_or(Ok(None), |name| view.position(name.as_bytes()))
}

/// Takes the reference in `state`, and gives up the one that the field had.
unsafe fn replace(raw: *mut qjs::JSContext, view: &View, at: usize, state: State) {
    let old = std::mem::replace(&mut view.fields.borrow_mut()[at].state, state);
    if let Some(old) = old.value() {
        // SAFETY: the field owned this reference, and no longer has it.
        unsafe { qjs::JS_FreeValue(raw, old) };
    }
}

unsafe extern "C" fn get(
    raw: *mut qjs::JSContext,
    descriptor: *mut qjs::JSPropertyDescriptor,
    object: JSValue,
    atom: qjs::JSAtom,
) -> c_int {
    // SAFETY: a descriptor that is not null is ours to fill, and takes the new reference.
    unsafe {
        answer(raw, object, |ctx, view| {
            let Some(at) = position(ctx, view, atom)? else { return Ok(false) };
            if descriptor.is_null() {
                return Ok(true);
            }
            let (original, state) = view.fields.borrow().get(at).map(|field| (field.original, field.state)).unzip();
            if let (Some(Some(span)), Some(State::Unread)) = (original, state) {
                let value = read::value(ctx, &view.buffer, view.buffer.at(span), 0)?;
                replace(raw, view, at, State::Read(qjs::JS_DupValue(raw, value.as_raw())));
            }
            descriptor.write(qjs::JSPropertyDescriptor {
                flags: qjs::JS_PROP_C_W_E as c_int,
                value: qjs::JS_DupValue(raw, view.fields.borrow()[at].state.value().unwrap_or(qjs::JS_UNDEFINED)),
                getter: qjs::JS_UNDEFINED,
                setter: qjs::JS_UNDEFINED,
            });
            Ok(true)
        })
    }
}

unsafe extern "C" fn names(
    raw: *mut qjs::JSContext,
    table: *mut *mut qjs::JSPropertyEnum,
    length: *mut u32,
    object: JSValue,
) -> c_int {
    // SAFETY: the table has a row for every field, and QuickJS takes it with its atoms.
    unsafe {
        answer(raw, object, |_, view| {
            view.open()?;
            let fields = view.fields.borrow();
            let size = (fields.len() + 1) * size_of::<qjs::JSPropertyEnum>();
            let rows = NonNull::new(qjs::js_malloc(raw, size as _)).ok_or(Error::Exception)?.cast().as_ptr();
            let mut count = 0;
            for field in fields.iter().filter(|field| !matches!(field.state, State::Deleted)) {
                let name = view.name(field);
                let atom = qjs::JS_NewAtomLen(raw, name.as_ptr().cast(), name.len() as _);
                if atom == qjs::JS_ATOM_NULL {
                    qjs::JS_FreePropertyEnum(raw, rows, count);
                    return Err(Error::Allocation);
                }
                rows.add(count as usize).write(qjs::JSPropertyEnum { is_enumerable: true, atom });
                count += 1;
            }
            (*table, *length) = (rows, count);
            Ok(false)
        })
    }
}

unsafe extern "C" fn delete(raw: *mut qjs::JSContext, object: JSValue, atom: qjs::JSAtom) -> c_int {
    // SAFETY: QuickJS passes a live object and a live atom.
    unsafe {
        answer(raw, object, |ctx, view| {
            if let Some(at) = position(ctx, view, atom)? {
                replace(raw, view, at, State::Deleted);
            }
            Ok(true)
        })
    }
}

unsafe extern "C" fn define(
    raw: *mut qjs::JSContext,
    object: JSValue,
    atom: qjs::JSAtom,
    value: JSValue,
    getter: JSValue,
    setter: JSValue,
    flags: c_int,
) -> c_int {
    // SAFETY: the values are borrowed, so the field takes a reference of its own.
    unsafe {
        answer(raw, object, |ctx, view| {
            let Some(name) = name_of(ctx, atom)? else {
                let flags = flags | qjs::JS_PROP_NO_EXOTIC as c_int;
                let defined = qjs::JS_DefineProperty(raw, object, atom, value, getter, setter, flags);
                return if defined < 0 { Err(Error::Exception) } else { Ok(defined > 0) };
            };
            if flags as u32 & (qjs::JS_PROP_HAS_GET | qjs::JS_PROP_HAS_SET) != 0 {
                return Err(Exception::throw_type(ctx, "a document cannot have getters; copy it first with {...doc}"));
            }
            if flags as u32 & qjs::JS_PROP_HAS_VALUE != 0 {
                let at = view.position(name.as_bytes())?.map_or_else(|| view.add(name.as_bytes()), Ok)?;
                replace(raw, view, at, State::Assigned(qjs::JS_DupValue(raw, value)));
            }
            Ok(true)
        })
    }
}

unsafe extern "C" fn mark(runtime: *mut qjs::JSRuntime, object: JSValue, visit: qjs::JS_MarkFunc) {
    // SAFETY: the object is live, and its fields own their values.
    unsafe {
        for value in (*view_of(object)).fields.borrow().iter().filter_map(|field| field.state.value()) {
            qjs::JS_MarkValue(runtime, value, visit);
        }
    }
}

unsafe extern "C" fn finalize(runtime: *mut qjs::JSRuntime, object: JSValue) {
    // SAFETY: QuickJS calls this once for each object, which owns its view and the values in it.
    unsafe {
        for value in Box::from_raw(view_of(object)).fields.take().iter().filter_map(|field| field.state.value()) {
            qjs::JS_FreeValueRT(runtime, value);
        }
    }
}
