//! The rest and log sinks.
