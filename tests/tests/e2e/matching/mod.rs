//! `match`, `opgate tail` and `opgate test`.

mod oracle;
mod patterns;
mod routes;
mod tail;
mod trial;
