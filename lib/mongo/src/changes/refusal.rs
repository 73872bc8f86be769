//! Why a server did not open a change stream, and how to make it do so.

use super::scope::Scope;
use crate::{
    Error, ErrorKind,
    hosted::{self, ATLAS_ERROR, CAPPED_POSITION_LOST, DOCUMENTDB_UNSUPPORTED},
};

const NO_SUCH_COMMAND: i32 = 59;
const COMMAND_NOT_SUPPORTED: i32 = 115;
const NO_MAJORITY_READS: i32 = 148;
const NOT_ON_VIEWS: i32 = 166;
const UNKNOWN_STAGE: i32 = 40324;

pub(super) fn explain(error: Error, scope: &Scope<'_>) -> Error {
    let unsupported = |cause: String, fix: &str| Error::new(ErrorKind::Unsupported, cause, fix);
    let Some(code) = error.code else { return error };
    match (code, scope) {
        (NOT_ON_VIEWS, Scope::Collection(db, collection)) => unsupported(
            format!(
                "{db}.{collection} is a view or a time-series collection, and MongoDB reports no changes for those"
            ),
            "watch an ordinary collection",
        ),
        (UNKNOWN_STAGE, _) if error.cause.contains("$changeStreamSplitLargeEvent") => unsupported(
            "a change is over 16 MB, and this MongoDB cannot split it".to_owned(),
            "upgrade to MongoDB 6.0.9 or later, or use `read: oplog`",
        ),
        (CAPPED_POSITION_LOST, _) if error.kind == ErrorKind::Unsupported => match scope {
            Scope::Collection(db, collection) => hosted::streams_are_off(db, collection),
            Scope::Database(db) => hosted::streams_are_off(db, ""),
            Scope::Deployment => error,
        },
        (NO_MAJORITY_READS, _) => unsupported(
            "change streams are off, because the server has no majority read concern".to_owned(),
            "start mongod without `--enableMajorityReadConcern=false`",
        ),
        (NO_SUCH_COMMAND | COMMAND_NOT_SUPPORTED | DOCUMENTDB_UNSUPPORTED, _) => missing(&error),
        (ATLAS_ERROR | UNKNOWN_STAGE, _) if error.cause.contains("$changeStream") => missing(&error),
        _ => error.needing(&scope.privilege()),
    }
}

fn missing(error: &Error) -> Error {
    Error::new(
        ErrorKind::Unsupported,
        format!("the server has no change streams, or none like this one: {}", error.cause),
        "they need a replica set or a sharded cluster of MongoDB 5.0 or later, or an instance-based Amazon DocumentDB \
         cluster after `modifyChangeStreams`; if the message names a stage of the source's `pipeline`, remove that",
    )
}
