//! One script loaded into one QuickJS runtime.

use std::{rc::Rc, sync::Arc, time::Instant};

use bson::RawDocument;
use rquickjs::{Coerced, Context, Ctx, Function, Object, Persistent, Runtime, Value, function::This};

use super::{
    forms,
    helpers::{self, Host},
    meter::{Heap, Meter},
    parent::Parent,
    values::{Element, Realm},
};
use crate::{
    error::ScriptError,
    wire::{Answer, Arguments, Signature, Source, Wanted},
};

const MAX_STACK: usize = 1 << 20;
const MAX_MESSAGE_CHARS: usize = 500;

pub struct Engine {
    /// Declared first, because it must be freed before its context.
    function: Option<Persistent<Function<'static>>>,
    context: Context,
    realm: Rc<Realm>,
    host: Rc<Host>,
    /// Run the garbage collector above this memory use. QuickJS's own trigger does not count the documents' bytes.
    collect_at: usize,
}

impl Engine {
    pub fn new(source: &Source, parent: &Arc<Parent>) -> Self {
        const SET_UP: &str = "an engine is set up without limits, from fixed source";
        let meter = Rc::new(Meter::new(source.limits()));
        let runtime = Runtime::new_with_alloc(Heap(meter.clone())).expect(SET_UP);
        runtime.set_max_stack_size(MAX_STACK);
        let context = Context::full(&runtime).expect(SET_UP);
        let host = Rc::new(Host::new(parent.clone()));
        let realm = context.with(|ctx| {
            let realm = Realm::install(&ctx, meter.clone()).expect(SET_UP);
            helpers::install(&ctx, &realm, &host).expect(SET_UP);
            realm
        });
        runtime.set_interrupt_handler(Some(Box::new(move || meter.breach().is_some())));
        Self { function: None, context, realm, host, collect_at: source.limits().max_memory / 4 }
    }

    /// Loads the script to check it. There is no MongoDB then, so a script whose top level queries it always passes.
    pub fn check(mut self, source: &Source) -> Result<Answer, ScriptError> {
        self.host.silent.set(true);
        match self.load(source) {
            Err(error) if !self.host.searched.get() => Err(error),
            _ => Ok(Answer::default()),
        }
    }

    pub fn is_loaded(&self) -> bool {
        self.function.is_some()
    }

    fn load(&mut self, source: &Source) -> Result<(), ScriptError> {
        let function = self.within_limits(Instant::now(), |ctx| {
            Ok(forms::function(ctx, &source.text)?.map(|function| Persistent::save(ctx, function)))
        })?;
        self.function = Some(function.ok_or(ScriptError::NoFunction)?);
        Ok(())
    }

    pub fn call(
        &mut self,
        source: &Source,
        call: &Arguments,
        wanted: Wanted,
        mut now: Instant,
    ) -> Result<Answer, ScriptError> {
        self.host.set_namespace(&call.namespace);
        if self.function.is_none() {
            self.load(source)?;
            now = Instant::now();
        }
        let meter = &self.realm.meter;
        if meter.used() > self.collect_at {
            self.context.runtime().run_gc();
            self.collect_at = meter.used() + meter.room() / 4;
        }
        let function = self.function.clone().ok_or(ScriptError::NoFunction)?;
        let answer = self.within_limits(now, |ctx| {
            let mut value = apply(&function.restore(ctx)?, call, &self.realm)?;
            if let Some(promise) = value.as_promise() {
                value = promise.finish()?;
            }
            (!value.is_undefined()).then(|| convert(&value, call, wanted, &self.realm)).transpose()
        })?;
        answer.ok_or(ScriptError::Undefined)
    }

    /// An outage or an exceeded limit decides the result, even if the script caught the exception.
    fn within_limits<T>(&self, now: Instant, work: impl FnOnce(&Ctx) -> rquickjs::Result<T>) -> Result<T, ScriptError> {
        let meter = &self.realm.meter;
        meter.begin_call(now);
        let run = |ctx: Ctx| {
            let result = work(&ctx).map_err(|error| thrown(&ctx, error));
            // Promises that nothing waits for belong to this call too. Their failures change nothing.
            while meter.breach().is_none() && ctx.drain_jobs().is_err() {}
            result
        };
        let result = self.host.parent.timed(|| self.context.with(run));
        meter.disarm();
        self.host.outage.take().map(ScriptError::Outage).or_else(|| meter.breach()).map_or(result, Err)
    }
}

fn apply<'js>(function: &Function<'js>, call: &Arguments, realm: &Rc<Realm>) -> rquickjs::Result<Value<'js>> {
    let ctx = function.ctx();
    let document = |bytes: &[u8]| (!bytes.is_empty()).then(|| realm.document(ctx, bytes.to_vec())).transpose();
    let subject = document(&call.subject)?.unwrap_or_else(|| Value::new_null(ctx.clone()));
    let namespace = str::from_utf8(&call.namespace).unwrap_or_default();
    match call.signature() {
        Signature::Event => function.call((subject,)),
        Signature::Document => {
            let changes = match document(&call.changes)? {
                Some(changes) => changes,
                None => Object::new(ctx.clone())?.into_value(),
            };
            function.call((This(subject.clone()), subject, namespace, changes))
        }
        Signature::StreamPipeline => function.call((namespace, true)),
        Signature::ReadPipeline => function.call((namespace, false)),
    }
}

fn convert(value: &Value, call: &Arguments, wanted: Wanted, realm: &Realm) -> rquickjs::Result<Answer> {
    if wanted == Wanted::Truth {
        return Ok(Answer { truth: value.get::<Coerced<bool>>()?.0, ..Answer::default() });
    }
    if wanted == Wanted::Query {
        return Ok(Answer { value: realm.statement(value)?.0.into_bytes(), ..Answer::default() });
    }
    // The result is likely to be an edited copy of the document.
    let is_document = call.signature() == Signature::Document && !call.subject.is_empty();
    let original = is_document.then(|| RawDocument::from_bytes(&call.subject).ok()).flatten().map(Element::from);
    Ok(Answer { value: realm.payload(value, original)?.0.into_bytes(), ..Answer::default() })
}

fn thrown(ctx: &Ctx, error: rquickjs::Error) -> ScriptError {
    let (message, line) = match error {
        rquickjs::Error::Exception => {
            let value = ctx.catch();
            let line = value.as_exception().and_then(|error| forms::line(&error.stack()?));
            let message = value.get::<Coerced<String>>().map_or_else(|_| "a value".into(), |text| text.0);
            // Printing the value can throw in its turn.
            ctx.catch();
            (message.chars().take(MAX_MESSAGE_CHARS).collect(), line)
        }
        rquickjs::Error::WouldBlock => ("Error: its promise never settles".into(), None),
        other => (other.to_string(), None),
    };
    ScriptError::Threw { message, line }
}
