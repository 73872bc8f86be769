//! Reads MongoDB, and keeps the state database.
