//! The `plugin` step.

use crate::component::*;

pub(super) static KEYS: Section = Section {
    name: "plugin",
    about: "Sends batches to a server that implements `opgate.v1.Plugin`.",
    keys: &[
        required("url", Text, "The server, such as `http://localhost:50051`."),
        preset("timeout", Shape::Duration, "30s", "For one batch."),
        TLS,
    ],
};

#[derive(Clone, Debug, PartialEq)]
pub struct Plugin {
    pub url: EnvString,
    /// For one batch.
    pub timeout: Duration,
    pub tls: Tls,
}

impl StepType for Plugin {
    fn read(fields: &Fields, _: &[Step]) -> Option<Self> {
        let (url, timeout) = (fields.read("url", request::url), fields.read("timeout", Field::duration));
        Some(Plugin { tls: request::tls(fields)?, url: url?, timeout: timeout? })
    }

    fn rescan_key(&self) -> Option<Vec<String>> {
        Some(Vec::new())
    }

    fn shapes_documents(&self) -> bool {
        true
    }

    fn may_relocate(&self) -> bool {
        true
    }

    fn sends_payload(&self) -> bool {
        true
    }

    fn may_have_effects(&self) -> bool {
        true
    }

    fn server(&self) -> Option<Server<'_>> {
        Some(Server::Grpc(&self.url))
    }
}
