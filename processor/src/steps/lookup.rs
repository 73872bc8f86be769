//! `lookup` and `full_document`, which each make one query for a batch and collection.

use std::{collections::BTreeMap, sync::Arc};

use opgate_config::{FullDocument, Lookup, Route};
use opgate_event::{Doc, DocBuilder, Event, Op, Value, apply_changes, overlay};
use opgate_mongo::document_key;
use opgate_script::{FindError, Finder};

use super::{
    index::{self, Index},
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

impl Runtime for Lookup {
    fn applies_to(&self, _: &Route, event: &Event) -> bool {
        event.document.is_some()
    }

    fn run<'a>(&'a self, step: &'a str, finder: &'a Arc<dyn Finder>, slots: Vec<&'a mut Slot>) -> Running<'a> {
        Box::pin(lookup(step, self, finder, slots))
    }
}

async fn full_document(step: &str, finder: &Arc<dyn Finder>, slots: Vec<&mut Slot>) {
    let collection = |event: &Event| (event.namespace.db.clone(), event.namespace.collection.clone());
    for ((db, collection), mut slots) in grouped(slots, collection) {
        let ids = slots.iter().filter_map(|slot| slot.event.document_id()).collect();
        let found = match index::fetch(finder, (&db, &collection), "_id", ids).await {
            Ok(found) => found,
            Err(error) => {
                batch::fail(&mut slots, &batch::search_failure(step, &error));
                continue;
            }
        };
        let by_id = Index::new(&found, "_id");
        for Slot { event, .. } in slots {
            // Two shards may hold the same `_id`.
            let indexes = event.document_id().into_iter().flat_map(|id| by_id.find(id));
            let with_id: Vec<Doc> = indexes.map(|at| found[at].clone()).collect();
            let stored =
                event.key.as_ref().and_then(|key| document_key::select(&with_id, key, event.changes.as_deref()));
            // Like the source, apply the update's changes, so that they show even if they were overwritten since.
            event.document =
                stored.map(|stored| event.changes.as_ref().map_or_else(|| stored.clone(), |new| overlay(stored, new)));
        }
    }
}

async fn lookup(step: &str, options: &Lookup, finder: &Arc<dyn Finder>, slots: Vec<&mut Slot>) {
    let database = |event: &Event| options.db.as_ref().unwrap_or(&event.namespace.db).clone();
    for (db, mut slots) in grouped(slots, database) {
        let documents: Vec<_> = slots.iter().filter_map(|slot| slot.event.document.clone()).collect();
        match join(options, finder, &db, &documents).await {
            Ok(joined) => slots.into_iter().zip(joined).for_each(|(slot, joined)| slot.event.document = Some(joined)),
            Err(error) => batch::fail(&mut slots, &batch::search_failure(step, &error)),
        }
    }
}

async fn join(options: &Lookup, finder: &Arc<dyn Finder>, db: &str, documents: &[Doc]) -> Result<Vec<Doc>, FindError> {
    let local = |document| {
        let mut values = Vec::new();
        index::values_at(Doc::value(document), &options.local_field, &mut values);
        values
    };
    let mut wanted: Vec<_> = documents.iter().map(local).collect();
    let other_forms = |values: &Vec<Value>| values.iter().filter_map(|value| value.other_id_form()).collect();
    let other_forms: Vec<Vec<Doc>> = wanted.iter().map(other_forms).collect();
    for (values, forms) in wanted.iter_mut().zip(&other_forms) {
        values.extend(forms.iter().filter_map(|form| form.value().get("_id")));
    }
    let found = index::fetch(finder, (db, &options.collection), &options.foreign_field, wanted.concat()).await?;
    let by_value = Index::new(&found, &options.foreign_field);
    // Many events can share one large match, so what is built is bounded as well as what is fetched.
    let mut room = index::MAX_BYTES;
    let attach = |((document, values), forms): ((&Doc, &Vec<Value>), &Vec<Doc>)| {
        let (exact, others) = values.split_at(values.len() - forms.len());
        let mut matches: Vec<_> = exact.iter().flat_map(|value| by_value.find(*value)).collect();
        if options.many || matches.is_empty() {
            matches.extend(others.iter().flat_map(|value| by_value.find(*value)));
        }
        matches.sort_unstable();
        matches.dedup();
        matches.truncate(if options.many { usize::MAX } else { 1 });
        room =
            room.checked_sub(matches.iter().map(|&at| found[at].as_bytes().len()).sum()).ok_or(FindError::TooLarge)?;
        let mut matches = matches.iter().map(|&at| found[at].value());
        let mut changes = DocBuilder::new();
        changes.document("updated", |updated| match options.many {
            true => updated.array(&options.into, matches),
            false => updated.push(&options.into, matches.next().unwrap_or(Value::NULL)),
        });
        Ok(apply_changes(document, &changes.finish()))
    };
    documents.iter().zip(&wanted).zip(&other_forms).map(attach).collect()
}

fn grouped<K: Ord>(slots: Vec<&mut Slot>, key: impl Fn(&Event) -> K) -> BTreeMap<K, Vec<&mut Slot>> {
    let mut groups = BTreeMap::<_, Vec<_>>::new();
    for slot in slots {
        groups.entry(key(&slot.event)).or_default().push(slot);
    }
    groups
}
