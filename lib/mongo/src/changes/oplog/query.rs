//! The query that tails the oplog, and leaves other namespaces' entries on the server.

use bson::{RawArrayBuf, RawDocumentBuf, rawdoc};
use opgate_event::Op;

use crate::{
    changes::{Position, Watch, scope::name_filter},
    deployment::timestamp,
};

pub(super) fn command(watch: &Watch, from: &Position, size: u32) -> RawDocumentBuf {
    let mut names = Vec::new();
    for pattern in &watch.namespaces {
        let (db, collection) = pattern.parts();
        names.extend([collection, "$cmd", "system.views"].map(|collection| format!("{db}.{collection}")));
    }
    names.sort();
    names.dedup();
    let names: RawArrayBuf = names.iter().map(|name| name_filter(name)).collect();
    let mut unwanted = RawArrayBuf::from_iter(["n"]);
    // The entries of `system.views` stand for collection events.
    let kinds = [
        ("i", [Op::Insert, Op::Create, Op::Insert]),
        ("u", [Op::Update, Op::Replace, Op::Modify]),
        ("d", [Op::Delete, Op::Drop, Op::Delete]),
    ];
    for (kind, _) in kinds.iter().filter(|(_, ops)| !ops.iter().any(|op| watch.ops.contains(op))) {
        unwanted.push(*kind);
    }
    rawdoc! {
        "find": "oplog.rs",
        "filter": {
            "ts": {"$gte": timestamp(from.start())},
            "$or": [
                {"ns": {"$in": names.clone()}, "op": {"$nin": unwanted}},
                {"op": "c", "$or": [
                    {"o.applyOps.ns": {"$in": names}},
                    // The end of a long or prepared transaction says nothing of what its earlier entries hold.
                    {"ns": "admin.$cmd", "prevOpTime.ts": {"$gt": timestamp(0)}, "multiOpType": {"$ne": 1}},
                ]},
            ],
        },
        "tailable": true,
        "awaitData": true,
        "batchSize": i64::from(size),
        "readConcern": {"level": "majority"},
        // Each reply then says how far the scan got, so the position moves while only other namespaces are written.
        "hint": {"$natural": 1},
        "$_requestResumeToken": true,
    }
}
