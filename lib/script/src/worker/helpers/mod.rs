//! The globals that a script gets: `console`, `stringFromBinData`, `ObjectId`, `NumberDecimal`, the find helpers and `_`.

mod hex;
mod search;

use std::{
    cell::{Cell, RefCell},
    rc::Rc,
    sync::Arc,
};

use bson::{RawBson, RawDocumentBuf, oid::ObjectId, rawdoc};
use rquickjs::{Array, Ctx, Exception, Function, IntoJs, Object, Result, Value};

use super::{parent::Parent, values::Realm};
use crate::{
    finder::FindError,
    wire::{self, Reply, SearchResult},
};

const MAX_LOG_CHARS: usize = 8192;

/// State that the helpers share with their engine.
pub struct Host {
    pub parent: Arc<Parent>,
    /// The `db.collection` of the current call.
    namespace: RefCell<Vec<u8>>,
    pub outage: RefCell<Option<String>>,
    pub searched: Cell<bool>,
    /// Suppresses `console` output while a config is checked.
    pub silent: Cell<bool>,
}

impl Host {
    pub fn new(parent: Arc<Parent>) -> Self {
        let (namespace, outage, searched, silent) = Default::default();
        Self { parent, namespace, outage, searched, silent }
    }

    pub fn set_namespace(&self, namespace: &[u8]) {
        namespace.clone_into(&mut self.namespace.borrow_mut());
    }
}

pub fn install<'js>(ctx: &Ctx<'js>, realm: &Rc<Realm>, host: &Rc<Host>) -> Result<()> {
    let native = Object::new(ctx.clone())?;
    let own = host.clone();
    let log = move |line: String| {
        if !own.silent.get() {
            let _ = own.parent.send(Reply::Log(line.chars().take(MAX_LOG_CHARS).collect()));
        }
    };
    native.set("log", Function::new(ctx.clone(), log)?)?;

    let own = realm.clone();
    let binary = move |ctx: Ctx<'js>, value: Value<'js>| match own
        .scalar(&value)
        .filter(|scalar| scalar.as_binary().is_some())
    {
        Some(binary) => opgate_event::text(binary).into_js(&ctx),
        None => Ok(Value::new_null(ctx)),
    };
    native.set("binary", Function::new(ctx.clone(), binary)?)?;

    let own = realm.clone();
    let parse = move |ctx: Ctx<'js>, is_id: bool, text: Option<String>| {
        let holder = parse_scalar(is_id, text).map_err(|why| Exception::throw_type(&ctx, why))?;
        own.document(&ctx, holder.into_bytes())
    };
    native.set("parse", Function::new(ctx.clone(), parse)?)?;

    let (realm, host) = (realm.clone(), host.clone());
    native.set("search", Function::new(ctx.clone(), move |request: Value<'js>| find(&request, &realm, &host))?)?;
    let underscore = |ctx: Ctx<'js>| ctx.eval::<Value<'js>, _>(include_str!("underscore.js"));
    native.set("underscore", Function::new(ctx.clone(), underscore)?)?;

    ctx.eval::<Function, _>(include_str!("globals.js"))?.call((native,))
}

/// `{value: …}` with an ObjectId or a decimal. An ObjectId without a text is a new one.
fn parse_scalar(is_id: bool, text: Option<String>) -> std::result::Result<RawDocumentBuf, &'static str> {
    let value = match text {
        Some(text) if is_id => RawBson::ObjectId(text.parse().map_err(|_| "an ObjectId is 24 hex digits")?),
        Some(text) => RawBson::Decimal128(text.parse().map_err(|_| "a decimal is a number of up to 34 digits")?),
        None => RawBson::ObjectId(ObjectId::new()),
    };
    Ok(rawdoc! {"value": value})
}

fn find<'js>(request: &Value<'js>, realm: &Rc<Realm>, host: &Host) -> Result<Array<'js>> {
    let ctx = request.ctx();
    let fail = |message: &str| Exception::throw_message(ctx, message);
    host.searched.set(true);
    if host.outage.borrow().is_some() || realm.meter.breach().is_some() {
        return Err(fail("the call has already failed"));
    }
    let request = realm.query(request)?;
    let namespace = String::from_utf8_lossy(&host.namespace.borrow()).into_owned();
    let search = search::parse(&request, &namespace, realm.meter.room()).map_err(|why| fail(&why))?;
    let result = host.parent.send(Reply::Search(search)).and_then(|()| host.parent.receive());
    let SearchResult { documents, error } = result?;
    match wire::unpack_error(error.as_deref())? {
        Some(FindError::Outage(cause)) => {
            host.outage.replace(Some(cause));
            return Err(fail("MongoDB cannot be read"));
        }
        Some(FindError::Refused(cause)) => return Err(fail(&cause)),
        Some(FindError::TooLarge) => {
            return Err(fail("the documents found do not fit in `max_memory`; use `limit` or `select`"));
        }
        None => {}
    }
    let found = Array::new(ctx.clone())?;
    for (at, document) in documents.iter().enumerate() {
        found.set(at, realm.document(ctx, document.to_vec())?)?;
    }
    Ok(found)
}
