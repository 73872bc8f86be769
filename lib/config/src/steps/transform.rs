//! The `transform` step.

use crate::component::*;

pub(super) static KEYS: Section = Section {
    name: "transform",
    about: "Runs for every event. Later steps see its result as `event.payload`, and sinks send it.",
    keys: &[
        optional("script", Text, "`event => payload`"),
        FILE,
        preset("ignore_null", Flag, "false", "Null ends the chain, and is not a dead letter."),
        SCRIPT_TIMEOUT,
        MAX_MEMORY,
    ],
};

#[derive(Clone, Debug, PartialEq)]
pub struct Transform {
    pub script: Script,
    pub ignore_null: bool,
}

impl StepType for Transform {
    fn read(fields: &Fields, _: &[Step]) -> Option<Self> {
        let ignore_null = fields.read("ignore_null", Field::flag);
        Some(Self { script: fields.script()?, ignore_null: ignore_null? })
    }

    fn makes_payload(&self) -> bool {
        true
    }

    fn rescan_key(&self) -> Option<Vec<String>> {
        Some(vec![self.script.source().to_owned(), self.ignore_null.to_string()])
    }
}
