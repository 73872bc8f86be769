//! Parses a config and checks it into a plan.
