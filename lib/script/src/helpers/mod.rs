//! The globals that a script gets: `console`, `stringFromBinData`, the find helpers and `_`.

mod hex;
mod search;

use std::{
    cell::{Cell, RefCell},
    rc::Rc,
    sync::Arc,
};

use opgate_event::Namespace;
use rquickjs::{Array, Ctx, Exception, Function, IntoJs, Object, Result, Value};
use tokio::runtime::Handle;

use crate::{FindError, Finder, values::Realm};

const MAX_LOG_CHARS: usize = 8192;

/// A finder, and the runtime that its futures need.
pub type Access = (Arc<dyn Finder>, Handle);

/// State that the helpers share with their engine.
#[derive(Default)]
pub struct Host {
    pub access: RefCell<Option<Access>>,
    /// The namespace of the current call.
    pub namespace: RefCell<Arc<Namespace>>,
    pub outage: RefCell<Option<String>>,
    pub searched: Cell<bool>,
    /// Suppresses `console` output while a config is checked.
    pub silent: Cell<bool>,
}

pub fn install<'js>(ctx: &Ctx<'js>, realm: &Rc<Realm>, host: &Rc<Host>) -> Result<()> {
    let native = Object::new(ctx.clone())?;
    let own = host.clone();
    let log = move |line: String| {
        if !own.silent.get() {
            tracing::info!("console: {}", line.chars().take(MAX_LOG_CHARS).collect::<String>());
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

    let (realm, host) = (realm.clone(), host.clone());
    native.set("search", Function::new(ctx.clone(), move |request: Value<'js>| find(&request, &realm, &host))?)?;
    let underscore = |ctx: Ctx<'js>| ctx.eval::<Value<'js>, _>(include_str!("underscore.js"));
    native.set("underscore", Function::new(ctx.clone(), underscore)?)?;

    ctx.eval::<Function, _>(include_str!("globals.js"))?.call((native,))
}

fn find<'js>(request: &Value<'js>, realm: &Rc<Realm>, host: &Host) -> Result<Array<'js>> {
    let ctx = request.ctx();
    let fail = |message: &str| Exception::throw_message(ctx, message);
    host.searched.set(true);
    if host.outage.borrow().is_some() || realm.meter.breach().is_some() {
        return Err(fail("the call has already failed"));
    }
    let request = realm.query(request)?;
    let search = search::parse(&request, &host.namespace.borrow(), realm.meter.room()).map_err(|why| fail(&why))?;
    let (finder, tokio) = host.access.borrow().clone().ok_or_else(|| fail("there is no MongoDB to search here"))?;
    let documents = tokio.block_on(finder.aggregate(search)).map_err(|error| match error {
        FindError::Outage(cause) => {
            host.outage.replace(Some(cause));
            fail("MongoDB cannot be read")
        }
        FindError::Refused(cause) => fail(&cause),
        FindError::TooLarge => fail("the documents found do not fit in `max_memory`; use `limit` or `select`"),
    })?;
    let found = Array::new(ctx.clone())?;
    for (at, document) in documents.into_iter().enumerate() {
        found.set(at, realm.document(ctx, document.as_bytes().to_vec())?)?;
    }
    Ok(found)
}
