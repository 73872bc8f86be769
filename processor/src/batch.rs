//! Events on their way through a route's steps, and what can go wrong with one.

use std::collections::HashMap;

use opgate_bus::Fault;
use opgate_event::Event;
use opgate_script::{FindError, ScriptError};

pub struct Slot {
    /// A step turns it away by setting `excluded`.
    pub event: Event,
    pub failure: Option<Failure>,
}

#[derive(Clone, Debug)]
pub struct Failure {
    pub blame: Blame,
    pub fault: Fault,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Blame {
    /// Something that the step needs is down.
    Outage,
    /// Trying again will tell.
    Unknown,
    /// The size of the batch, or some event in it.
    Batch,
    /// This event, which becomes a dead letter.
    Event,
}

impl Slot {
    /// Whether the next step gets it.
    pub fn is_open(&self) -> bool {
        self.failure.is_none() && !self.event.excluded && !self.event.op.is_marker()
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
            Some(failure) if failure.blame != Blame::Event => {
                waiting.entry(slot.event.document_hash()).or_insert_with(|| failure.clone());
            }
            None if !waiting.is_empty() => slot.failure = waiting.get(&slot.event.document_hash()).cloned(),
            _ => {}
        }
    }
}

impl Failure {
    /// `step` says which, as in "step 2 (map)".
    pub(crate) fn new(blame: Blame, step: &str, cause: impl std::fmt::Display, fix: &str) -> Self {
        Self { blame, fault: Fault::new(format!("{step}: {cause}")).fix(fix) }
    }

    pub(crate) fn of_script(step: &str, error: &ScriptError) -> Self {
        Self::new(if error.is_outage() { Blame::Outage } else { Blame::Event }, step, error, error.fix())
    }

    pub(crate) fn of_search(step: &str, error: &FindError) -> Self {
        match error {
            FindError::Outage(_) => Self::new(Blame::Outage, step, error, "check the source and its user's privileges"),
            FindError::Refused(_) => Self::new(Blame::Batch, step, error, "check the value that is looked up"),
            FindError::TooLarge => Self::new(Blame::Batch, step, error, "join on a field that fewer documents share"),
        }
    }
}
