//! `transform`, `map` and `filter`.

use std::sync::Arc;

use opgate_bus::Failure;
use opgate_event::{Event, Payload, type_name};
use opgate_script::{Call, Finder, Script, ScriptError};

use super::meta;
use crate::batch::{self, Misuse, Slot};

pub async fn transform(
    step: &str,
    script: &Script,
    ignore_null: bool,
    finder: &Arc<dyn Finder>,
    slots: Vec<&mut Slot>,
) {
    let answers = script.evaluate(calls(&slots, Call::event), Some(finder)).await;
    settle(step, slots, answers, |event, payload| {
        match (payload.get().is_null(), ignore_null) {
            (false, _) => event.payload = Some(payload),
            (true, true) => event.excluded = true,
            (true, false) => {
                return Err(("the script returned null".into(), "to skip such events, set `ignore_null: true`"));
            }
        }
        Ok(())
    });
}

pub async fn map(step: &str, script: &Script, finder: &Arc<dyn Finder>, slots: Vec<&mut Slot>) {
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

pub async fn filter(step: &str, script: &Script, finder: &Arc<dyn Finder>, slots: Vec<&mut Slot>) {
    let answers = script.test(calls(&slots, Call::document), Some(finder)).await;
    settle(step, slots, answers, |event, keep| {
        event.excluded = !keep;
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
