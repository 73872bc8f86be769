//! The guarantee under faults: killed and frozen processes, a lost bus, a blocked sink.

mod cluster;
mod crashes;
mod direct;
mod direct_scans;
mod stalls;
