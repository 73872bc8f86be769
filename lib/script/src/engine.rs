//! One script loaded into one QuickJS runtime, and the engines that a thread keeps.

use std::{
    rc::Rc,
    sync::{Arc, Weak},
    time::{Duration, Instant},
    vec,
};

use opgate_event::Payload;
use rquickjs::{Coerced, Context, Ctx, Function, Persistent, Runtime, Value};

use crate::{
    Call, ScriptError, forms,
    helpers::{self, Access, Host},
    meter::{Heap, Meter},
    script::Source,
    values::Realm,
};

/// After this long a batch goes to the back of the queue, so that a slow script does not starve other routes.
const TURN: Duration = Duration::from_millis(50);
const MAX_STACK: usize = 1 << 20;
const MAX_MESSAGE_CHARS: usize = 500;

/// A type that a script's result can be converted to.
pub trait Answer: Sized + Send + 'static {
    fn of<'js>(value: Value<'js>, call: &Call, realm: &Realm) -> rquickjs::Result<Self>;
}

impl Answer for bool {
    fn of<'js>(value: Value<'js>, _: &Call, _: &Realm) -> rquickjs::Result<Self> {
        Ok(value.get::<Coerced<bool>>()?.0)
    }
}

impl Answer for Payload {
    fn of<'js>(value: Value<'js>, call: &Call, realm: &Realm) -> rquickjs::Result<Self> {
        realm.payload(&value, call.original())
    }
}

#[derive(Default)]
pub struct Engines(Vec<(Weak<Source>, Engine)>);

impl Engines {
    /// Runs at least one call, and more until `TURN` has passed.
    pub fn take_turn<A: Answer>(
        &mut self,
        source: &Arc<Source>,
        access: Option<Access>,
        calls: &mut vec::IntoIter<Call>,
        answers: &mut Vec<Result<A, ScriptError>>,
    ) {
        self.0.retain(|(source, _)| source.strong_count() > 0);
        let kept = self.0.iter().position(|(other, _)| other.as_ptr() == Arc::as_ptr(source));
        let mut engine = kept.map_or_else(|| Engine::new(source), |index| self.0.swap_remove(index).1);
        engine.host.access.replace(access);
        let began = Instant::now();
        let mut now = began;
        while now < began + TURN
            && let Some(call) = calls.next()
        {
            let answer = engine.call(source, &call, now);
            let spoiled = answer.as_ref().err().filter(|error| error.spoils_engine() || engine.function.is_none());
            let spoiled = spoiled.cloned();
            answers.push(answer);
            if let Some(error) = spoiled {
                // Each later call would only wait for the same time-out.
                if error.is_outage() {
                    answers.extend(calls.map(|_| Err(error.clone())));
                }
                return;
            }
            now = Instant::now();
        }
        engine.host.access.take();
        self.0.push((Arc::downgrade(source), engine));
    }
}

/// Loads the script to check it. There is no MongoDB here, so a script whose top level queries it always passes.
pub fn check(source: &Source) -> Result<(), ScriptError> {
    let mut engine = Engine::new(source);
    engine.host.silent.set(true);
    engine.load(source).or_else(|error| if engine.host.searched.get() { Ok(()) } else { Err(error) })
}

struct Engine {
    /// Declared first, because it must be freed before its context.
    function: Option<Persistent<Function<'static>>>,
    context: Context,
    realm: Rc<Realm>,
    host: Rc<Host>,
    /// Run the garbage collector above this memory use. QuickJS's own trigger does not count the documents' bytes.
    collect_at: usize,
}

impl Engine {
    fn new(source: &Source) -> Self {
        const SET_UP: &str = "an engine is set up without limits, from fixed source";
        let meter = Rc::new(Meter::new(source.limits));
        let runtime = Runtime::new_with_alloc(Heap(meter.clone())).expect(SET_UP);
        runtime.set_max_stack_size(MAX_STACK);
        let context = Context::full(&runtime).expect(SET_UP);
        let host = Rc::new(Host::default());
        let realm = context.with(|ctx| {
            let realm = Realm::install(&ctx, meter.clone()).expect(SET_UP);
            helpers::install(&ctx, &realm, &host).expect(SET_UP);
            realm
        });
        runtime.set_interrupt_handler(Some(Box::new(move || meter.breach().is_some())));
        Self { function: None, context, realm, host, collect_at: source.limits.max_memory / 4 }
    }

    fn load(&mut self, source: &Source) -> Result<(), ScriptError> {
        let function = self.within_limits(Instant::now(), |ctx| {
            Ok(forms::function(ctx, &source.text)?.map(|function| Persistent::save(ctx, function)))
        })?;
        self.function = Some(function.ok_or(ScriptError::NoFunction)?);
        Ok(())
    }

    fn call<A: Answer>(&mut self, source: &Source, call: &Call, mut now: Instant) -> Result<A, ScriptError> {
        self.host.namespace.replace(call.namespace().clone());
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
            let mut value = call.apply(&function.restore(ctx)?, &self.realm)?;
            if let Some(promise) = value.as_promise() {
                value = promise.finish()?;
            }
            (!value.is_undefined()).then(|| A::of(value, call, &self.realm)).transpose()
        })?;
        answer.ok_or(ScriptError::Undefined)
    }

    /// An outage or an exceeded limit decides the result, even if the script caught the exception.
    fn within_limits<T>(&self, now: Instant, work: impl FnOnce(&Ctx) -> rquickjs::Result<T>) -> Result<T, ScriptError> {
        let meter = &self.realm.meter;
        meter.begin_call(now);
        let result = self.context.with(|ctx| {
            let result = work(&ctx).map_err(|error| thrown(&ctx, error));
            // Promises that nothing waits for belong to this call too. Their failures change nothing.
            while meter.breach().is_none() && ctx.drain_jobs().is_err() {}
            result
        });
        meter.disarm();
        self.host.outage.take().map(ScriptError::Outage).or_else(|| meter.breach()).map_or(result, Err)
    }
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
