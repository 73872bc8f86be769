//! What a change did to a document's membership of a route that has `when`.

use opgate_proto::bus::Transition as WireTransition;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Transition {
    Enter,
    Stay,
    Leave,
    /// The router deferred the event, so the reader of the route's queue must find its transition. Users see null.
    Pending,
}

impl Transition {
    /// Those that users can name, in the order of [`Self::NAMES`].
    pub const PUBLIC: [Self; 3] = [Self::Enter, Self::Stay, Self::Leave];
    pub const NAMES: [&str; 3] = ["enter", "stay", "leave"];

    pub fn named(name: &str) -> Option<Self> {
        Self::PUBLIC.into_iter().find(|transition| transition.name() == Some(name))
    }

    pub fn name(self) -> Option<&'static str> {
        Self::NAMES.get(self as usize).copied()
    }

    /// None if the document matched neither before nor after.
    pub fn between(matched: bool, matches: bool) -> Option<Self> {
        match (matched, matches) {
            (false, true) => Some(Self::Enter),
            (true, true) => Some(Self::Stay),
            (true, false) => Some(Self::Leave),
            (false, false) => None,
        }
    }

    pub fn to_wire(transition: Option<Self>) -> WireTransition {
        match transition {
            None => WireTransition::None,
            Some(Self::Enter) => WireTransition::Enter,
            Some(Self::Stay) => WireTransition::Stay,
            Some(Self::Leave) => WireTransition::Leave,
            Some(Self::Pending) => WireTransition::Pending,
        }
    }

    pub fn from_wire(wire: WireTransition) -> Option<Self> {
        match wire {
            WireTransition::None => None,
            WireTransition::Enter => Some(Self::Enter),
            WireTransition::Stay => Some(Self::Stay),
            WireTransition::Leave => Some(Self::Leave),
            WireTransition::Pending => Some(Self::Pending),
        }
    }
}
