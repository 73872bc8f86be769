//! Classifies the server's errors, and describes them without quoting a document. Only a dead letter has the whole reason.

use std::{sync::Arc, time::Duration};

use bytes::Bytes;
use opgate_bus::{Failure, Fault};
use opgate_config::EnvString;
use serde::Deserialize;

pub struct Reply {
    pub status: u16,
    pub retry_after: Option<Duration>,
    pub body: Bytes,
    /// What the request held that an error in the reply may repeat.
    pub secrets: Arc<[EnvString]>,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default)]
pub struct ServerError {
    #[serde(rename = "type")]
    pub kind: String,
    pub reason: Option<String>,
    caused_by: Option<Box<ServerError>>,
}

/// Reasons with these prefixes name only fields and settings. Any other reason may quote a value.
const QUOTABLE: [&str; 8] = [
    "failed to parse field [",
    "object mapping for [",
    "mapping set to strict",
    "mapper [",
    "Limit of ",
    "pipeline with id [",
    "no write index is defined",
    "index [",
];

const GRANT: &str = "check `user` and `password`, `api_key` or `auth`, and their privileges on the index";

impl ServerError {
    fn reason(&self) -> &str {
        self.reason.as_deref().unwrap_or_default()
    }

    fn summary(&self) -> String {
        // Elasticsearch 8 begins with a position, such as `[1:6] `.
        let positioned = self.reason().strip_prefix('[').and_then(|reason| reason.split_once("] "));
        let reason = positioned.map_or(self.reason(), |(_, rest)| rest);
        let before_values = [" in document with id", ". Preview", " with value"].into_iter();
        let reason = before_values.fold(reason, |reason, mark| reason.split(mark).next().unwrap_or_default());
        if QUOTABLE.iter().any(|start| reason.starts_with(start)) {
            format!("{}: {reason:.300}", self.kind)
        } else {
            self.kind.clone()
        }
    }

    /// The reason and those behind it, which may quote the document. A value can be huge, so each is cut at some length.
    fn whole_reason(&self) -> String {
        let errors = std::iter::successors(Some(self), |error| error.caused_by.as_deref());
        let reasons: Vec<_> = errors.map(|error| format!("{}: {:.4000}", error.kind, error.reason())).collect();
        reasons.join("; caused by ")
    }

    fn is_shard_limit(&self) -> bool {
        self.reason().starts_with("Validation Failed") && self.reason().contains("this action would add")
    }

    /// The version that won a conflict.
    pub fn current_version(&self) -> Option<u64> {
        self.reason().rsplit_once("current version [")?.1.split(']').next()?.parse().ok()
    }
}

/// For one item of a bulk request.
pub fn of_item(status: u16, error: &ServerError) -> Failure {
    let mut fault = Fault::new(format!("the index answered {status} ({})", error.summary()));
    fault.set_response(&error.whole_reason());
    let says = |words| error.reason().starts_with(words);
    match (status, error.kind.as_str()) {
        _ if error.is_shard_limit() => shard_limit(error),
        _ if says("only write ops with an op_type of create") => data_stream_refusal(),
        (_, "cluster_block_exception") => Failure::Outage(fault.fix("free disk space, or lift the index's block")),
        (_, "index_closed_exception") => Failure::Outage(fault.fix("open the index")),
        (_, "index_not_found_exception") => Failure::Denied(fault.fix("create the index, or give the sink `create`")),
        (_, "validation_exception") => Failure::Denied(fault.fix("check the index's settings and its template")),
        (404, _) => Failure::Outage(fault.fix("check the cluster's health")),
        (401 | 403, _) => Failure::Denied(fault.fix(GRANT)),
        (408 | 429 | 502..=504 | 507, _) => Failure::Outage(fault.fix("check the cluster's health and load")),
        _ if says("pipeline with id [") => Failure::Denied(fault.fix("create the ingest pipeline")),
        _ if says("no write index") => Failure::Denied(fault.fix("give the alias a write index")),
        (500.., _) => Failure::Retry(fault.fix("see the cluster's log")),
        _ => Failure::DeadLetter(fault.fix("change the document, a step or the mapping, then replay the dead letter")),
    }
}

