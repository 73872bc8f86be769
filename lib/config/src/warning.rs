//! Warnings about settings that are valid but probably mistakes.

use std::{fmt, ops::Deref};

use crate::{Problem, sample::Assumption};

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
