//! The transitions of a tail with `--when`. It needs no scan: a document's first change is compared with a snapshot.

use std::collections::HashMap;

use opgate_config::Source;
use opgate_event::{Event, Namespace, Op, Selection, Transition, Undecided, Verdict};
use opgate_mongo::{EarlierStates, Error, Mongo, read_stages};
use tonic::Status;

/// Past this many documents all are forgotten, and read again at their next change.
const MOST_REMEMBERED: usize = 200_000;

pub(super) struct Members {
    pub when: Vec<Transition>,
    /// Its `pipeline` shapes the documents.
    pub source: Option<Source>,
    /// Whether each document matches, by its hash.
    known: HashMap<u64, bool>,
}

impl Members {
    /// None if there are no names.
    pub fn new(names: &[String]) -> Result<Option<Self>, Status> {
        let when: Option<Vec<_>> = names.iter().map(|name| Transition::named(name)).collect();
        let when = when.ok_or_else(|| Status::invalid_argument("invalid --when: choose from enter, stay and leave"))?;
        Ok((!when.is_empty()).then(|| Self { when, source: None, known: HashMap::new() }))
    }

    /// Call it before each batch. Returns the number of documents whose earlier state MongoDB no longer has.
    pub async fn prepare(&mut self, mongo: &Mongo, selection: &Selection, changes: &[Event]) -> Result<usize, Error> {
        if self.known.len() > MOST_REMEMBERED || changes.iter().any(|event| matches!(event.op, Op::Drop | Op::Rename)) {
            self.known.clear();
        }
        let mut unknown = 0;
        for mut states in EarlierStates::of(changes, |event| !self.known.contains_key(&event.document_hash())) {
            let Namespace { db, collection, .. } = &**states.namespace;
            let stages = match &self.source {
                Some(source) => read_stages(source, db, collection).await?,
                None => Vec::new(),
            };
            let collection = mongo.collection(db, collection).through(stages);
            while let Some(found) = states.next(&collection).await? {
                for (change, document) in found {
                    unknown += usize::from(document.is_none());
                    let earlier = Event { op: Op::Read, document, changes: None, ..change.clone() };
                    self.known.insert(change.document_hash(), selection.judge(&earlier) == Verdict::Selected);
                }
            }
        }
        Ok(unknown)
    }

    /// The transition of a document's change. An error means that the query cannot decide it.
    pub fn transition(&mut self, selection: &Selection, event: &Event) -> Result<Option<Transition>, Undecided> {
        let is_member = self.known.entry(event.document_hash()).or_default();
        let was_member = *is_member && event.op != Op::Insert;
        *is_member = match selection.judge(event) {
            _ if event.op == Op::Delete => false,
            _ if selection.is_unaffected_by(event) => was_member,
            Verdict::Undecided(reason) => return Err(reason),
            verdict => verdict == Verdict::Selected,
        };
        Ok(Transition::between(was_member, *is_member))
    }
}
