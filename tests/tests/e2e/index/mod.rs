//! An index stays equal to its route.
