//! Writes many documents in few requests, with a result for each.

use std::borrow::Cow;

use opgate_bus::Failure;
use opgate_event::json;
use opgate_http::Method;
use serde::Deserialize;

use super::{
    Cluster, not_a_cluster,
    refusal::{self, ServerError},
};
use crate::layout::{Address, Put};

/// A new request is started at this size, which is under the 10 MB limit of the smallest hosted clusters.
const REQUEST_BYTES: usize = 8 << 20;

/// Actions in order. Those on one document and shard are applied in that order.
#[derive(Default)]
pub struct Bulk<'a> {
    actions: Vec<Action<'a>>,
}

struct Action<'a> {
    address: Cow<'a, Address>,
    /// Added to the index's name.
    suffix: &'a str,
    /// None for a delete.
    put: Option<&'a Put>,
    version: Version<'a>,
}

#[derive(Clone, Copy)]
pub enum Version<'v> {
    /// The write is applied unless the index holds a higher version.
    AtLeast(u64),
    /// A step chose the number and its `version_type`.
    Chosen(i64, &'v str),
    /// The write is applied only if there is no copy.
    Absent,
    /// The write is applied only if the copy still has this sequence number and primary term.
    Unchanged(u64, u64),
}

#[derive(Clone, Debug)]
pub enum Item {
    /// Also a delete that found nothing.
    Applied,
    /// The index holds a higher version: this one, or 0 if it did not say.
    Outdated(u64),
    Failed(Failure),
}

#[derive(Deserialize)]
struct Answer {
    items: Vec<Answered>,
}

#[derive(Deserialize)]
#[serde(rename_all = "lowercase")]
enum Answered {
    Index(Status),
    Create(Status),
    Delete(Status),
}

#[derive(Deserialize)]
struct Status {
    status: u16,
    error: Option<ServerError>,
}

impl<'a> Bulk<'a> {
    /// `suffix` is added to the index's name.
    pub fn put(&mut self, put: &'a Put, suffix: &'a str, version: Version<'a>) {
        self.actions.push(Action { address: Cow::Borrowed(&put.address), suffix, put: Some(put), version });
    }

    pub fn delete(&mut self, address: &Address, suffix: &'a str, version: u64) {
        let (address, version) = (Cow::Owned(address.clone()), Version::AtLeast(version));
        self.actions.push(Action { address, suffix, put: None, version });
    }

    /// Returns one item for each action. If a request fails, later ones are not sent and fail too, to keep the order.
    pub async fn send(self, cluster: &Cluster) -> Vec<Item> {
        self.send_noting_copies(cluster).await.into_iter().map(|(item, _)| item).collect()
    }

    /// As [`Self::send`], and also tells for each write whether it met a copy.
    pub async fn send_noting_copies(mut self, cluster: &Cluster) -> Vec<(Item, bool)> {
        let count = self.actions.len();
        let causes = match self.resolve_aliases(cluster).await {
            Ok(causes) => causes,
            Err(failure) => return vec![(Item::Failed(failure), false); count],
        };
        let mut items = Vec::with_capacity(self.actions.len());
        while items.len() < self.actions.len() {
            match request(cluster, &self.actions[items.len()..]).await {
                Ok(answer) => items.extend(answer.items.into_iter().map(classify)),
                Err(failure) => items.resize(self.actions.len(), (Item::Failed(failure), false)),
            }
        }
        for (cause, item) in causes.into_iter().zip(items.split_off(count)) {
            if matches!(item.0, Item::Failed(_)) {
                items[cause] = item;
            }
        }
        items
    }

    /// Points each action on an alias at the backing index that holds its copy, or else at the write index. Appends a
    /// delete for each further copy, and returns the position of the action that each of those belongs to.
    async fn resolve_aliases(&mut self, cluster: &Cluster) -> Result<Vec<usize>, Failure> {
        let names = self.actions.iter().filter_map(Action::name).collect();
        let (count, mut causes) = (self.actions.len(), Vec::new());
        for (name, backing) in cluster.backings(names).await? {
            if backing.is_data_stream {
                continue;
            }
            let positions: Vec<_> = (0..count).filter(|at| self.actions[*at].name() == Some(&name)).collect();
            let addresses: Vec<_> = positions.iter().map(|at| &*self.actions[*at].address).collect();
            let copies = cluster.copies(&backing, &addresses, false).await?;
            for (position, copies) in positions.into_iter().zip(copies) {
                let action = &mut self.actions[position];
                let holder = copies.first().map(|copy| &copy.index).or(backing.write_index.as_ref());
                let Some(holder) = holder else { continue };
                let mut others: Vec<_> = copies.iter().skip(1).map(|copy| (&copy.index, copy.version)).collect();
                if let (None, Version::AtLeast(version)) = (action.put, action.version) {
                    others.iter_mut().for_each(|other| other.1 = version);
                    // A repeated older write would go to the write index, so that must know of the delete too.
                    others.extend(backing.write_index.iter().filter(|index| *index != holder).map(|i| (i, version)));
                }
                let address = backing.address_in(holder, &action.address);
                action.address = Cow::Owned(address.clone());
                for (index, version) in others {
                    self.delete(&backing.address_in(index, &address), "", version);
                    causes.push(position);
                }
            }
        }
        Ok(causes)
    }
}

