//! Which events a route takes, and the commands that try it.
