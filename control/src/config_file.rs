//! Reads the config file that a command names.

use std::path::Path;

use opgate_config::{ConfigSource, Plan};
use opgate_service::Usage;

/// Reads and checks a config, and prints its warnings.
pub fn read_config(path: &Path) -> Result<(ConfigSource, Plan), Usage> {
    let bundle = ConfigSource::read(path).map_err(Usage::new)?;
    let plan = Plan::check(&bundle).map_err(Usage::new)?;
    opgate_service::print_warnings(plan.warnings.iter());
    Ok((bundle, plan))
}
