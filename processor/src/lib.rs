//! Runs the steps of each route.
