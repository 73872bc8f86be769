//! Turns what a script returns into raw BSON.

use bson::{Decimal128, RawDocumentBuf, oid::ObjectId, spec::ElementType as Kind};
use opgate_event::Payload;
use rquickjs::{Coerced, Ctx, Error, Exception, Object, Result, Value, atom::PredefinedAtom, function::This};

use super::{
    fields::{State, View},
    objects::{self, Builtin},
    origin, read,
    realm::{Element, MAX_DEPTH, Realm},
};

/// Room for the largest event: a document, its pre-image and its changes.
const MAX_BYTES: usize = 64 << 20;
/// How many fields of the original document are searched for a field that has changed position.
const MAX_SEARCHED: usize = 64;

/// What becomes of an ObjectId that the script has moved.
#[derive(Clone, Copy, PartialEq)]
pub enum Ids {
    Typed,
    Hex,
}

pub fn payload(realm: &Realm, value: &Value, original: Option<Element>, ids: Ids, is_query: bool) -> Result<Payload> {
    let out = Vec::with_capacity(original.map_or(0, |original| original.bytes().len()) + 256);
    let mut writer = Writer { ctx: value.ctx(), realm, ids, is_query, has_omitted: false, out, depth: 0 };
    writer.container(|writer| writer.field(b"v", |writer| writer.value(value, original)))?;
    RawDocumentBuf::from_bytes(writer.out).map(|holder| Payload(holder.into())).map_err(|_| Error::Unknown)
}

/// Each method that writes a value returns its BSON type.
struct Writer<'a, 'js> {
    ctx: &'a Ctx<'js>,
    realm: &'a Realm,
    ids: Ids,
    /// Keep undefined values, and wrap the data that MongoDB could take for an operator.
    is_query: bool,
    /// An undefined value was left out, or written as null.
    has_omitted: bool,
    out: Vec<u8>,
    depth: usize,
}

