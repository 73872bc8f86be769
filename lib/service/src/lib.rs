//! What every service shares: flags, telemetry, health and shutdown.
