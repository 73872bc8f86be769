//! Configs, the examples and the monstache import.
