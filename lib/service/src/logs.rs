//! Logs on stderr, as text or JSON.

use std::io::{self, IsTerminal};

use tracing_subscriber::{EnvFilter, filter::filter_fn, fmt, prelude::*};

#[derive(clap::Args, Clone, Debug)]
pub struct LogFlags {
    /// How log lines are written
    #[arg(long, env = "OPGATE_LOG_FORMAT", default_value = "text")]
    log_format: Format,
    /// The least severe level to log, or a filter such as `info,opgate_bus=debug`
    #[arg(long, env = "OPGATE_LOG_LEVEL", default_value = "info", value_parser = checked_filter)]
    log_level: String,
}

#[derive(clap::ValueEnum, Clone, Copy, Debug)]
enum Format {
    Text,
    Json,
}

impl LogFlags {
    pub fn install(&self) {
        let lines = fmt::layer().with_writer(io::stderr).with_target(false);
        let lines = match self.log_format {
            Format::Text => lines.with_ansi(io::stderr().is_terminal()).boxed(),
            Format::Json => lines.json().flatten_event(true).boxed(),
        };
        // The libraries' own logs can hold credentials and documents, whatever the level.
        let ours = filter_fn(|line| line.target().starts_with("opgate"));
        tracing_subscriber::registry().with(EnvFilter::new(&self.log_level)).with(lines.with_filter(ours)).init();
    }
}

fn checked_filter(text: &str) -> Result<String, tracing_subscriber::filter::ParseError> {
    EnvFilter::try_new(text).map(|_| text.to_owned())
}
