//! Where statistics are stored.
