//! The transactions of a `stats` sink.

pub use opgate_mongo::exactly_once::{Attempt, RECORDS as MEMBERS, TransactionError};

pub type Session = opgate_mongo::exactly_once::Session<opgate_mongo::statistics::Store>;
