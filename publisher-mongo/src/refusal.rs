//! Whether an error of MongoDB's is one event's fault, and how to say it with no document contents. No I/O.

use opgate_bus::Fault;
use opgate_mongo::{Error, ErrorKind};

use crate::target::Target;

const UNAUTHORIZED: i32 = 13;
const DUPLICATE_KEY: i32 = 11000;
const VALIDATION_FAILED: i32 = 121;
const TOO_LARGE_FOR_CACHE: i32 = 388;
const ATLAS_ERROR: i32 = 8000;
pub const NOT_IN_TRANSACTION: i32 = 263;

/// Codes of conflicts, time limits and stale routing. A smaller transaction, or the same one again, may get through.
const CONFLICTS: [i32; 15] = [24, 50, 63, 112, 150, 225, 239, 246, 249, 250, 251, 267, 272, 290, 13388];
/// Codes that say nothing about the write: the server's state, its set-up, or the kind of collection.
const OF_SERVER: [i32; 45] = [
    1, 6, 7, 13, 18, 20, 26, 48, 64, 70, 89, 91, 117, 133, 134, 166, 175, 189, 202, 215, 261, 262, 263, 279, 317, 338,
    365, 371, 384, 402, 407, 462, 8000, 9001, 10058, 10107, 11600, 11601, 11602, 12586, 12587, 13297, 13435, 13436,
    14031,
];
/// Codes with which MongoDB refuses a whole command because one statement is malformed or too large.
const MALFORMED: [i32; 11] = [2, 9, 14, 15, 22, 72, 388, 10334, 40323, 40414, 40415];

#[derive(Debug, PartialEq)]
pub enum Blame {
    Statement,
    Conflict,
    Server,
}

/// `names_statement` is true for an item of `writeErrors`, and false for the error of a whole command.
pub fn blame(code: i32, names_statement: bool) -> Blame {
    if CONFLICTS.contains(&code) {
        Blame::Conflict
    } else if MALFORMED.contains(&code) || (names_statement && !OF_SERVER.contains(&code)) {
        Blame::Statement
    } else {
        Blame::Server
    }
}

/// MongoDB's message may quote the document, so only the dead letter gets it.
pub fn describe(target: &Target, code: i32, message: &str) -> Fault {
    let mut fault = match code {
        DUPLICATE_KEY => {
            let index = message.split_once(" index: ").and_then(|(_, rest)| rest.split(' ').next()).unwrap_or("?");
            Fault::new(format!("duplicate key in the index `{index}` of {target}"))
                .fix("remove the other document, or change the write")
        }
        VALIDATION_FAILED => Fault::new(format!("the document fails the validator of {target}"))
            .fix("correct the document, the write or the validator"),
        UNAUTHORIZED => Fault::new(format!("MongoDB denied a write to {target}"))
            .fix(format!("give the sink's user the role `readWrite` on `{}`", target.db)),
        NOT_IN_TRANSACTION | 166 => Fault::new(format!("a transaction cannot write to {target} (error {code})"))
            .fix("write to an ordinary collection: not a view, and not a capped or time-series collection"),
        TOO_LARGE_FOR_CACHE => Fault::new(format!("the write to {target} is too large for one transaction"))
            .fix("narrow the filter, or give MongoDB a larger cache"),
        ATLAS_ERROR => Fault::new(format!("Atlas refused a write to {target} (error {code})")).fix(format!(
            "check the cluster's storage quota, and that the sink's user has `readWrite` on `{}`",
            target.db
        )),
        _ if CONFLICTS.contains(&code) => Fault::new(format!(
            "a write to {target} keeps conflicting with other writers, or is too slow (error {code})"
        ))
        .fix("it is tried again; end any long transaction on these documents, and index the filter's fields"),
        _ if blame(code, true) == Blame::Server => {
            Fault::new(format!("MongoDB cannot write to {target} now (error {code})"))
                .fix("it is tried again; if this lasts, see MongoDB's log")
        }
        _ => Fault::new(format!("MongoDB refused a write to {target} (error {code}{})", meaning(code)))
            .fix("see MongoDB's message in the dead letter, and correct the write"),
    };
    fault.set_response(&message.chars().take(1000).collect::<String>());
    fault
}

/// A write's error has no name, and its message may quote the document.
fn meaning(code: i32) -> &'static str {
    match code {
        2 => ": a bad value",
        9 => ": it cannot be parsed",
        14 => ": a value has the wrong type",
        28 => ": a path leads through a value that is no object",
        40 => ": two operators change one field",
        52 => ": a field's name begins with `$`",
        53 => ": the `_id` is not allowed",
        61 => ": it lacks the shard key",
        66 => ": it changes `_id`",
        146 => ": it needs too much memory",
        10334 | 17419 | 17420 => ": the document would be over 16 MB",
        _ => "",
    }
}

/// For an error that is no event's fault.
pub fn outage(error: impl Into<Error>) -> Fault {
    let Error { kind, cause, fix, code, .. } = error.into();
    let fault = Fault::new(format!("the sink's MongoDB: {cause}"));
    match (kind, code) {
        (ErrorKind::Denied, Some(UNAUTHORIZED)) => {
            fault.fix("give the sink's user `readWrite` on the database that it writes to, and on `state.database`")
        }
        _ => fault.fix(fix),
    }
}
