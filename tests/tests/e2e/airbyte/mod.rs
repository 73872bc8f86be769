//! `opgate discover` and `opgate airbyte`.

mod connection;
mod connector;
mod discover;
mod reading;
