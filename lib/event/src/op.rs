//! The kinds of event.

use std::fmt;

use opgate_proto::bus::Op as WireOp;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum Op {
    Insert,
    Update,
    Replace,
    Delete,
    Read,
    Create,
    Drop,
    Rename,
    DropDatabase,
    CreateIndexes,
    DropIndexes,
    Modify,
    ScanStarted,
    ScanFinished,
}

const OPS: [(Op, WireOp, &str); 14] = [
    (Op::Insert, WireOp::Insert, "insert"),
    (Op::Update, WireOp::Update, "update"),
    (Op::Replace, WireOp::Replace, "replace"),
    (Op::Delete, WireOp::Delete, "delete"),
    (Op::Read, WireOp::Read, "read"),
    (Op::Create, WireOp::Create, "create"),
    (Op::Drop, WireOp::Drop, "drop"),
    (Op::Rename, WireOp::Rename, "rename"),
    (Op::DropDatabase, WireOp::DropDatabase, "drop_database"),
    (Op::CreateIndexes, WireOp::CreateIndexes, "create_indexes"),
    (Op::DropIndexes, WireOp::DropIndexes, "drop_indexes"),
    (Op::Modify, WireOp::Modify, "modify"),
    (Op::ScanStarted, WireOp::ScanStarted, "scan_started"),
    (Op::ScanFinished, WireOp::ScanFinished, "scan_finished"),
];

impl Op {
    /// Every op that users can name.
    pub fn public() -> impl Iterator<Item = Op> {
        OPS.iter().map(|row| row.0).filter(|op| !op.is_marker())
    }

    pub fn named(name: &str) -> Option<Op> {
        Self::public().find(|op| op.name() == name)
    }

    pub fn name(self) -> &'static str {
        OPS[self as usize].2
    }

    /// Whether it concerns one document. Every other event is handled alone, with positions saved around it.
    pub fn is_document(self) -> bool {
        matches!(self, Op::Insert | Op::Update | Op::Replace | Op::Delete | Op::Read)
    }

    /// Whether it takes documents out of a collection. A mirror gets these whatever the match and the steps say.
    pub fn is_removal(self) -> bool {
        matches!(self, Op::Delete | Op::Drop | Op::DropDatabase | Op::Rename)
    }

    /// Whether it is an internal marker for the start or end of a scan. Users never see these.
    pub fn is_marker(self) -> bool {
        matches!(self, Op::ScanStarted | Op::ScanFinished)
    }
}

impl From<Op> for WireOp {
    fn from(op: Op) -> Self {
        OPS[op as usize].1
    }
}

impl From<WireOp> for Op {
    fn from(op: WireOp) -> Self {
        OPS[op as usize].0
    }
}

impl fmt::Display for Op {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name())
    }
}
