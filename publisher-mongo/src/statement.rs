//! One write, and the commands that carry many. No I/O.

use std::{collections::BTreeMap, sync::Arc};

use bson::{RawDocumentBuf, raw::cstr, rawdoc};
use opgate_bus::Fault;
use opgate_event::{Doc, DocBuilder, Value};

use crate::target::Target;

/// MongoDB allows a command 16 KiB more than a document.
const MAX_STATEMENT_BYTES: usize = (16 << 20) + (8 << 10);
const COMMAND_BYTES: usize = 8 << 20;
const COMMAND_STATEMENTS: usize = 50_000;

/// What an event writes, or why it is a dead letter.
pub type Planned = Result<Vec<Statement>, Fault>;

#[derive(Clone, Debug)]
pub struct Statement {
    pub target: Arc<Target>,
    pub kind: Kind,
    /// An item of the command's `documents`, `updates` or `deletes`.
    pub body: Doc,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Kind {
    Insert,
    Update,
    Delete,
}

/// Statements of one kind for one collection, each with the index of its event.
pub struct Command<'s>(pub Vec<(usize, &'s Statement)>);

impl Statement {
    pub fn new(target: Arc<Target>, kind: Kind, body: Doc) -> Result<Self, Fault> {
        if body.as_bytes().len() > MAX_STATEMENT_BYTES {
            return Err(Fault::new("the write is over MongoDB's limit of 16 MB").fix("write fewer fields"));
        }
        Ok(Self { target, kind, body })
    }

    pub fn delete(target: Arc<Target>, id: Value<'_>) -> Self {
        let mut body = by_id(id, 0).finish();
        body.append(cstr!("limit"), 1);
        Self { target, kind: Kind::Delete, body: body.into() }
    }

    /// Makes the document with this `_id` equal to `document`, which has that `_id`.
    pub fn replace(target: Arc<Target>, id: Value<'_>, document: Value<'_>) -> Result<Self, Fault> {
        let mut body = by_id(id, document.bytes().len());
        if document.fields().any(|(name, _)| name.starts_with(b"$")) {
            // MongoDB refuses such a key in a plain replacement.
            let stage = rawdoc! {"$replaceWith": DocBuilder::new().with("$literal", document).finish()};
            body.array("u", [Value::from(&*stage)]);
        } else {
            body.push("u", document);
        }
        let mut body = body.finish();
        body.append(cstr!("upsert"), true);
        Self::new(target, Kind::Update, body.into())
    }
}

fn by_id(id: Value<'_>, room: usize) -> DocBuilder {
    let mut body = DocBuilder::with_capacity(room + id.bytes().len() + 48);
    body.document("q", |filter| match id.is_document() {
        true => filter.document("_id", |condition| condition.push("$eq", id)),
        false => filter.push("_id", id),
    });
    body
}

/// The fewest commands that keep the order of each collection's statements.
pub fn commands<'s>(statements: impl Iterator<Item = (usize, &'s Statement)>) -> Vec<Command<'s>> {
    let mut by_target = BTreeMap::<&Target, (Vec<Command>, usize)>::new();
    for (event, statement) in statements {
        let (commands, bytes) = by_target.entry(&statement.target).or_default();
        let size = statement.body.as_bytes().len() + 8;
        *bytes += size;
        match commands.last_mut() {
            Some(last)
                if last.first().kind == statement.kind
                    && *bytes <= COMMAND_BYTES
                    && last.0.len() < COMMAND_STATEMENTS =>
            {
                last.0.push((event, statement));
            }
            _ => {
                commands.push(Command(vec![(event, statement)]));
                *bytes = size;
            }
        }
    }
    by_target.into_values().flat_map(|(commands, _)| commands).collect()
}

impl Command<'_> {
    pub fn first(&self) -> &Statement {
        self.0[0].1
    }

    pub fn encode(&self) -> RawDocumentBuf {
        let collection = self.first().target.collection.as_str();
        let (head, list) = match self.first().kind {
            Kind::Insert => (rawdoc! {"insert": collection}, "documents"),
            Kind::Update => (rawdoc! {"update": collection}, "updates"),
            Kind::Delete => (rawdoc! {"delete": collection}, "deletes"),
        };
        let bodies = self.0.iter().map(|(_, statement)| statement.body.value());
        let mut command =
            DocBuilder::with_capacity(bodies.clone().map(|body| body.bytes().len() + 8).sum::<usize>() + 512);
        Value::from(&*head).fields().for_each(|(name, value)| command.push(name, value));
        command.array(list, bodies);
        command.finish()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn commands_keep_the_order_within_each_collection() {
        let mut random = fastrand::Rng::with_seed(1);
        let statement = |_| {
            let target = Arc::new(Target { db: "a".into(), collection: random.u8(..3).to_string() });
            Statement { target, kind: [Kind::Update, Kind::Delete][random.usize(..2)], body: rawdoc! {}.into() }
        };
        let statements: Vec<_> = (0..200).map(statement).collect();
        let commands = commands(statements.iter().enumerate());
        let same = |a: &Statement, b: &Statement| (&a.target, a.kind) == (&b.target, b.kind);
        assert!(commands.iter().all(|command| command.0.iter().all(|(_, it)| same(it, command.first()))));
        let sent: Vec<_> = commands.iter().flat_map(|command| &command.0).map(|(at, it)| (&it.target, *at)).collect();
        assert!(sent.is_sorted() && sent.len() == statements.len());
    }
}
