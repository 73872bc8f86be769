//! Commands that write and check a config.

mod init;
mod sample;
mod validate;

use std::{path::PathBuf, process::ExitCode};

use opgate_config::{ConfigSource, Plan, Problem, Problems};
use opgate_import::Imported;

#[derive(clap::Subcommand)]
pub enum Command {
    /// Write a starter config
    Init {
        /// The file to create; one that exists is never overwritten
        #[arg(short, long, value_name = "FILE", default_value = "opgate.yaml")]
        config: PathBuf,
    },
    /// Check a config, and report every problem in it
    Validate {
        /// The config
        #[arg(short, long, value_name = "FILE", env = "OPGATE_CONFIG", default_value = "opgate.yaml")]
        config: PathBuf,
        /// Also check that MongoDB and every endpoint can be reached and used, and compare queries with a sample
        #[arg(long)]
        connect: bool,
        /// Exit with 1 if there is any warning
        #[arg(long)]
        strict: bool,
    },
    /// Print the config's JSON Schema
    Schema,
    /// Turn another tool's config into Opgate's
    #[command(subcommand)]
    Import(Import),
}

#[derive(clap::Subcommand)]
pub enum Import {
    /// Print a monstache 6 config as Opgate YAML, and list what will behave differently
    Monstache {
        /// monstache's TOML file
        file: PathBuf,
    },
    /// Print a Debezium MongoDB connector's config as Opgate YAML, and list what will behave differently
    Debezium {
        /// The connector's JSON or properties file
        file: PathBuf,
    },
}

impl Command {
    pub async fn run(self) -> anyhow::Result<ExitCode> {
        match self {
            Self::Init { config } => init::run(&config),
            Self::Validate { config, connect, strict } => validate::run(&config, connect, strict).await,
            Self::Schema => crate::print(&format!("{:#}\n", opgate_config::schema())).map(|()| ExitCode::SUCCESS),
            Self::Import(Import::Monstache { file }) => print_import(opgate_monstache::import(&file)),
            Self::Import(Import::Debezium { file }) => print_import(opgate_debezium::import(&file)),
        }
    }
}

fn print_import(result: Result<Imported, Problem>) -> anyhow::Result<ExitCode> {
    let imported = match result {
        Ok(imported) => imported,
        Err(problem) => return Ok(bad_config(&problem.into())),
    };
    crate::print(&imported.yaml)?;
    eprint!("{}", imported.notes);
    Ok(match Plan::check(&ConfigSource::from_text("<output>", imported.decided)) {
        Ok(_) => ExitCode::SUCCESS,
        // A template's variables need values only where the config runs.
        Err(problems) if problems.0.iter().all(|it| it.message.contains("needs the environment variable")) => {
            ExitCode::SUCCESS
        }
        Err(problems) => bad_config(&problems),
    })
}

fn bad_config(problems: &Problems) -> ExitCode {
    eprintln!("{problems}");
    ExitCode::from(2)
}
