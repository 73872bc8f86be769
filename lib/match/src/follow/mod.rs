//! What a route remembers of each document: for `follow`, whether it has matched; for `when`, whether it matches now.

mod followed;
mod membership;
#[cfg(test)]
mod model_tests;
mod spans;
mod store;
mod transitions;

pub use followed::Followed;
pub use store::Store;
