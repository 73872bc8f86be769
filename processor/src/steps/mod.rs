//! The steps. Each gets the slots that it applies to, all at once, and edits or fails them in place.

mod call_once;
mod index;
mod lookup;
mod meta;
mod plugin;
mod scripts;

pub use call_once::CallOnce;
pub use lookup::{full_document, lookup};
pub use plugin::Plugin;
pub use scripts::{filter, map, transform};
