//! Control, sharing work and telemetry.
