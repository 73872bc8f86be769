//! Scripts and the other steps.
