//! The errors that only Atlas's shared tiers and Amazon DocumentDB give. Their codes say little, so the message decides.

use crate::{Error, ErrorKind, error::UNAUTHORIZED};

/// The proxy in front of a free or Flex cluster gives this code to every error of its own.
pub(crate) const ATLAS_ERROR: i32 = 8000;
pub(crate) const DOCUMENTDB_UNSUPPORTED: i32 = 303;
const DOCUMENTDB_NO_RETRYABLE_WRITES: i32 = 301;
/// DocumentDB gives this code both when change streams are off and when their history is lost.
pub(crate) const CAPPED_POSITION_LOST: i32 = 136;

/// MongoDB's own code for the error, where Atlas has replaced it.
pub(crate) fn usual_code(code: i32, message: &str) -> i32 {
    let is_denial = ["user is not allowed to do action", "not authorized on"].iter().any(|text| message.contains(text));
    if code == ATLAS_ERROR && is_denial { UNAUTHORIZED } else { code }
}

/// None for an error that MongoDB itself may give.
pub(crate) fn describe(code: i32, message: &str) -> Option<Error> {
    Some(match code {
        // A run-time error may quote a document.
        _ if message.contains("caused by") => return None,
        ATLAS_ERROR if message.contains("space quota") => Error::new(
            ErrorKind::Unavailable,
            "the Atlas cluster is over its storage quota",
            "it is tried again; delete data, or move to a larger tier",
        ),
        ATLAS_ERROR => Error::new(
            ErrorKind::Refused,
            format!("Atlas refused the request (error {code}): {message:.300}"),
            "free and Flex clusters lack some commands and operators; do without it, or move to a dedicated tier",
        ),
        DOCUMENTDB_UNSUPPORTED => Error::new(
            ErrorKind::Refused,
            format!("the server lacks a feature of MongoDB (error {code}): {message:.300}"),
            "do without it, or use MongoDB itself",
        ),
        DOCUMENTDB_NO_RETRYABLE_WRITES if message.contains("Retryable writes") => Error::new(
            ErrorKind::Unsupported,
            "the server has no retryable writes",
            "add `retryWrites=false` to the URI",
        ),
        CAPPED_POSITION_LOST if message.contains("modifyChangeStreams") => streams_are_off("", ""),
        // MongoDB's message does not begin with the code's name, and the next attempt shows what is lost.
        CAPPED_POSITION_LOST if message.starts_with("CappedPositionLost") => Error::history_lost(),
        _ => return None,
    })
}

/// In DocumentDB's command, an empty name stands for every database or collection.
pub(crate) fn streams_are_off(db: &str, collection: &str) -> Error {
    let command = format!("{{modifyChangeStreams: 1, database: {db:?}, collection: {collection:?}, enable: true}}");
    let fix = format!("turn them on with `db.adminCommand({command})`");
    Error::new(ErrorKind::Unsupported, "change streams are off, as they are by default on Amazon DocumentDB", fix)
}
