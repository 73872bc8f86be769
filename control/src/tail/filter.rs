//! Which events a tail shows. It selects as a route's `query`, `ids`, `follow` and `when` do, with its state in memory.

use std::collections::{HashMap, HashSet};

use opgate_event::{Answer, Event, Namespace, Op, Query, Selection, Verdict};
use opgate_mongo::{Change, Error, Mongo};
use opgate_proto::v1::TailRequest;
use tonic::Status;

use super::members::Members;

const MOST_FOLLOWED: usize = 500_000;

pub(super) struct Filter {
    ops: Vec<Op>,
    selection: Selection,
    follows: bool,
    /// The hashes of documents, by collection.
    followed: HashMap<Namespace, HashSet<u64>>,
    count: usize,
    /// Set by `when`.
    pub members: Option<Members>,
    /// Warnings about the query.
    pub warnings: Vec<String>,
}

impl Filter {
    pub fn new(request: &TailRequest) -> Result<Self, Status> {
        let (query, warnings) = query(&request.query)?;
        let ids = crate::arguments::ids(&request.ids)?;
        let follows = request.follow && query.is_some();
        let selection = Selection::new(query, &ids, follows);
        let members = Members::new(&request.when)?;
        if request.follow && members.is_some() {
            return Err(Status::invalid_argument("--when cannot be given together with --follow"));
        }
        Ok(Self { ops: ops(&request.ops)?, selection, follows, followed: HashMap::new(), count: 0, members, warnings })
    }

    /// The ops that the tail shows, and those that change its state.
    pub fn needed_ops(&self) -> Vec<Op> {
        let changes_state = |op: &Op| match self.members {
            Some(_) => op.is_document() || op.is_removal(),
            None => self.follows && op.is_removal(),
        };
        Op::public().filter(|op| self.ops.contains(op) || changes_state(op)).collect()
    }

    /// Call it before each batch. Returns a warning, if it has one.
    pub async fn prepare(&mut self, mongo: &Mongo, changes: &[Change]) -> Result<Option<String>, Error> {
        let Some(members) = &mut self.members else { return Ok(None) };
        let events: Vec<_> = changes.iter().map(|change| change.event.clone()).collect();
        let unknown = members.prepare(mongo, &self.selection, &events).await?;
        Ok((unknown > 0).then(|| {
            format!("warning: MongoDB no longer has the earlier state of {unknown} documents, so their transitions may be wrong")
        }))
    }

    /// Whether to show the event, which also gets its transition. An inner error means that the query cannot decide it.
    pub fn admits(&mut self, event: &mut Event) -> Result<Answer, Status> {
        if let Some(members) = self.members.as_mut().filter(|_| event.op.is_document()) {
            return Ok(members.transition(&self.selection, event).map(|transition| {
                event.transition = transition;
                self.ops.contains(&event.op) && transition.is_some_and(|found| members.when.contains(&found))
            }));
        }
        let verdict = self.selection.judge(event);
        let followed = self.follows && self.follow(event, verdict == Verdict::Selected);
        if self.count > MOST_FOLLOWED {
            let message = format!("a tail follows up to {MOST_FOLLOWED} documents; narrow --query, or use a route");
            return Err(Status::resource_exhausted(message));
        }
        Ok(match verdict {
            _ if !self.ops.contains(&event.op) => Ok(false),
            _ if followed => Ok(true),
            Verdict::Selected | Verdict::NoDocument => Ok(true),
            Verdict::Excluded => Ok(false),
            Verdict::Undecided(reason) => Err(reason),
        })
    }

    /// True if the document was already being followed.
    fn follow(&mut self, event: &Event, matches: bool) -> bool {
        if matches!(event.op, Op::Drop | Op::Rename) {
            for gone in event.renamed_to().iter().chain([&*event.namespace]) {
                self.count -= self.followed.remove(gone).map_or(0, |documents| documents.len());
            }
        }
        if !event.op.is_document() {
            return false;
        }
        let hash = event.document_hash();
        let was = self.followed.get_mut(&*event.namespace).is_some_and(|documents| documents.remove(&hash));
        let is = (was || matches) && event.op != Op::Delete;
        if is {
            self.followed.entry(Namespace::clone(&event.namespace)).or_default().insert(hash);
        }
        self.count = self.count + usize::from(is) - usize::from(was);
        was
    }
}

fn ops(names: &[String]) -> Result<Vec<Op>, Status> {
    if names.iter().any(|name| name != "all" && Op::named(name).is_none()) {
        let known: Vec<_> = Op::public().map(Op::name).collect();
        return Err(Status::invalid_argument(format!("invalid --ops: choose from {} and all", known.join(", "))));
    }
    let is_wanted = |op: &Op| match names {
        [] => op.is_document() || op.is_removal(),
        _ => names.iter().any(|name| name == "all" || name == op.name()),
    };
    Ok(Op::public().filter(is_wanted).collect())
}

/// The query, unless the text is empty, and its warnings.
pub(super) fn query(text: &str) -> Result<(Option<Query>, Vec<String>), Status> {
    if text.trim().is_empty() {
        return Ok((None, Vec::new()));
    }
    let read = opgate_config::read_query("--query", text);
    let (query, warnings) = read.map_err(|problems| Status::invalid_argument(problems.to_string()))?;
    Ok((Some(query), warnings.lines()))
}
