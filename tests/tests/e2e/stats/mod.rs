//! Statistics and the console.