/// For a bulk request that was refused whole.
pub(super) fn of_bulk(reply: &Reply) -> Failure {
    let error = error_in(reply);
    let fault = || {
        let mut fault = Fault::new(format!("the cluster answered {} {}", reply.status, error.summary()).trim_end());
        if !error.kind.is_empty() {
            fault.set_response(&error.whole_reason());
        }
        fault
    };
    match reply.status {
        _ if error.is_shard_limit() => shard_limit(&error),
        413 => Failure::SplitBatch(fault().fix("make the document smaller, or raise `http.max_content_length`")),
        // A 400 with no error body is not about the documents. One cause is plain HTTP sent to a TLS port.
        400 if !error.kind.is_empty() => Failure::SplitBatch(fault().fix("check the id and version that a step set")),
        500 => Failure::Retry(fault().fix("see the cluster's log")),
        _ => of_request(reply),
    }
}

/// For a request that holds no document, so that its reason can be shown.
pub(super) fn of_request(reply: &Reply) -> Failure {
    let error = error_in(reply);
    let cause = format!("the cluster answered {} {} {:.300}", reply.status, error.kind, error.reason());
    let fault = Fault::new(cause.trim_end().to_owned());
    let fault = match reply.retry_after {
        Some(wait) => fault.retry_after(wait),
        None => fault,
    };
    match reply.status {
        _ if error.is_shard_limit() => shard_limit(&error),
        404 if !is_from_cluster(reply) => Failure::Outage(
            Fault::new("something other than the cluster answered 404")
                .fix("check any proxy in front of the cluster, and that `url` has no index in its path"),
        ),
        401 => Failure::Outage(Fault::new("the cluster refused the credentials (401)").fix(GRANT)),
        403 if error.kind == "cluster_block_exception" => Failure::Denied(fault.fix("lift the index's block")),
        403 => Failure::Denied(fault.fix(GRANT)),
        408 | 429 | 500.. => Failure::Outage(fault.fix("check the cluster's health and load")),
        _ => Failure::Denied(fault.fix("check the sink's `url`, `index` and `create`")),
    }
}

/// A proxy answers 404 when it has no route to the cluster, which says nothing about an index or a document.
pub(super) fn is_from_cluster(reply: &Reply) -> bool {
    error_in(reply).kind.ends_with("_exception")
}

fn shard_limit(error: &ServerError) -> Failure {
    let fault = Fault::new(format!("the cluster has reached its limit on shards: {:.300}", error.reason()));
    Failure::Denied(fault.fix("delete indexes, add nodes, use fewer shards, or raise `cluster.max_shards_per_node`"))
}

pub fn data_stream_refusal() -> Failure {
    let fault = Fault::new("the index is a data stream, in which nothing can be replaced or deleted");
    Failure::Denied(fault.fix("set `deletes: ignore` to append each change, or name an ordinary index"))
}

pub(super) fn error_in(reply: &Reply) -> ServerError {
    #[derive(Deserialize)]
    struct Body {
        error: ServerError,
    }
    let mut error = reply.parse::<Body>().map(|body| body.error).unwrap_or_default();
    error.reason =
        error.reason.map(|reason| reply.secrets.iter().fold(reason, |reason, secret| secret.conceal(&reason)));
    error
}

#[cfg(test)]
mod tests {
    use super::*;

    fn item(status: u16, kind: &str, reason: &str) -> Failure {
        of_item(status, &ServerError { kind: kind.into(), reason: Some(reason.into()), caused_by: None })
    }

    #[test]
    fn an_index_that_takes_no_writes_is_not_the_documents_fault() {
        for (status, kind) in [(400, "index_closed_exception"), (403, "cluster_block_exception"), (429, "rejected")] {
            assert!(matches!(item(status, kind, ""), Failure::Outage(_)), "{kind}");
        }
    }

    #[test]
    fn a_rejection_names_the_field_and_not_its_value() {
        let reason = "[1:6] failed to parse field [v] of type [long] in document with id 'secret'. Preview: 'secret'";
        let failure = item(400, "document_parsing_exception", reason);
        assert!(matches!(failure, Failure::DeadLetter(_)));
        assert!(
            failure.fault().to_string().contains("field [v] of type [long]")
                && !failure.fault().to_string().contains("secret")
        );
        assert!(
            !item(400, "illegal_argument_exception", "For input string: secret").fault().to_string().contains("secret")
        );
    }
}
