//! `match`, `opgate tail` and `opgate test`.

mod oracle;
mod routes;
mod tail;
mod trial;
