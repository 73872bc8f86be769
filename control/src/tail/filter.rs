//! Which events a tail shows. It chooses as a route's `query`, `ids` and `follow` do, but remembers only in memory.

use std::collections::{HashMap, HashSet};

use bson::Bson;
use opgate_event::{Answer, Event, Namespace, Op, Query, Selection, Verdict};
use opgate_proto::v1::TailRequest;
use tonic::Status;

const MOST_FOLLOWED: usize = 500_000;

pub(super) struct Filter {
    ops: Vec<Op>,
    selection: Selection,
    follows: bool,
    /// The hashes of documents, by collection.
    followed: HashMap<Namespace, HashSet<u64>>,
    count: usize,
}

impl Filter {
    pub fn new(request: &TailRequest) -> Result<Self, Status> {
        let query = Some(request.query.trim()).filter(|text| !text.is_empty()).map(query).transpose()?;
        let ids = request.ids.iter().map(|text| meanings(text)).collect::<Result<Vec<_>, _>>()?.concat();
        let follows = request.follow && query.is_some();
        let selection = Selection::new(query, &ids, follows);
        Ok(Self { ops: ops(&request.ops)?, selection, follows, followed: HashMap::new(), count: 0 })
    }

    /// Those that it shows, and those that end a following.
    pub fn needed_ops(&self) -> Vec<Op> {
        Op::public().filter(|op| self.ops.contains(op) || (self.follows && op.is_removal())).collect()
    }

    /// Whether to show the event. An inner error means that the query has no answer for it.
    pub fn admits(&mut self, event: &Event) -> Result<Answer, Status> {
        let verdict = self.selection.judge(event);
        let followed = self.follows && self.follow(event, verdict == Verdict::Selected);
        if self.count > MOST_FOLLOWED {
            let message = format!("a tail follows up to {MOST_FOLLOWED} documents; narrow --query, or use a route");
            return Err(Status::resource_exhausted(message));
        }
        Ok(match verdict {
            _ if !self.ops.contains(&event.op) => Ok(false),
            _ if followed => Ok(true),
            Verdict::Selected | Verdict::Unjudged => Ok(true),
            Verdict::TurnedAway => Ok(false),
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

fn query(text: &str) -> Result<Query, Status> {
    let invalid = |cause: String| Status::invalid_argument(format!("invalid --query: {cause}"));
    let help = r#"write JSON, with quotes around each key, as in '{"total": {"$gt": 100}}'"#;
    let json = serde_json::from_str(text).map_err(|error| invalid(format!("{error}; {help}")))?;
    Query::from_json(json).map_err(|error| invalid(error.to_string()))
}

/// A shell cannot tell `42` from `"42"`, so it stands for both.
fn meanings(text: &str) -> Result<Vec<Bson>, Status> {
    let json = serde_json::from_str::<serde_json::Value>(text).map_err(|error| error.to_string());
    let value = json.and_then(|json| Bson::try_from(json).map_err(|error| error.to_string()));
    match value {
        Err(cause) if text.starts_with('{') => Err(Status::invalid_argument(format!(
            r#"invalid --id: {cause}; write Extended JSON, as in '{{"$numberLong": "42"}}'"#
        ))),
        value => Ok(value.into_iter().chain([text.into()]).collect()),
    }
}
