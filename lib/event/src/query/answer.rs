//! Three-valued logic: a condition holds, fails, or cannot be decided.

/// Whether a condition holds.
pub type Answer = Result<bool, Undecided>;

/// Why a query has no answer. Of several reasons, the one listed last is reported.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, thiserror::Error)]
pub enum Undecided {
    #[error("a regular expression that may be slow was left out")]
    NotSearched,
    #[error("the query reads a field whose value at the time of the update is not known")]
    UnknownField,
    #[error("a regular expression reached the search limit")]
    SearchLimit,
    #[error("PCRE2 cannot compile one of the regular expressions")]
    InvalidPattern,
}

impl Undecided {
    pub fn fix(self) -> &'static str {
        match self {
            Self::NotSearched => "run the whole query",
            Self::UnknownField => "turn on the collection's `changeStreamPreAndPostImages`",
            Self::SearchLimit => "simplify the pattern: nested repeats, as in `(a+)+`, are the usual cause",
            Self::InvalidPattern => "rewrite the pattern that `opgate validate` warns of",
        }
    }
}

/// One true answer decides, even after some that are undecided.
pub fn any(answers: impl IntoIterator<Item = Answer>) -> Answer {
    let mut undecided = None;
    for answer in answers {
        match answer {
            Ok(true) => return Ok(true),
            Ok(false) => {}
            Err(reason) => undecided = undecided.max(Some(reason)),
        }
    }
    undecided.map_or(Ok(false), Err)
}

/// One false answer decides, even after some that are undecided.
pub fn all(answers: impl IntoIterator<Item = Answer>) -> Answer {
    not(any(answers.into_iter().map(not)))
}

pub fn or(first: Answer, second: impl FnOnce() -> Answer) -> Answer {
    if first == Ok(true) { first } else { any([first, second()]) }
}

pub fn not(answer: Answer) -> Answer {
    answer.map(|holds| !holds)
}