impl<'js> Writer<'_, 'js> {
    fn value(&mut self, value: &Value<'js>, original: Option<Element>) -> Result<Kind> {
        let origin = origin::of(value);
        if self.omits(value) && self.is_query {
            return Ok(Kind::Undefined);
        }
        if self.is_query && self.could_be_operator(value, origin)? {
            (self.is_query, self.has_omitted) = (false, false);
            let wrapped = self.container(|writer| {
                writer.field(crate::DATA, |writer| writer.value(value, None))?;
                // The script may have set a field of the data to undefined, which must not widen a filter unnoticed.
                if writer.has_omitted { writer.field(b"omitted", |_| Ok(Kind::Undefined)) } else { Ok(()) }
            });
            self.is_query = true;
            return wrapped;
        }
        let original_if = |same: &dyn Fn(Element) -> bool| {
            original.filter(|&original| origin.is_none_or(|kind| kind == original.kind()) && same(original))
        };
        if let Some(text) = value.as_string() {
            let text = text.clone().to_cstring()?;
            return Ok(match original_if(&|id| id.kind() == Kind::ObjectId && read::hex(id) == text.as_bytes()) {
                Some(id) => self.copy(id),
                None if origin == Some(Kind::ObjectId) && self.ids == Ids::Typed => self.object_id(text.as_bytes()),
                None => self.string(text.as_bytes()),
            });
        }
        if let Some(number) = value.as_number() {
            return Ok(match original_if(&|old| read::number(old).is_some_and(|old| old.total_cmp(&number).is_eq())) {
                Some(old) => self.copy(old),
                None => self.number(number, origin),
            });
        }
        match (value.as_bool(), value.as_object()) {
            (Some(flag), _) => Ok(self.put(Kind::Boolean, &[flag.into()])),
            (_, Some(object)) if !value.is_function() => self.object(object, original),
            _ if value.is_big_int() => self.big_int(&value.get::<Coerced<String>>()?),
            _ => Ok(Kind::Null),
        }
    }

    fn omits(&mut self, value: &Value<'js>) -> bool {
        let is_omitted = is_omitted(value);
        self.has_omitted |= is_omitted;
        is_omitted
    }

    fn could_be_operator(&self, value: &Value<'js>, origin: Option<Kind>) -> Result<bool> {
        if let Some(text) = value.as_string() {
            return Ok(origin == Some(Kind::String) && text.clone().to_cstring()?.as_bytes().starts_with(b"$"));
        }
        let kind = self.realm.classes.view(value).map(|view| view.element().kind());
        Ok(matches!(kind, Some(Kind::EmbeddedDocument | Kind::RegularExpression)))
    }

    fn object(&mut self, object: &Object<'js>, original: Option<Element>) -> Result<Kind> {
        let original_of = |kind| original.filter(|original| original.kind() == kind);
        if let Some(view) = self.realm.classes.view(object) {
            return if view.is_untouched() { Ok(self.copy(view.element())) } else { self.edited(view) };
        }
        if let Some(array) = object.as_value().as_array() {
            let mut originals = original_of(Kind::Array).into_iter().flat_map(Element::items);
            self.container(|writer| {
                (0..array.len()).try_for_each(|at| {
                    let mut digits = itoa::Buffer::new();
                    writer.field(digits.format(at).as_bytes(), |writer| writer.value(&array.get(at)?, originals.next()))
                })
            })?;
            return Ok(Kind::Array);
        }
        match objects::builtin(object) {
            Some(Builtin::Date) => Ok(match object.as_value().get::<Coerced<f64>>()?.0 {
                // As null, `new Date(undefined)` in a filter would select the documents that lack the field.
                millis if millis.is_nan() => {
                    self.has_omitted = true;
                    if self.is_query { Kind::Undefined } else { Kind::Null }
                }
                millis => match original_of(Kind::DateTime).filter(|&old| read::millis(old) == millis) {
                    Some(old) => self.copy(old),
                    None => self.put(Kind::DateTime, &(millis as i64).to_le_bytes()),
                },
            }),
            Some(Builtin::RegExp) => {
                let (pattern, flags): (String, String) = (object.get("source")?, object.get("flags")?);
                let flags: String = flags.chars().filter(|flag| "imsu".contains(*flag)).collect();
                Ok(self
                    .put(Kind::RegularExpression, format!("{}\0{flags}\0", pattern.replace('\0', "\\x00")).as_bytes()))
            }
            Some(Builtin::MapOrSet) => {
                Err(self.refuse("a Map or a Set has no JSON form; make it an object or an array"))
            }
            None => match object.get::<_, Value>(PredefinedAtom::ToJSON)?.as_function() {
                Some(to_json) => self.nested(|writer| writer.value(&to_json.call((This(object.clone()),))?, None)),
                None => self.plain(object, original_of(Kind::EmbeddedDocument)),
            },
        }
    }

    /// Writes a document that the script has accessed. A field that was only read is copied, unless it is an object.
    fn edited(&mut self, view: &View) -> Result<Kind> {
        self.container(|writer| {
            let count = view.fields.borrow().len();
            for at in 0..count {
                let fields = view.fields.borrow();
                let (name, state) = (view.name(&fields[at]), fields[at].state);
                let original = fields[at].original.map(|span| view.buffer.at(span));
                let held = objects::held(writer.ctx, view, at);
                match (state, held.filter(|held| held.is_object() || matches!(state, State::Assigned(_))), original) {
                    (_, Some(value), _) if !writer.omits(&value) => {
                        let kind_at = writer.begin_field(name)?;
                        // The value's getters may edit this document.
                        drop(fields);
                        writer.out[kind_at] = writer.value(&value, original)? as u8;
                    }
                    (State::Unread | State::Read(_), None, Some(original)) => {
                        writer.field(name, |writer| Ok(writer.copy(original)))?
                    }
                    _ => {}
                }
            }
            Ok(())
        })
    }

    fn plain(&mut self, object: &Object<'js>, original: Option<Element>) -> Result<Kind> {
        let originals: Vec<_> = original.into_iter().flat_map(Element::fields).collect();
        self.container(|writer| {
            for (at, property) in object.props::<rquickjs::Atom, Value>().enumerate() {
                let (name, value) = property?;
                let name = name.to_js_string()?.to_cstring()?;
                let mut candidates = originals.get(at).into_iter().chain(originals.iter().take(MAX_SEARCHED));
                let original = candidates.find(|child| child.0 == name.as_bytes()).map(|child| child.1);
                if writer.is_query || !writer.omits(&value) {
                    let name = String::from_utf8_lossy(name.as_bytes());
                    writer.field(name.as_bytes(), |writer| writer.value(&value, original))?;
                }
            }
            Ok(())
        })
    }

    /// A number that the script computed gets the smallest type that holds it.
    fn number(&mut self, number: f64, origin: Option<Kind>) -> Kind {
        let whole = number as i64;
        let is_whole = (whole as f64).to_bits() == number.to_bits() && whole.unsigned_abs() <= read::MAX_EXACT;
        if !is_whole || origin == Some(Kind::Double) {
            return self.put(Kind::Double, &number.to_le_bytes());
        }
        match i32::try_from(whole) {
            Ok(small) if origin != Some(Kind::Int64) => self.put(Kind::Int32, &small.to_le_bytes()),
            _ => self.put(Kind::Int64, &whole.to_le_bytes()),
        }
    }

    /// QuickJS may append to a string in place, so the text may no longer be a valid id.
    fn object_id(&mut self, text: &[u8]) -> Kind {
        match str::from_utf8(text).ok().and_then(|hex| ObjectId::parse_str(hex).ok()) {
            Some(id) => self.put(Kind::ObjectId, &id.bytes()),
            None => self.string(text),
        }
    }

    fn big_int(&mut self, digits: &str) -> Result<Kind> {
        match digits.parse::<i64>() {
            Ok(number) => Ok(self.put(Kind::Int64, &number.to_le_bytes())),
            Err(_) => match digits.parse::<Decimal128>() {
                Ok(number) => Ok(self.put(Kind::Decimal128, &number.bytes())),
                Err(_) => Err(self.refuse("a BigInt has more than 34 digits; make it a string")),
            },
        }
    }

    fn string(&mut self, text: &[u8]) -> Kind {
        // Half of a surrogate pair is not valid UTF-8.
        let text = std::str::from_utf8(text).map_or_else(|_| String::from_utf8_lossy(text), Into::into);
        self.out.extend_from_slice(&(text.len() as u32 + 1).to_le_bytes());
        self.out.extend_from_slice(text.as_bytes());
        self.put(Kind::String, &[0])
    }

    fn copy(&mut self, element: Element) -> Kind {
        self.put(element.kind(), element.bytes())
    }

    fn put(&mut self, kind: Kind, bytes: &[u8]) -> Kind {
        self.out.extend_from_slice(bytes);
        kind
    }

    fn field(&mut self, name: &[u8], value: impl FnOnce(&mut Self) -> Result<Kind>) -> Result<()> {
        let kind_at = self.begin_field(name)?;
        self.out[kind_at] = value(self)? as u8;
        Ok(())
    }

    /// Returns the offset of the type byte, which is filled in once the value is written.
    fn begin_field(&mut self, name: &[u8]) -> Result<usize> {
        if name.contains(&0) {
            return Err(self.refuse("a field's name holds a NUL character"));
        }
        self.check_size()?;
        let kind_at = self.out.len();
        self.out.push(0);
        self.out.extend_from_slice(name);
        self.out.push(0);
        Ok(kind_at)
    }

    fn container(&mut self, fields: impl FnOnce(&mut Self) -> Result<()>) -> Result<Kind> {
        let start = self.out.len();
        self.out.extend_from_slice(&[0; 4]);
        self.nested(fields)?;
        self.check_size()?;
        self.out.push(0);
        let size = (self.out.len() - start) as u32;
        self.out[start..start + 4].copy_from_slice(&size.to_le_bytes());
        Ok(Kind::EmbeddedDocument)
    }

    fn nested<T>(&mut self, write: impl FnOnce(&mut Self) -> Result<T>) -> Result<T> {
        if self.depth == MAX_DEPTH {
            return Err(self.refuse("it holds itself, or is nested more than 200 levels deep"));
        }
        self.depth += 1;
        let written = write(self);
        self.depth -= 1;
        written
    }

    fn check_size(&self) -> Result<()> {
        if self.out.len() > MAX_BYTES { Err(self.refuse("it is larger than 64 MiB")) } else { Ok(()) }
    }

    fn refuse(&self, reason: &str) -> Error {
        Exception::throw_type(self.ctx, &format!("the value cannot leave the script: {reason}"))
    }
}

/// As in `JSON.stringify`.
fn is_omitted(value: &Value) -> bool {
    value.is_undefined() || value.is_symbol() || value.is_function()
}
