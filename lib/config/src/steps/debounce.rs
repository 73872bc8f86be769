//! The `debounce` step.

use crate::component::*;

pub(super) static KEYS: Section = Section {
    name: "debounce",
    about: "Merges a document's changes, and sends one event once it is quiet. It must be the first step.",
    keys: &[
        required("period", Shape::Duration, "How long a document must have had no change."),
        optional("max_wait", Shape::Duration, "The longest wait from the first change. By default there is no limit."),
    ],
};

#[derive(Clone, Debug, PartialEq)]
pub struct Debounce {
    pub period: Duration,
    /// At least `period`.
    pub max_wait: Option<Duration>,
}

impl StepType for Debounce {
    fn read(fields: &Fields, earlier: &[Step]) -> Option<Self> {
        super::holding::check_is_first(fields, earlier);
        let (period, max_wait) = (fields.read("period", Field::duration), fields.optional("max_wait", Field::duration));
        let (period, max_wait) = (period?, max_wait?);
        if max_wait.is_some_and(|max_wait| max_wait < period) {
            return fields.given("max_wait")?.fail("`max_wait` is shorter than `period`", "make it at least as long");
        }
        Some(Self { period, max_wait })
    }
}
