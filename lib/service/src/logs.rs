//! Logs on stderr, as text or JSON.

use std::{
    fmt::Display,
    io::{self, IsTerminal, Write},
    sync::{LazyLock, OnceLock},
};

use indicatif::MultiProgress;
use tracing_subscriber::{EnvFilter, filter::filter_fn, fmt, prelude::*};

/// The progress bars of this process. On a terminal they stay below the log.
pub static BARS: LazyLock<MultiProgress> = LazyLock::new(MultiProgress::new);
static INSTALLED: OnceLock<Format> = OnceLock::new();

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
        INSTALLED.get_or_init(|| self.log_format);
        let lines = fmt::layer().with_writer(|| AboveBars).with_target(false);
        let lines = match self.log_format {
            Format::Text => lines.with_ansi(io::stderr().is_terminal()).boxed(),
            Format::Json => lines.json().flatten_event(true).boxed(),
        };
        // The libraries' own logs can hold credentials and documents, whatever the level.
        let ours = filter_fn(|line| line.target().starts_with("opgate"));
        tracing_subscriber::registry().with(EnvFilter::new(&self.log_level)).with(lines.with_filter(ours)).init();
    }
}

/// Writes each to stderr as a line that begins with `warning:`. In a JSON log, that line is a record's message.
pub fn print_warnings(warnings: impl IntoIterator<Item = impl Display>) {
    for warning in warnings {
        match INSTALLED.get() {
            Some(Format::Json) => tracing::warn!("warning: {warning}"),
            Some(Format::Text) | None => drop(AboveBars.write(format!("warning: {warning}\n").as_bytes())),
        }
    }
}

struct AboveBars;

impl Write for AboveBars {
    fn write(&mut self, line: &[u8]) -> io::Result<usize> {
        // A log on a full disk loses lines, and stops nothing.
        drop(BARS.suspend(|| io::stderr().write_all(line)));
        Ok(line.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

fn checked_filter(text: &str) -> Result<String, tracing_subscriber::filter::ParseError> {
    EnvFilter::try_new(text).map(|_| text.to_owned())
}
