//! What every sink must do. Each kind goes through the same cases, on one `opgate run`.

mod cases;
mod limits;
mod streams;
mod subjects;

use mongodb::Database;
use opgate_tests::{Mongo, Opgate};
use serde_json::Value;

/// Part of every sink's address. Opgate must never show it.
const SECRET: &str = "hush7c1e";

/// How the suite configures, reads and breaks one kind of sink.
trait Subject {
    /// It holds each document's newest state, and not every change.
    const MIRRORS: bool = false;
    /// It cannot take a document whose `at` is text.
    const REFUSES: bool = false;
    /// It holds whole documents.
    const HOLDS_TEXT: bool = true;
    /// `${TARGET}` is the state database.
    const WRITES_TO_STATE: bool = false;

    async fn open(mongo: &Mongo, database: &Database) -> Self;

    /// The item for `sinks`, and the value of its `${TARGET}`, which holds [`SECRET`].
    fn config(&self) -> (String, String);

    /// All that it holds, in the order of arrival, as events. A mirror gives only their `document`.
    async fn events(&self, opgate: &Opgate) -> Vec<Value>;

    /// Cuts its destination off, or brings it back. False if it has none that can fail.
    fn set_reachable(&self, reachable: bool) -> bool;

    async fn clean_up(&self) {}
}

macro_rules! suite {
    ($($(#[$attribute:meta])? $kind:ident => $subject:ident,)*) => {
        const COVERED: &[&str] = &[$(stringify!($kind)),*];
        $(
            #[tokio::test]
            $(#[$attribute])?
            async fn $kind() {
                cases::run::<subjects::$subject>().await;
            }
        )*

        mod when_full {
            $(
                #[tokio::test]
                $(#[$attribute])?
                async fn $kind() {
                    super::limits::run::<super::subjects::$subject>().await;
                }
            )*
        }
    };
}

suite! {
    rest => Rest,
    kafka => Kafka,
    nats => Nats,
    elastic => Elastic,
    stats => Stats,
    mongo => MongoMirror,
    log => Log,
    #[ignore = "the worked example is not registered in the binaries"]
    file => File,
}

#[test]
fn every_kind_of_sink_is_covered() {
    let schema = opgate_config::schema();
    let keys = schema["$defs"]["sink"]["properties"].as_object().unwrap();
    for (kind, _) in keys.iter().filter(|(_, key)| key["$ref"].is_string()) {
        assert!(COVERED.contains(&kind.as_str()), "add the `{kind}` sink to the conformance suite");
    }
}

#[test]
fn the_docs_show_the_worked_example_as_it_is_compiled() {
    let read = |path| std::fs::read_to_string(opgate_tests::repository().join(path)).unwrap();
    let example = read("lib/config/src/sinks/file.rs");
    assert!(read("docs/development.md").contains(example.split_once("\n\n").unwrap().1));
}
