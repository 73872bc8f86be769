//! `follow`: which documents have matched, and so keep matching.

mod followed;
mod spans;
mod store;

pub use followed::Followed;
pub use store::Store;
