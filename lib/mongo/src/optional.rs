//! The fields of a command that Opgate can do without.
//!
//! Atlas's shared tiers and Amazon DocumentDB refuse some of them, and name the field in their message. The command is
//! then sent again without it. If that works, later commands to the deployment leave the field out too.

use std::sync::atomic::{AtomicU8, Ordering::Relaxed};

use bson::RawDocumentBuf;
use mongodb::error::{CommandError, ErrorKind, Result as DriverResult};
use opgate_event::{DocBuilder, Value};

use crate::hosted::{ATLAS_ERROR, DOCUMENTDB_UNSUPPORTED};

/// With each of these codes, nothing of the command was run.
const REFUSALS: &[i32] = &[9, 115, DOCUMENTDB_UNSUPPORTED, ATLAS_ERROR, 40415];

struct Field {
    bit: u8,
    /// An array on the way stands for each of its items.
    path: &'static [&'static str],
    codes: &'static [i32],
    /// A refusal's message holds one of these, in any case.
    words: &'static [&'static str],
    cost: &'static str,
}

const COMMENT: u8 = 1;
const READ_TIME: u8 = 2;

const FIELDS: [Field; 5] = [
    Field {
        bit: COMMENT,
        path: &["comment"],
        codes: REFUSALS,
        words: &["comment"],
        cost: "a slow query cannot be told from a lost connection",
    },
    // A read from DocumentDB's primary sees every earlier write. No other server's refusal allows this.
    Field {
        bit: READ_TIME,
        path: &["readConcern", "afterClusterTime"],
        codes: &[DOCUMENTDB_UNSUPPORTED],
        words: &["afterclustertime", "causal consistency"],
        cost: "all reads go to the primary",
    },
    Field {
        bit: 4,
        path: &["maxTimeMS"],
        codes: REFUSALS,
        words: &["maxtimems"],
        cost: "only the server limits a query's time",
    },
    Field { bit: 8, path: &["allowDiskUse"], codes: REFUSALS, words: &["allowdiskuse"], cost: "a large sort may fail" },
    Field {
        bit: 16,
        path: &["pipeline", "$changeStream", "showExpandedEvents"],
        codes: REFUSALS,
        words: &["showexpandedevents"],
        cost: "there are no events for new collections, indexes or options",
    },
];

/// The fields that one deployment has refused, a bit each.
#[derive(Default)]
pub(crate) struct RefusedFields(AtomicU8);

/// The attempts to send one command.
pub(crate) struct Attempts<'r> {
    refused: &'r RefusedFields,
    omitted: u8,
}

impl RefusedFields {
    pub(crate) fn attempts(&self) -> Attempts<'_> {
        Attempts { refused: self, omitted: self.0.load(Relaxed) }
    }
}

impl Attempts<'_> {
    /// The command as it is to be sent now.
    pub(crate) fn command(&self, whole: &RawDocumentBuf) -> RawDocumentBuf {
        let omitted = FIELDS.iter().filter(|field| self.omitted & field.bit != 0);
        omitted.fold(whole.clone(), |command, field| without(Value::from(&*command), field.path))
    }

    pub(crate) fn omits_comment(&self) -> bool {
        self.omitted & COMMENT != 0
    }

    pub(crate) fn needs_primary(&self) -> bool {
        self.omitted & READ_TIME != 0
    }

    /// Whether to send the command again, with one field less.
    pub(crate) fn should_repeat<T>(&mut self, result: &DriverResult<T>) -> bool {
        let Err(error) = result else {
            self.remember();
            return false;
        };
        let ErrorKind::Command(CommandError { code, message, .. }) = &*error.kind else { return false };
        // The rest of such a message repeats the whole command.
        let message = message.split(" to execute command").next().unwrap_or_default().to_ascii_lowercase();
        let is_named =
            |field: &Field| field.codes.contains(code) && field.words.iter().any(|word| message.contains(word));
        let Some(field) = FIELDS.iter().find(|field| self.omitted & field.bit == 0 && is_named(field)) else {
            return false;
        };
        self.omitted |= field.bit;
        true
    }

    fn remember(&self) {
        let new = self.omitted & !self.refused.0.fetch_or(self.omitted, Relaxed);
        for field in FIELDS.iter().filter(|field| new & field.bit != 0) {
            tracing::info!("MongoDB refuses `{}`, so {}", field.path.join("."), field.cost);
        }
    }
}

fn without(document: Value<'_>, path: &[&str]) -> RawDocumentBuf {
    let mut kept = DocBuilder::with_capacity(document.bytes().len());
    for (name, value) in document.fields() {
        match path.split_first().filter(|(first, _)| first.as_bytes() == name) {
            Some((_, [])) => {}
            Some((_, rest)) if value.is_document() => kept.push(name, Value::from(&*without(value, rest))),
            Some((_, rest)) if value.is_array() => {
                let items: Vec<_> = value.items().map(|item| without(item, rest)).collect();
                kept.array(name, items.iter().map(|item| Value::from(&**item)));
            }
            _ => kept.push(name, value),
        }
    }
    kept.finish()
}

#[cfg(test)]
mod tests {
    use bson::rawdoc;

    use super::*;

    #[test]
    fn only_the_field_at_the_path_is_left_out() {
        let whole = rawdoc! {
            "aggregate": 1, "comment": "x", "readConcern": {"level": "majority", "afterClusterTime": 1},
            "pipeline": [{"$changeStream": {"showExpandedEvents": true}}, {"$match": {"comment": 1}}],
        };
        let expected = rawdoc! {
            "aggregate": 1, "readConcern": {"level": "majority"},
            "pipeline": [{"$changeStream": {}}, {"$match": {"comment": 1}}],
        };
        assert_eq!(RefusedFields::default().attempts().command(&whole), whole);
        assert_eq!(RefusedFields(AtomicU8::new(u8::MAX)).attempts().command(&whole), expected);
    }
}
