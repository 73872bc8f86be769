//! Every key of the config, with its shape, default and description. Sinks and steps bring their own. The checker takes
//! known keys and defaults from here, and so do the JSON Schema and the reference page.

mod key;
mod reference;
pub(crate) mod root;
pub(crate) mod route;
mod schema;

pub use key::*;
pub use reference::reference;
pub use schema::schema;
