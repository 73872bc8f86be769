//! `opgate discover` and `opgate airbyte`.

mod change_cursor;
mod connection;
pub mod connector;
mod discover;
mod reading;
