//! `opgate discover` and `opgate airbyte`.

mod change_cursor;
mod connection;
mod connector;
mod discover;
mod reading;
