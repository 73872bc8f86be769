//! The `filter` step.

use crate::{NamespacePattern, component::*};

pub(super) static KEYS: Section = Section {
    name: "filter",
    about: "Runs for events that have a document.",
    keys: &[optional("script", Text, "`(doc, ns, updateDesc) => boolean`"), FILE, ONLY_FOR, SCRIPT_TIMEOUT, MAX_MEMORY],
};

#[derive(Clone, Debug, PartialEq)]
pub struct Filter {
    pub script: Script,
    /// Empty if the step applies to all namespaces.
    pub namespaces: Vec<NamespacePattern>,
}

impl StepType for Filter {
    fn read(fields: &Fields, _: &[Step]) -> Option<Self> {
        let namespaces = fields.several("namespace", Field::namespace);
        Some(Self { script: fields.script()?, namespaces: namespaces? })
    }

    fn rescan_key(&self) -> Option<Vec<String>> {
        Some(self.namespaces.iter().map(ToString::to_string).chain([self.script.source().to_owned()]).collect())
    }

    fn shapes_documents(&self) -> bool {
        true
    }
}
