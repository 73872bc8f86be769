//! Warnings about settings that are valid but probably mistakes.

use std::{fmt, ops::Deref};

use bson::Bson;

use crate::Problem;

/// A line that holds this comment gets no warning.
pub(crate) const SUPPRESS: &str = "# nowarn";

/// Prints as one line, with the position, the cause and the fix.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Warning(pub Problem);

/// In the order of the file. Any two lists compare equal, because warnings do not affect what a plan does.
#[derive(Clone, Debug, Default)]
pub struct Warnings {
    pub(crate) list: Vec<Warning>,
    /// The assumptions that only a [`Sample`](crate::Sample) can check.
    pub(crate) assumptions: Vec<Assumption>,
}

/// A route's assumption that its documents have a field, or that the field can equal a value.
#[derive(Clone, Debug)]
pub(crate) struct Assumption {
    pub route: String,
    /// Its position in the config, as a `Problem` with no message.
    pub position: Problem,
    pub path: String,
    /// None if only the field is assumed.
    pub value: Option<Bson>,
    /// The value's text, or that inside its Extended JSON, with no variable resolved.
    pub written: Option<String>,
    /// The warning that it got without a sample.
    pub warning: Option<Warning>,
    /// Whether a sample can disprove that warning.
    pub is_guess: bool,
}

impl Warnings {
    pub fn lines(&self) -> Vec<String> {
        self.iter().map(Warning::to_string).collect()
    }
}

impl Deref for Warnings {
    type Target = [Warning];

    fn deref(&self) -> &[Warning] {
        &self.list
    }
}

impl PartialEq for Warnings {
    fn eq(&self, _: &Self) -> bool {
        true
    }
}

impl fmt::Display for Warning {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Problem { file, line, column, message, help } = &self.0;
        f.write_str(file)?;
        if *line > 0 {
            write!(f, ":{line}:{column}")?;
        }
        write!(f, ": {message}; {help}")
    }
}
