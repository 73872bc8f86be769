//! Why a script could not be used, or failed for one call.

use std::time::Duration;

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{message}{}", line.map(|line| format!(" (line {line} of the script)")).unwrap_or_default())]
pub struct CompileError {
    pub message: String,
    /// Counted from 1, within the script.
    pub line: Option<usize>,
}

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error, serde::Serialize, serde::Deserialize)]
pub enum ScriptError {
    #[error("the script threw {message}{}", line.map(|line| format!(" (line {line})")).unwrap_or_default())]
    Threw { message: String, line: Option<usize> },
    #[error("the script ran for longer than its `timeout` of {0:?}")]
    Timeout(Duration),
    #[error("the script needed more than its `max_memory` of {:.1} MiB", *.0 as f64 / f64::from(1 << 20))]
    Memory(usize),
    #[error("the script returned undefined")]
    Undefined,
    #[error("the script does not yield a function")]
    NoFunction,
    /// Reported even if the script caught the exception, because its answer rests on a read that never happened.
    #[error("a script's find helper could not read MongoDB: {0}")]
    Outage(String),
    #[error("the script's process ended unexpectedly ({0})")]
    Crashed(String),
    #[error("cannot start a worker for scripts: {0}")]
    NoWorker(String),
}

impl ScriptError {
    /// Whether neither the script nor the event is at fault, so that the call must be retried later.
    pub fn is_outage(&self) -> bool {
        matches!(self, Self::Outage(_) | Self::NoWorker(_))
    }

    pub fn fix(&self) -> &'static str {
        match self {
            Self::Threw { .. } => "fix the script, or make it handle this kind of event",
            Self::Timeout(_) => "look for a loop that does not end, or raise `timeout`",
            Self::Memory(_) => "keep less data in the script, or raise `max_memory`",
            Self::Undefined => "return a value on every path; an arrow function returns an object as `e => ({…})`",
            Self::NoFunction => "write a function expression, assign one to `module.exports`, or `export default` one",
            Self::Outage(_) => "check that the source is reachable and that its user may read the collection",
            Self::Crashed(_) => "look for very deep or very large values, and check that the machine has free memory",
            Self::NoWorker(_) => "check the limits on open files, processes and memory",
        }
    }

    /// Whether the script was stopped at an arbitrary point, so that its variables cannot be trusted.
    pub(crate) fn spoils_engine(&self) -> bool {
        matches!(self, Self::Timeout(_) | Self::Memory(_) | Self::Outage(_))
    }
}

impl From<ScriptError> for CompileError {
    fn from(error: ScriptError) -> Self {
        match error {
            ScriptError::Threw { message, line } => Self { message, line },
            other => Self { message: format!("{other}: {}", other.fix()), line: None },
        }
    }
}
