//! Events on their way through a route's steps, and what can go wrong with one.

use std::collections::HashMap;

use opgate_bus::{Failure, Fault};
use opgate_event::Event;
use opgate_script::{FindError, ScriptError};

/// Why a step cannot use a result: the cause and the fix.
pub type Misuse = (String, &'static str);

pub struct Slot {
    /// A step excludes the event by setting its `excluded`.
    pub event: Event,
    pub failure: Option<Failure>,
}

/// Gives each slot the same failure.
pub fn fail(slots: &mut [&mut Slot], failure: &Failure) {
    for slot in slots {
        slot.failure = Some(failure.clone());
    }
}

/// An event that will be tried again holds back the later ones of its document, so that no step sees them first.
pub fn hold_back_followers(slots: &mut [Slot]) {
    let mut waiting = HashMap::new();
    for slot in slots {
        match &slot.failure {
            Some(failure) if !matches!(failure, Failure::DeadLetter(_)) => {
                waiting.entry(slot.event.document_hash()).or_insert_with(|| failure.clone());
            }
            None if !waiting.is_empty() => slot.failure = waiting.get(&slot.event.document_hash()).cloned(),
            _ => {}
        }
    }
}

/// `step` is the step's name in messages, such as "step 2 (map)".
pub fn step_fault(step: &str, cause: impl std::fmt::Display, fix: &str) -> Fault {
    Fault::new(format!("{step}: {cause}")).fix(fix)
}

pub fn script_failure(step: &str, error: &ScriptError) -> Failure {
    let fault = step_fault(step, error, error.fix());
    if error.is_outage() { Failure::Outage(fault) } else { Failure::DeadLetter(fault) }
}

pub fn search_failure(step: &str, error: &FindError) -> Failure {
    let fault = |fix| step_fault(step, error, fix);
    match error {
        FindError::Outage(_) => Failure::Outage(fault("check the source and its user's privileges")),
        FindError::Refused(_) => Failure::SplitBatch(fault("check the value that is looked up")),
        FindError::TooLarge => Failure::SplitBatch(fault("join on a field that fewer documents share")),
    }
}
