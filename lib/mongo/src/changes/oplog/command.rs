//! The oplog's commands as collection events, with the details that a change stream gives them.

use opgate_event::{Doc, DocBuilder, Event, Op, Value};

use crate::changes::{Position, reader::Reader};

/// Commands that change no document and that a change stream does not report.
const SILENT: [&str; 9] = [
    "abortIndexBuild",
    "abortTransaction",
    "commitTransaction",
    "createDatabaseMetadata",
    "dbCheck",
    "dropDatabaseMetadata",
    "dropIdent",
    "setMultikeyMetadata",
    "startIndexBuild",
];

type Names = (String, String);

pub(super) enum Happening {
    Nothing,
    Event(Op, Names, Option<Doc>),
    Rename(Names, Names),
    /// The collection is empty if the command names none.
    Unknown(String, Names),
}

/// `db.collection`
pub(super) fn split(namespace: &str) -> Option<Names> {
    namespace.split_once('.').map(|(db, collection)| (db.to_owned(), collection.to_owned()))
}

pub(super) fn parse(db: &str, command: Value<'_>, second: Option<Value<'_>>) -> Happening {
    let (verb, subject) = command.fields().next().unwrap_or((b"", Value::NULL));
    let (verb, subject) = (String::from_utf8_lossy(verb), subject.as_str().unwrap_or_default());
    let names = (db.to_owned(), subject.to_string());
    let options = without(command, verb.as_bytes());
    let event = |op, details| Happening::Event(op, names.clone(), details);
    match &*verb {
        "create" => event(Op::Create, Some(options)),
        "drop" => event(Op::Drop, None),
        "dropDatabase" => event(Op::DropDatabase, None),
        "collMod" => event(Op::Modify, Some(options)),
        "createIndexes" => {
            event(Op::CreateIndexes, Some(indexes([options.value().get("spec").unwrap_or(options.value())])))
        }
        "commitIndexBuild" => {
            event(Op::CreateIndexes, Some(indexes(command.get("indexes").into_iter().flat_map(Value::items))))
        }
        "dropIndexes" => event(Op::DropIndexes, Some(indexes(second))),
        "renameCollection" => match (split(&subject), command.get("to").and_then(|to| split(&to.as_str()?))) {
            (Some(from), Some(to)) => Happening::Rename(from, to),
            _ => Happening::Unknown(verb.into_owned(), (names.0, String::new())),
        },
        verb if SILENT.contains(&verb) => Happening::Nothing,
        verb => {
            let collection = subject.strip_prefix(&format!("{db}.")).unwrap_or(&subject).to_owned();
            Happening::Unknown(verb.to_owned(), (names.0, collection))
        }
    }
}

/// A view is a document of `system.views` whose `_id` is its namespace.
pub(super) fn parse_view(kind: &[u8], view: Value<'_>) -> Happening {
    let Some(names) = view.get("_id").and_then(|id| split(&id.as_str()?)) else { return Happening::Nothing };
    match kind {
        b"i" => Happening::Event(Op::Create, names, Some(without(view, b"_id"))),
        b"u" => Happening::Event(Op::Modify, names, Some(without(view, b"_id"))),
        _ => Happening::Event(Op::Drop, names, None),
    }
}

impl Happening {
    /// An error says what is unknown about the entry.
    pub(super) fn event(self, reader: &Reader, identity: &[u8], at: &Position) -> Result<Option<Event>, String> {
        Ok(match self {
            Self::Nothing => None,
            Self::Event(op, (db, collection), details) => {
                reader.event(op, reader.name_of(db, collection), identity, at).map(|event| Event { details, ..event })
            }
            Self::Rename(from, to) => reader.rename(reader.name_of(from.0, from.1), (&to.0, &to.1), identity, at),
            Self::Unknown(verb, (db, collection)) if reader.watch.covers(&db, &collection) => {
                return Err(format!("has the command {verb:?}"));
            }
            Self::Unknown(..) => None,
        })
    }
}

fn without(document: Value<'_>, field: &[u8]) -> Doc {
    let kept = document.fields().filter(|(name, _)| *name != field);
    kept.fold(DocBuilder::new(), |rest, (name, value)| rest.with(name, value)).finish().into()
}

fn indexes<'a>(specifications: impl IntoIterator<Item = Value<'a>>) -> Doc {
    let mut details = DocBuilder::new();
    details.array("indexes", specifications);
    details.finish().into()
}
