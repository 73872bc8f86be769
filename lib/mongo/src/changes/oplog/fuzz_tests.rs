//! The fuzz target for oplog entries.

use bson::{Document, Timestamp, doc, rawdoc};
use opgate_event::{Doc, Op, json, overlay};
use tokio::{net::TcpListener, sync::mpsc};

use super::{Commit, Entry, Position, Reader};
use crate::{Deployment, History, Watch};

fn entry(op: &str, namespace: &str, object: Document) -> Document {
    let (time, wall) = (Timestamp { time: 9, increment: 1 }, bson::DateTime::from_millis(9000));
    doc! {"op": op, "ns": namespace, "o": object, "o2": {"_id": 1}, "ts": time, "wall": wall}
}

fn seeds() -> Vec<Document> {
    let diff = doc! {"d": {"x": false}, "u": {"a.b": 1}, "i": {"0": 2}, "sa": {"a": true, "l": 2, "u1": 3, "s0": {"u": {"1": 4}}}};
    let commands = [
        doc! {"create": "c", "capped": true},
        doc! {"drop": "c"},
        doc! {"dropDatabase": 1},
        doc! {"renameCollection": "db.c", "to": "db.d"},
        doc! {"createIndexes": "c", "spec": {"key": {"a": 1}}},
        doc! {"commitIndexBuild": "c", "indexes": [{"name": "a"}]},
    ];
    let mut seeds = vec![
        entry("i", "db.c", doc! {"_id": 1, "a": [1]}),
        entry("u", "db.c", doc! {"$v": 2, "diff": diff}),
        entry("u", "db.c", doc! {"$set": {"a.0": 1}, "$unset": {"b": true}}),
        entry("d", "db.c", doc! {"_id": 1}),
    ];
    seeds.push(entry("c", "admin.$cmd", doc! {"applyOps": &seeds, "partialTxn": false}));
    seeds.push(entry("i", "db.system.views", doc! {"_id": "db.v", "viewOn": "c"}));
    seeds.extend(commands.map(|command| entry("c", "db.$cmd", command)));
    seeds
}

#[tokio::test]
async fn fuzz_oplog() {
    // A reader holds a client, but decoding sends no request.
    let server = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let mongo = crate::connect(&format!("mongodb://{}", server.local_addr().unwrap())).await.unwrap();
    let watch = Watch { raw: true, ..Watch::new("source", vec!["db".parse().unwrap()]) };
    let deployment = Deployment { wire_version: 25, ..Deployment::default() };
    let mut reader = Reader::new(mongo, deployment, watch, Position::before(0), History::default(), mpsc::channel(1).0);
    let stored = Doc::from(rawdoc! {"_id": 1, "a": [{"b": 1}, 2], "x": {}});
    opgate_fuzz::documents(&seeds(), |input| {
        let Ok(raw) = Doc::new(input.to_vec().into()) else { return false };
        let entry = Entry::of(raw.value());
        let _ = (entry.is_uncommitted(), entry.continues());
        reader.position = Position::before(0);
        let mut read = || {
            let mut commit = Commit {
                time: entry.time()?,
                wall_time: entry.wall_time(),
                count: 0,
                session: 0,
                provenance: entry.provenance(),
            };
            let outcome = entry.emit(&mut reader, &raw, &mut commit);
            let changes = std::mem::take(&mut reader.changes);
            outcome.is_ok().then_some(changes)
        };
        let Some(changes) = read() else { return false };
        assert!(read().unwrap().is_empty(), "an entry that is read again repeats its events");
        assert!(changes.is_sorted_by(|a, b| !a.position.includes(&b.position)));
        for event in changes.iter().map(|change| &change.event) {
            assert_eq!(
                (event.key.is_some(), event.changes.is_some()),
                (event.op.is_document(), event.op == Op::Update)
            );
            json::event(&mut Vec::new(), event, json::Format::Plain);
            if let Some(changes) = &event.changes {
                overlay(&stored, changes);
            }
        }
        !changes.is_empty()
    });
}
