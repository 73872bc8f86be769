//! Counts events into time buckets.
