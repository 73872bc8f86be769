//! A MongoDB deployment and how it is read.

use bson::Document;
use opgate_script::Script;

use crate::EnvString;

#[derive(Clone, Debug, PartialEq)]
pub struct Source {
    pub name: String,
    /// The key of its stored state. See [`Plan::assign_ids`](super::Plan::assign_ids).
    pub id: String,
    pub uri: EnvString,
    pub read: Read,
    pub documents: Documents,
    pub before: bool,
    pub start: Start,
    pub on_history_lost: OnHistoryLost,
    pub pipeline: Option<Pipeline>,
    /// Free of cycles.
    pub relate: Vec<Relation>,
}

/// With `Oplog` there is no `before`, no `Documents::Exact` and no stream pipeline.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Read {
    ChangeStream,
    Oplog,
}

/// Where an update's document comes from.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Documents {
    Lookup,
    Exact,
    None,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Start {
    Now,
    Earliest,
    At(jiff::Timestamp),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum OnHistoryLost {
    Stop,
    Backfill,
}

/// Aggregation stages that MongoDB runs.
#[derive(Clone, Debug, PartialEq)]
pub enum Pipeline {
    Stages {
        stream: Vec<Document>,
        read: Vec<Document>,
    },
    /// `(ns, changeStream) => stages`
    Script(Script),
}

/// When `from` changes, the documents of `to` whose `to_field` equals its `from_field` are read again.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Relation {
    pub from: Collection,
    pub from_field: String,
    pub to: Collection,
    pub to_field: String,
    pub to_type: Option<FieldType>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum FieldType {
    String,
    Number,
}

/// One collection, with no wildcard.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Collection {
    pub db: String,
    pub collection: String,
}

impl Collection {
    pub fn is(&self, db: &str, collection: &str) -> bool {
        self.db == db && self.collection == collection
    }
}

impl std::fmt::Display for Collection {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{}.{}", self.db, self.collection)
    }
}