impl Action<'_> {
    /// The name that may be an alias. An index that is being rebuilt never is.
    fn name(&self) -> Option<&str> {
        self.suffix.is_empty().then_some(&self.address.index)
    }

    fn write(&self, lines: &mut Vec<u8>) {
        lines.extend_from_slice(match (self.put, self.version) {
            (None, _) => br#"{"delete":{"_id":"#.as_slice(),
            (Some(_), Version::Absent) => br#"{"create":{"_id":"#,
            (Some(_), _) => br#"{"index":{"_id":"#,
        });
        json::string(lines, &self.address.id);
        match self.suffix {
            "" => field(lines, "_index", &self.address.index),
            suffix => field(lines, "_index", &[&self.address.index, suffix].concat()),
        }
        if let Some(routing) = &self.address.routing {
            field(lines, "routing", routing);
        }
        match self.version {
            Version::Chosen(_, "internal") | Version::Absent => {}
            Version::Unchanged(seq_no, primary_term) => {
                number(lines, "if_seq_no", seq_no);
                number(lines, "if_primary_term", primary_term);
            }
            Version::AtLeast(version) => {
                number(lines, "version", version);
                field(lines, "version_type", "external_gte");
            }
            Version::Chosen(version, kind) => {
                number(lines, "version", version);
                field(lines, "version_type", kind);
            }
        }
        if let Some(pipeline) = self.put.and_then(|put| put.pipeline.as_ref()) {
            field(lines, "pipeline", pipeline);
        }
        lines.extend_from_slice(b"}}\n");
        if let Some(put) = self.put {
            lines.extend_from_slice(&put.body);
            lines.push(b'\n');
        }
    }
}

/// Sends as many of the actions as fit in one request, and at least one.
async fn request(cluster: &Cluster, actions: &[Action<'_>]) -> Result<Answer, Failure> {
    let (mut lines, mut count) = (Vec::new(), 0);
    for action in actions {
        if count > 0 && lines.len() + action.put.map_or(0, |put| put.body.len()) > REQUEST_BYTES {
            break;
        }
        action.write(&mut lines);
        count += 1;
    }
    let query = "filter_path=error,items.*.status,items.*.error.type,items.*.error.reason,items.*.error.caused_by";
    let reply = cluster.send(Method::POST, &["_bulk"], query, Some(("application/x-ndjson", lines.into()))).await?;
    if reply.status != 200 {
        return Err(refusal::of_bulk(&reply));
    }
    Some(reply.parse::<Answer>()?).filter(|answer| answer.items.len() == count).ok_or_else(not_a_cluster)
}

fn classify(answered: Answered) -> (Item, bool) {
    let met_a_copy = matches!(answered, Answered::Index(Status { status: 200 | 409, .. }));
    let item = match answered {
        Answered::Delete(Status { status: 404, error })
            if error.as_ref().is_none_or(|error| error.kind == "index_not_found_exception") =>
        {
            Item::Applied
        }
        Answered::Index(result) | Answered::Create(result) | Answered::Delete(result) => match result {
            Status { status: 200..300, .. } => Item::Applied,
            Status { status: 409, error } => Item::Outdated(error.and_then(|e| e.current_version()).unwrap_or(0)),
            Status { status, error } => Item::Failed(refusal::of_item(status, &error.unwrap_or_default())),
        },
    };
    (item, met_a_copy)
}

fn key(line: &mut Vec<u8>, name: &str) {
    for piece in [",\"", name, "\":"] {
        line.extend_from_slice(piece.as_bytes());
    }
}

fn field(line: &mut Vec<u8>, name: &str, value: &str) {
    key(line, name);
    json::string(line, value);
}

fn number(line: &mut Vec<u8>, name: &str, value: impl itoa::Integer) {
    key(line, name);
    line.extend_from_slice(itoa::Buffer::new().format(value).as_bytes());
}
