//! The kinds of sink, one module each.

pub(crate) mod elastic;
pub(crate) mod stats;
