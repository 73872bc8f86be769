//! The state behind a document's JavaScript object: its bytes, and what the script has read, set and deleted.

use std::{
    cell::{Cell, RefCell},
    collections::HashMap,
    rc::Rc,
};

use bson::spec::ElementType as Kind;
use rquickjs::{Error, Result, qjs::JSValue};

use super::realm::{Element, Realm};

/// Up to this many fields, comparing names beats hashing them.
const SEARCHED_IN_ORDER: usize = 64;

/// One top-level document. It is a copy, so a script that keeps it retains only the memory that it is charged for.
pub struct Buffer {
    pub realm: Rc<Realm>,
    bytes: Vec<u8>,
}

/// A part of a [`Buffer`].
#[derive(Clone, Copy)]
pub struct Span {
    kind: Kind,
    start: u32,
    end: u32,
}

impl Buffer {
    pub fn new(realm: &Rc<Realm>, bytes: Vec<u8>) -> Result<Rc<Self>> {
        charge(realm, bytes.len())?;
        Ok(Rc::new(Self { realm: realm.clone(), bytes }))
    }

    pub fn root(&self) -> Element<'_> {
        self.at(self.span(Kind::EmbeddedDocument, &self.bytes))
    }

    pub fn at(&self, span: Span) -> Element<'_> {
        Element::read(span.kind, self.bytes(span)).unwrap_or(Element::NULL)
    }

    fn bytes(&self, span: Span) -> &[u8] {
        &self.bytes[span.start as usize..span.end as usize]
    }

    /// `part` must lie in this buffer.
    fn span(&self, kind: Kind, part: &[u8]) -> Span {
        let start = (part.as_ptr().addr() - self.bytes.as_ptr().addr()) as u32;
        Span { kind, start, end: start + part.len() as u32 }
    }
}

impl Drop for Buffer {
    fn drop(&mut self) {
        self.realm.meter.release(self.bytes.len());
    }
}

/// A document or a scalar inside a buffer.
///
/// QuickJS can call back at any allocation, so `fields` is never borrowed mutably across a call into it.
pub struct View {
    pub buffer: Rc<Buffer>,
    span: Span,
    /// Empty until the script first touches the document.
    pub fields: RefCell<Vec<Field>>,
    /// Filled only for a document with many fields.
    positions: RefCell<HashMap<Box<[u8]>, usize>>,
    opened: Cell<bool>,
    charged: Cell<usize>,
}

pub struct Field {
    name: Name,
    pub original: Option<Span>,
    pub state: State,
}

enum Name {
    Original(Span),
    Added(Box<[u8]>),
}

/// The view owns one reference to each value.
#[derive(Clone, Copy)]
pub enum State {
    Unread,
    Read(JSValue),
    Assigned(JSValue),
    Deleted,
}

impl State {
    pub fn value(self) -> Option<JSValue> {
        match self {
            Self::Read(value) | Self::Assigned(value) => Some(value),
            Self::Unread | Self::Deleted => None,
        }
    }
}

impl View {
    pub fn new(buffer: &Rc<Buffer>, element: Element) -> Result<Box<Self>> {
        let (fields, positions, opened, charged) = Default::default();
        let view = Self {
            buffer: buffer.clone(),
            span: buffer.span(element.kind(), element.bytes()),
            fields,
            positions,
            opened,
            charged,
        };
        view.charge(size_of::<Self>())?;
        Ok(Box::new(view))
    }

    pub fn element(&self) -> Element<'_> {
        self.buffer.at(self.span)
    }

    pub fn is_untouched(&self) -> bool {
        !self.opened.get()
    }

    /// Lists the fields, the first time.
    pub fn open(&self) -> Result<()> {
        if self.opened.get() {
            return Ok(());
        }
        let mut fields = Vec::with_capacity(16);
        fields.extend(self.element().fields().map(|(name, value)| Field {
            name: Name::Original(self.buffer.span(Kind::String, name)),
            original: Some(self.buffer.span(value.kind(), value.bytes())),
            state: State::Unread,
        }));
        self.charge(fields.capacity() * size_of::<Field>())?;
        self.fields.replace(fields);
        self.opened.set(true);
        self.index_from(0)
    }

    pub fn name<'a>(&'a self, field: &'a Field) -> &'a [u8] {
        match &field.name {
            Name::Original(span) => self.buffer.bytes(*span),
            Name::Added(name) => name,
        }
    }

    pub fn position(&self, name: &[u8]) -> Result<Option<usize>> {
        self.open()?;
        let fields = self.fields.borrow();
        let exists = |field: &Field| !matches!(field.state, State::Deleted);
        Ok(match fields.len() {
            ..=SEARCHED_IN_ORDER => fields.iter().position(|field| self.name(field) == name && exists(field)),
            _ => self.positions.borrow().get(name).copied().filter(|&at| exists(&fields[at])),
        })
    }

    /// Appends a field that does not exist until it is given a state.
    pub fn add(&self, name: &[u8]) -> Result<usize> {
        self.charge(2 * size_of::<Field>() + name.len())?;
        let at = self.fields.borrow().len();
        self.fields.borrow_mut().push(Field { name: Name::Added(name.into()), original: None, state: State::Deleted });
        self.index_from(if at == SEARCHED_IN_ORDER { 0 } else { at })?;
        Ok(at)
    }

    fn index_from(&self, first: usize) -> Result<()> {
        let fields = self.fields.borrow();
        if fields.len() > SEARCHED_IN_ORDER {
            for (at, field) in fields.iter().enumerate().skip(first) {
                self.charge(size_of::<Field>() + self.name(field).len())?;
                self.positions.borrow_mut().insert(self.name(field).into(), at);
            }
        }
        Ok(())
    }

    fn charge(&self, bytes: usize) -> Result<()> {
        charge(&self.buffer.realm, bytes)?;
        self.charged.set(self.charged.get() + bytes);
        Ok(())
    }
}

impl Drop for View {
    fn drop(&mut self) {
        self.buffer.realm.meter.release(self.charged.get());
    }
}

fn charge(realm: &Realm, bytes: usize) -> Result<()> {
    realm.meter.admits(bytes).then(|| realm.meter.add(bytes)).ok_or(Error::Allocation)
}
