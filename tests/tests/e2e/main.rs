//! Every test that needs a real server, in one binary so that it is linked once.

mod airbyte;
mod apis;
mod config;
mod conformance;
mod debezium;
mod deploy;
mod faults;
mod harness;
mod index;
mod install;
mod matching;
mod mongo;
mod operations;
mod released;
mod source;
mod stats;
mod steps;
mod stream;
mod webhook;
