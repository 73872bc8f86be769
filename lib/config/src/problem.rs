//! What is wrong with a config, where, and what to do about it.

use std::fmt;

/// Never empty; in the order of the file. Prints as a report with its own `error:` lines.
#[derive(Clone, Debug, PartialEq)]
pub struct Problems(pub Vec<Problem>);

/// It quotes no line of the file, since a line may hold a password.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Problem {
    pub file: String,
    /// From 1, as is the column; 0 if the problem is with the whole file.
    pub line: usize,
    pub column: usize,
    pub message: String,
    pub help: String,
}

pub(crate) const QUOTING: &str =
    "a template, a wildcard, a variable or a script needs YAML quotes, as in \"{db}.{collection}\" or \"*.orders\"";

impl Problem {
    pub fn of_file(file: &str, message: impl Into<String>, help: impl Into<String>) -> Self {
        Self { file: file.to_owned(), line: 0, column: 0, message: message.into(), help: help.into() }
    }

    /// Finds the first no-break space where YAML or TOML needs a plain one. Call it once a file has failed to parse:
    /// text pasted from a web page often has them, and the errors that they cause are hard to see.
    pub fn of_no_break_space(file: &str, text: &str) -> Option<Self> {
        text.lines().zip(1..).find_map(|(written, line)| {
            let before = &written[..written.find('\u{a0}')?];
            let is_syntax = !before.contains(['#', '"', '\'']) && before.split_whitespace().count() <= 2;
            let problem = Self::of_file(file, "this is a no-break space (U+00A0)", "replace each with a plain space");
            is_syntax.then(|| Self { line, column: before.chars().count() + 1, ..problem })
        })
    }
}

/// "Did you mean" if one of `known` is close to `given`, and otherwise all of them.
pub(crate) fn suggest<'k>(given: &str, known: impl IntoIterator<Item = &'k str>) -> String {
    let known: Vec<_> = known.into_iter().collect();
    match closest(given, known.iter().copied()) {
        Some(name) => format!("did you mean `{name}`?"),
        None if known.is_empty() => "remove it".to_owned(),
        None => format!("expected one of `{}`", known.join("`, `")),
    }
}

/// The one of `known` that `given` may be a misspelling of.
pub fn closest<'k>(given: &str, known: impl IntoIterator<Item = &'k str>) -> Option<&'k str> {
    let given = given.to_lowercase().replace('-', "_");
    let distances = known.into_iter().map(|name| (strsim::osa_distance(&given, &name.to_lowercase()), name));
    let (distance, name) = distances.min_by_key(|(distance, _)| *distance)?;
    (distance <= name.len().div_ceil(3)).then_some(name)
}

impl From<Problem> for Problems {
    fn from(problem: Problem) -> Self {
        Self(vec![problem])
    }
}

impl fmt::Display for Problem {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "error: {}\n  --> {}", self.message, self.file)?;
        if self.line > 0 {
            write!(f, ":{}:{}", self.line, self.column)?;
        }
        write!(f, "\n  help: {}", self.help)
    }
}

impl fmt::Display for Problems {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0.iter().map(Problem::to_string).collect::<Vec<_>>().join("\n\n"))
    }
}

impl std::error::Error for Problems {}
