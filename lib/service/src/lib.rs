//! What every service shares: flags, telemetry, health and shutdown.

mod health;
mod logs;
pub mod metrics;
mod process;
mod server;
pub mod spans;
mod tls;
#[cfg(windows)]
pub mod windows;

pub use health::Readiness;
pub use logs::{BARS, LogFlags, print_warnings};
pub use process::{Usage, shutdown_signal, start};
pub use server::Server;
