//! `transform`, `map` and `filter`.

use std::sync::Arc;

use opgate_bus::Failure;
use opgate_config::{Filter, Map, OnReject, Route, Transform};
use opgate_event::{Event, Payload, type_name};
use opgate_script::{Call, Finder, Script, ScriptError};

use super::{
    meta,
    runtime::{Running, Runtime},
};
use crate::batch::{self, Misuse, Slot};

impl Runtime for Transform {
    fn applies_to(&self, route: &Route, event: &Event) -> bool {
        // Mirrors ignore the payload of a removal, so a transform for them alone could only fail.
        !event.op.is_removal()
            || route.recipients(event).any(|sink| !route.sinks[sink].mirrors())
            || route.steps.iter().any(|step| step.sends_payload())
    }

    fn run<'a>(&'a self, step: &'a str, finder: &'a Arc<dyn Finder>, slots: Vec<&'a mut Slot>) -> Running<'a> {
        Box::pin(transform(step, self, finder, slots))
    }
}

impl Runtime for Map {
    fn applies_to(&self, _: &Route, event: &Event) -> bool {
        self.0.applies_to(event)
    }

    fn run<'a>(&'a self, step: &'a str, finder: &'a Arc<dyn Finder>, slots: Vec<&'a mut Slot>) -> Running<'a> {
        Box::pin(map(step, &self.0.script, finder, slots))
    }
}

impl Runtime for Filter {
    fn applies_to(&self, _: &Route, event: &Event) -> bool {
        self.0.applies_to(event)
    }

    fn run<'a>(&'a self, step: &'a str, finder: &'a Arc<dyn Finder>, slots: Vec<&'a mut Slot>) -> Running<'a> {
        Box::pin(filter(step, self, finder, slots))
    }
}

async fn transform(step: &str, options: &Transform, finder: &Arc<dyn Finder>, slots: Vec<&mut Slot>) {
    let answers = options.script.evaluate(calls(&slots, Call::event), Some(finder)).await;
    settle(step, slots, answers, |event, payload| {
        match (payload.get().is_null(), options.ignore_null) {
            (false, _) => event.payload = Some(payload),
            (true, true) => event.excluded = true,
            (true, false) => {
                return Err(("the script returned null".into(), "to skip such events, set `ignore_null: true`"));
            }
        }
        Ok(())
    });
}

async fn map(step: &str, script: &Script, finder: &Arc<dyn Finder>, slots: Vec<&mut Slot>) {
    let answers = script.evaluate(calls(&slots, Call::document), Some(finder)).await;
    settle(step, slots, answers, |event, payload: Payload| {
        let value = payload.get();
        match (value.as_document(), value.as_bool()) {
            (Some(document), _) => return meta::replace_document(event, payload.0.slice(document)),
            (_, Some(keep)) => event.excluded = !keep,
            _ if value.is_null() => event.excluded = true,
            _ => {
                let cause = format!("the script returned a value of type {}", type_name(value.kind()));
                return Err((cause, "return an object to replace the document, true to keep it, or false to drop it"));
            }
        }
        Ok(())
    });
}

async fn filter(step: &str, options: &Filter, finder: &Arc<dyn Finder>, slots: Vec<&mut Slot>) {
    let answers = options.0.script.test(calls(&slots, Call::document), Some(finder)).await;
    settle(step, slots, answers, |event, keep| {
        event.excluded = !keep;
        if !keep && options.1 == OnReject::Skip {
            event.location.get_or_insert_default().skip = true;
        }
        Ok(())
    });
}

fn calls(slots: &[&mut Slot], call: fn(&Event) -> Call) -> Vec<Call> {
    slots.iter().map(|slot| call(&slot.event)).collect()
}

fn settle<A>(
    step: &str,
    slots: Vec<&mut Slot>,
    answers: Vec<Result<A, ScriptError>>,
    apply: impl Fn(&mut Event, A) -> Result<(), Misuse>,
) {
    for (slot, answer) in slots.into_iter().zip(answers) {
        slot.failure = match answer.map(|answer| apply(&mut slot.event, answer)) {
            Ok(Ok(())) => None,
            Ok(Err((cause, fix))) => Some(Failure::DeadLetter(batch::step_fault(step, cause, fix))),
            Err(error) => Some(batch::script_failure(step, &error)),
        };
    }
}
