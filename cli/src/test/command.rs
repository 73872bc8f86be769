//! `opgate test`.

use std::{path::PathBuf, process::ExitCode};

use opgate_service::LogFlags;

use super::{compare, dry_run};
use crate::print;

#[derive(clap::Args)]
pub struct Test {
    /// The config
    #[arg(short, long, env = "OPGATE_CONFIG", default_value = "opgate.yaml", value_name = "FILE")]
    config: PathBuf,
    #[command(flatten)]
    log: LogFlags,
}

impl Test {
    pub async fn run(self) -> anyhow::Result<ExitCode> {
        // Shows what scripts write to their console.
        self.log.install();
        let (_, plan) = opgate_control::read_config(&self.config)?;
        if plan.tests.is_empty() {
            eprintln!("{} has no `tests`", self.config.display());
        }
        let mut failed = 0;
        for test in &plan.tests {
            let dry_run::Results { actions, waiting } = dry_run::run(&plan.with_answers(&test.answers)?, test).await?;
            let differences = compare::differences(&test.expect, &actions);
            failed += usize::from(!differences.is_empty());
            match differences.is_empty() {
                true => print(&format!("ok      {}\n", test.name))?,
                false => print(&format!(
                    "FAILED  {} ({}:{})\n{differences}{waiting}",
                    test.name,
                    self.config.display(),
                    test.line
                ))?,
            }
        }
        print(&format!("{} passed, {failed} failed\n", plan.tests.len() - failed))?;
        Ok(if failed == 0 { ExitCode::SUCCESS } else { ExitCode::FAILURE })
    }
}
