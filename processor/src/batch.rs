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
    /// The index in its batch of the event that it came from.
    input: usize,
    /// Set once it is replaced. Holds the new events until they get slots of their own.
    successors: Option<Vec<Event>>,
}

impl Slot {
    pub fn new(input: usize, event: Event) -> Self {
        Self { event, failure: None, input, successors: None }
    }

    pub fn input(&self) -> usize {
        self.input
    }

    /// The later steps and the sinks get these events, of which there may be none, in place of this one.
    pub fn replace_with(&mut self, events: Vec<Event>) {
        self.successors = Some(events);
    }

    pub fn is_replaced(&self) -> bool {
        self.successors.is_some()
    }
}

/// Gives the events that replace a slot their own slots. The old one stays only if it has failed, or has no successor.
pub fn expand(slots: &mut Vec<Slot>) {
    let count: usize = slots.iter().flat_map(|slot| &slot.successors).map(Vec::len).sum();
    if count == 0 {
        return;
    }
    let expanded = Vec::with_capacity(slots.len() + count);
    for mut slot in std::mem::replace(slots, expanded) {
        let (input, events) = (slot.input, slot.successors.as_mut().map(std::mem::take).unwrap_or_default());
        if events.is_empty() || slot.failure.is_some() {
            slots.push(slot);
        }
        slots.extend(events.into_iter().map(|event| Slot::new(input, event)));
    }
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
