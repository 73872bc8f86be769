//! `lookup` and `full_document`, which each make one query for a batch and collection.

use std::{collections::BTreeMap, sync::Arc};

use opgate_config::{FullDocument, JoinStep, Route};
use opgate_event::{Doc, Event, Op, overlay};
use opgate_mongo::document_key;
use opgate_script::Finder;

use super::{
    index::{self, Index},
    join::Joiner,
    runtime::{Running, Runtime},
};
use crate::batch::{self, Slot};

impl Runtime for FullDocument {
    fn applies_to(&self, _: &Route, event: &Event) -> bool {
        event.op == Op::Update && event.document.is_none()
    }

    fn run<'a>(&'a self, step: &'a str, finder: &'a Arc<dyn Finder>, slots: Vec<&'a mut Slot>) -> Running<'a> {
        Box::pin(full_document(step, finder, slots))
    }
}

async fn full_document(step: &str, finder: &Arc<dyn Finder>, slots: Vec<&mut Slot>) {
    let collection = |event: &Event| (event.namespace.db.clone(), event.namespace.collection.clone());
    for ((db, collection), mut slots) in grouped(slots, collection) {
        let ids = slots.iter().filter_map(|slot| slot.event.document_id()).collect();
        let found = match index::fetch(finder, (&db, &collection), "_id", ids, Vec::new()).await {
            Ok(found) => found,
            Err(error) => {
                batch::fail(&mut slots, &batch::search_failure(step, &error));
                continue;
            }
        };
        let by_id = Index::new(&found, "_id");
        for Slot { event, .. } in slots {
            // Two shards may hold the same `_id`.
            let with_id: Vec<Doc> = by_id.find(event.document_id()).into_iter().map(|at| found[at].clone()).collect();
            let stored =
                event.key.as_ref().and_then(|key| document_key::select(&with_id, key, event.changes.as_deref()));
            // Like the source, apply the update's changes, so that they show even if they were overwritten since.
            event.document =
                stored.map(|stored| event.changes.as_ref().map_or_else(|| stored.clone(), |new| overlay(stored, new)));
        }
    }
}

pub async fn lookup(step: &str, options: &JoinStep, finder: &Arc<dyn Finder>, slots: Vec<&mut Slot>) {
    for (db, mut slots) in by_database(options, slots) {
        let documents: Vec<_> = slots.iter().filter_map(|slot| slot.event.document.clone()).collect();
        match (Joiner { options, finder, db: &db, with_ids: false }).join(&documents).await {
            Ok(results) => {
                for ((slot, document), joined) in slots.into_iter().zip(&documents).zip(results) {
                    slot.event.document = Some(joined.attach(options, document));
                }
            }
            Err(error) => batch::fail(&mut slots, &batch::search_failure(step, &error)),
        }
    }
}

/// By the database of the collection that they join.
pub fn by_database<'s>(options: &JoinStep, slots: Vec<&'s mut Slot>) -> BTreeMap<String, Vec<&'s mut Slot>> {
    grouped(slots, |event| options.lookup.db.as_ref().unwrap_or(&event.namespace.db).clone())
}

fn grouped<K: Ord>(slots: Vec<&mut Slot>, key: impl Fn(&Event) -> K) -> BTreeMap<K, Vec<&mut Slot>> {
    let mut groups = BTreeMap::<_, Vec<_>>::new();
    for slot in slots {
        groups.entry(key(&slot.event)).or_default().push(slot);
    }
    groups
}
