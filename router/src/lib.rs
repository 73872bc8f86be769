//! Decides which routes each change belongs to.
