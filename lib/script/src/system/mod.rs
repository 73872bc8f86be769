//! What workers need from the operating system: clocks that notice slow code, priorities that keep it from delaying
//! everything else on the machine, and a process that Ctrl-C does not reach.

#[cfg(unix)]
mod unix;
#[cfg(windows)]
mod windows;

#[cfg(unix)]
pub use unix::*;
#[cfg(windows)]
pub use windows::*;
