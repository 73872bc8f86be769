//! `match`, `opgate tail` and `opgate test`.

mod arrays;
mod backlog;
mod oracle;
mod patterns;
mod routes;
mod schedules;
mod tail;
mod transitions;
mod trial;
mod unseen_changes;
mod updates;
