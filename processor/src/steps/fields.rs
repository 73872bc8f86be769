//! `fields`, which removes or hashes values in every part of an event.

use std::sync::Arc;

use hmac::{Hmac, KeyInit, Mac};
use opgate_bus::Fault;
use opgate_config::{EnvString, PrivateFields, Route};
use opgate_event::{Event, Mask, Value, text};
use opgate_script::Finder;
use sha2::Sha256;

use super::runtime::{Running, Runtime};
use crate::batch::Slot;

pub struct Masking {
    mask: Mask,
    mac: Option<Hmac<Sha256>>,
    options: PrivateFields,
}

impl Masking {
    /// With no server, as in `opgate test`, a key whose variable is not set is used as it is written.
    pub fn new(options: &PrivateFields, is_live: bool) -> Result<Self, Fault> {
        let mac = |key: &EnvString| {
            let key = match key.resolve() {
                Err(error) if is_live => return Err(Fault::new(error)),
                Ok(key) if is_live && key.is_empty() => {
                    return Err(Fault::new("the `key` of a `fields` step is empty").fix("give it a long random secret"));
                }
                resolved => resolved.unwrap_or_else(|_| key.written().to_owned()),
            };
            Ok(Hmac::new_from_slice(key.as_bytes()).expect("HMAC takes a key of any length"))
        };
        Ok(Self { mask: options.mask(), mac: options.key.as_ref().map(mac).transpose()?, options: options.clone() })
    }

    fn apply(&self, event: &mut Event) {
        let hash = |value: Value<'_>| {
            let sum = |mac: &Hmac<Sha256>| hex::encode(mac.clone().chain_update(text(value)).finalize().into_bytes());
            self.mac.as_ref().map(sum).unwrap_or_default()
        };
        // On a sharded collection, the key holds fields of the document.
        let key = event.key.as_mut().filter(|key| key.value().fields().nth(1).is_some());
        for document in [event.document.as_mut(), event.before.as_mut(), key].into_iter().flatten() {
            *document = self.mask.document(document, &hash);
        }
        event.changes = event.changes.as_ref().map(|changes| self.mask.changes(changes, &hash));
    }
}

impl Runtime for Masking {
    fn applies_to(&self, _: &Route, event: &Event) -> bool {
        event.op.is_document() && self.options.covers(&event.namespace.db, &event.namespace.collection)
    }

    /// An excluded event still goes to the mirrors' queues.
    fn takes_excluded(&self) -> bool {
        true
    }

    /// So does a failed delete, and a failed read of a verify.
    fn takes_failed(&self, _: &Event) -> bool {
        true
    }

    fn run<'a>(&'a self, _: &'a str, _: &'a Arc<dyn Finder>, slots: Vec<&'a mut Slot>) -> Running<'a> {
        Box::pin(async move { slots.into_iter().for_each(|slot| self.apply(&mut slot.event)) })
    }
}
