//! `match`, `opgate tail` and `opgate test`.

mod arrays;
mod backlog;
mod oracle;
mod patterns;
mod routes;
mod tail;
mod trial;
mod updates;
