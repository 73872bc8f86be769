//! Writes many documents in few requests, with a result for each.

use opgate_bus::Failure;
use opgate_event::json;
use reqwest::Method;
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
pub struct Bulk {
    requests: Vec<Request>,
}

#[derive(Default)]
struct Request {
    lines: Vec<u8>,
    actions: usize,
}

#[derive(Clone, Copy)]
pub enum Version<'v> {
    /// The write is applied unless the index holds a higher version.
    AtLeast(u64),
    /// A step chose the number and its `version_type`.
    Chosen(i64, &'v str),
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
    items: Vec<Action>,
}

#[derive(Deserialize)]
#[serde(rename_all = "lowercase")]
enum Action {
    Index(Status),
    Create(Status),
    Delete(Status),
}

#[derive(Deserialize)]
struct Status {
    status: u16,
    error: Option<ServerError>,
}

impl Bulk {
    /// `suffix` is added to the index's name.
    pub fn put(&mut self, put: &Put, suffix: &str, version: Version<'_>) {
        let lines = self.action("index", &put.address, suffix, version, put.body.len());
        if let Some(pipeline) = &put.pipeline {
            field(lines, "pipeline", pipeline);
        }
        lines.extend_from_slice(b"}}\n");
        lines.extend_from_slice(&put.body);
        lines.push(b'\n');
    }

    pub fn delete(&mut self, address: &Address, suffix: &str, version: u64) {
        self.action("delete", address, suffix, Version::AtLeast(version), 0).extend_from_slice(b"}}\n");
    }

    /// Writes an action line up to its closing braces.
    fn action(
        &mut self,
        name: &str,
        address: &Address,
        suffix: &str,
        version: Version<'_>,
        more: usize,
    ) -> &mut Vec<u8> {
        if self.requests.last().is_none_or(|last| last.lines.len() + more > REQUEST_BYTES) {
            self.requests.push(Request::default());
        }
        let Request { lines, actions } = self.requests.last_mut().expect("one was just added");
        *actions += 1;
        for piece in ["{\"", name, "\":{\"_id\":"] {
            lines.extend_from_slice(piece.as_bytes());
        }
        json::string(lines, &address.id);
        match suffix {
            "" => field(lines, "_index", &address.index),
            suffix => field(lines, "_index", &[&address.index, suffix].concat()),
        }
        if let Some(routing) = &address.routing {
            field(lines, "routing", routing);
        }
        let (number, kind) = match version {
            Version::AtLeast(number) => (i128::from(number), "external_gte"),
            Version::Chosen(number, kind) => (i128::from(number), kind),
        };
        if kind != "internal" {
            lines.extend_from_slice(b",\"version\":");
            lines.extend_from_slice(itoa::Buffer::new().format(number).as_bytes());
            field(lines, "version_type", kind);
        }
        lines
    }

    /// Returns one item for each action. If a request fails, later ones are not sent and fail too, to keep the order.
    pub async fn send(self, cluster: &Cluster) -> Vec<Item> {
        let total = self.requests.iter().map(|request| request.actions).sum();
        let mut items = Vec::with_capacity(total);
        for request in self.requests {
            match request.send(cluster).await {
                Ok(answer) => items.extend(answer.items.into_iter().map(classify)),
                Err(failure) => {
                    items.resize(total, Item::Failed(failure));
                    break;
                }
            }
        }
        items
    }
}

impl Request {
    async fn send(self, cluster: &Cluster) -> Result<Answer, Failure> {
        let query = "filter_path=error,items.*.status,items.*.error.type,items.*.error.reason";
        let body = Some(("application/x-ndjson", self.lines.into()));
        let reply = cluster.send(Method::POST, &["_bulk"], query, body).await?;
        if reply.status != 200 {
            return Err(refusal::of_bulk(&reply));
        }
        Some(reply.parse::<Answer>()?).filter(|answer| answer.items.len() == self.actions).ok_or_else(not_a_cluster)
    }
}

fn classify(action: Action) -> Item {
    match action {
        Action::Delete(Status { status: 404, .. }) => Item::Applied,
        Action::Index(result) | Action::Create(result) | Action::Delete(result) => match result {
            Status { status: 200..300, .. } => Item::Applied,
            Status { status: 409, error } => Item::Outdated(error.and_then(|e| e.current_version()).unwrap_or(0)),
            Status { status, error } => Item::Failed(refusal::of_item(status, &error.unwrap_or_default())),
        },
    }
}

fn field(line: &mut Vec<u8>, name: &str, value: &str) {
    for piece in [",\"", name, "\":"] {
        line.extend_from_slice(piece.as_bytes());
    }
    json::string(line, value);
}
