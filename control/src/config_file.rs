//! Reads the config file that a command names.

use std::path::Path;

use opgate_config::{ConfigSource, Plan};
use opgate_service::Usage;

/// Reads a config, resolves it in this process's environment, and prints its warnings.
pub fn read_config(path: &Path) -> Result<(ConfigSource, Plan), Usage> {
    let config = ConfigSource::read(path).map_err(Usage::new)?;
    let (config, plan) = config.resolve().map_err(Usage::new)?;
    opgate_service::print_warnings(plan.warnings.iter());
    Ok((config, plan))
}
