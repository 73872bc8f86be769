//! One route's match: its conditions, its script, `follow` and `when`.
//!
//! The router decides most events. One whose match is slow or fails is *deferred*: it goes undecided to the route's next
//! queue, in its place among the others, and that queue's reader decides it through [`Matching`]. So the wait, and any
//! dead letter, are that route's alone.

mod case;
mod explain;
mod finisher;
mod follow;
mod line;
mod rule;
mod searches;
mod stage;

pub use case::{Batch, Case, State};
pub use explain::Explanation;
pub use follow::{Followed, Store};
pub use rule::{Conclusion, Decision, Rule};
pub use stage::Matching;
