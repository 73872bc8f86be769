//! MongoDB's query language, on raw BSON.

mod answer;
mod bits;
mod error;
mod matcher;
mod parse;
mod pattern;
mod query_index;
mod update;

use std::{fmt, sync::Arc};

use bson::{Document, RawDocument, RawDocumentBuf};

use self::matcher::Condition;
pub(crate) use self::matcher::Operand;
pub use self::{
    answer::{Answer, Undecided},
    error::QueryError,
    parse::type_name,
    query_index::QueryIndex,
};
use crate::{Doc, Value};

/// A compiled query. It matches the documents that `find` would return, without a collation.
#[derive(Clone)]
pub struct Query {
    source: Doc,
    condition: Arc<Condition>,
}

impl Query {
    pub fn compile(query: &RawDocument) -> Result<Self, QueryError> {
        Ok(Self { condition: Arc::new(parse::query(query.into(), 0)?), source: query.to_owned().into() })
    }

    pub fn from_document(query: &Document) -> Result<Self, QueryError> {
        Self::compile(&RawDocumentBuf::try_from(query).map_err(|error| QueryError::Syntax(error.to_string()))?)
    }

    pub fn matches(&self, document: &RawDocument) -> Answer {
        self.condition.holds(document.into())
    }

    /// Whether the document matched just after an update, as far as the update's changes and key tell.
    ///
    /// For a path that they do not decide, `unchanged` may give a document in which that path is as it was then.
    pub fn matches_update<'d>(
        &self,
        changes: &RawDocument,
        key: Option<&RawDocument>,
        unchanged: impl Fn(&[String]) -> Option<&'d RawDocument>,
    ) -> Answer {
        let key = key.map_or(Value::NULL, Value::from);
        self.condition.combine(&|path, test| {
            let elsewhere = || Some(test.in_document(unchanged(path)?.into(), path));
            update::answer(path, test, changes.into(), key).or_else(elsewhere).unwrap_or(Err(Undecided::UnknownField))
        })
    }

    /// The paths that it reads, split at their dots. A path may come more than once.
    pub fn paths(&self) -> impl Iterator<Item = &[String]> {
        self.condition.fields().into_iter().map(|(path, _)| path)
    }

    /// PCRE2's error for each regular expression that loaded only because an earlier release accepted it.
    pub fn outdated_patterns(&self) -> impl Iterator<Item = &str> {
        self.condition.patterns().into_iter().filter_map(|pattern| pattern.refusal.as_deref())
    }

    /// Whether it has a regular expression whose search can take far longer than reading the document.
    pub fn may_be_slow(&self) -> bool {
        self.condition.patterns().iter().any(|pattern| pattern.may_be_slow)
    }

    /// A copy that is always quick, and leaves undecided whatever depends on such a search.
    pub fn without_slow_searches(&self) -> Self {
        let copy = Self::compile(&self.source).expect("it compiled before");
        copy.condition
            .patterns()
            .into_iter()
            .filter(|pattern| pattern.may_be_slow)
            .for_each(|slow| slow.skip_searches());
        copy
    }

    /// The query as it was given.
    pub fn source(&self) -> &RawDocument {
        &self.source
    }
}

impl PartialEq for Query {
    fn eq(&self, other: &Self) -> bool {
        self.source == other.source
    }
}

impl Eq for Query {}

impl fmt::Debug for Query {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.source.value().fmt(f)
    }
}

/// What a query matches is tested against a real server, in the end-to-end suite.
#[cfg(test)]
mod tests {
    use bson::{doc, rawdoc};

    use super::*;

    #[test]
    fn an_unsupported_operator_is_named() {
        for (query, name) in [
            (doc! {"$where": "true"}, "$where"),
            (doc! {"$or": [{"a": {"$elemMatch": {"b": {"$near": 1}}}}]}, "$near"),
            (doc! {"a": {"$gt": 1, "b": 2}}, "b"),
        ] {
            assert_eq!(Query::from_document(&query), Err(QueryError::Operator(name.into())));
        }
    }

    #[test]
    fn deep_nesting_is_refused() {
        let deep = (0..2000).fold(rawdoc! {"$gt": 1}, |inner, _| rawdoc! {"$not": inner});
        assert_eq!(Query::compile(&rawdoc! {"a": deep}), Err(QueryError::TooDeep));
    }

    fn search(pattern: &str, text: &str) -> Answer {
        Query::from_document(&doc! {"a": {"$regex": pattern}}).unwrap().matches(&rawdoc! {"a": text})
    }

    #[test]
    fn a_pattern_is_found_at_either_end_of_a_long_string() {
        let filler = "x ".repeat(600_000);
        for pattern in [r"\bcat\b", "(cat$|dog$|^cat)", r".*\bcat\b.*"] {
            assert_eq!(search(pattern, &format!("{filler}cat")), Ok(true), "{pattern}");
            assert_eq!(search(pattern, &format!("cat {filler}")), Ok(true), "{pattern}");
        }
    }

    #[test]
    fn a_search_that_reaches_a_limit_is_undecided_unless_the_rest_of_the_query_decides() {
        let (slow, document) =
            (doc! {"$regex": "(*LIMIT_MATCH=999)^(a+)+$"}, rawdoc! {"a": "a".repeat(40) + "!", "n": 1});
        for (query, expected) in [
            (doc! {"a": &slow}, Err(Undecided::SearchLimit)),
            (doc! {"a": {"$not": &slow}}, Err(Undecided::SearchLimit)),
            (doc! {"a": &slow, "n": 2}, Ok(false)),
            (doc! {"$or": [{"a": &slow}, {"n": 1}]}, Ok(true)),
        ] {
            assert_eq!(Query::from_document(&query).unwrap().matches(&document), expected, "{query}");
        }
        assert_eq!(search("^(a|b)*$", &"ab".repeat(1 << 20)), Err(Undecided::SearchLimit), "memory is limited too");
    }

    #[test]
    fn a_pattern_counts_as_slow_unless_it_is_plainly_linear() {
        let query = |pattern: &str| Query::from_document(&doc! {"a": {"$regex": pattern}, "n": 1}).unwrap();
        for pattern in ["^abc", r"\bcat\b", "cat|dog", r"^\d+$", "^https?://.*", "(a|b)c"] {
            assert!(!query(pattern).may_be_slow(), "{pattern}");
        }
        for pattern in ["a+b", "^a|b+c", "^(a|a)+$", "^.*a.*b", "a?a?a?a?aaaa", "a(?R)?b", "(?m)^a.*b", "a{1,999}b"] {
            assert!(query(pattern).may_be_slow(), "{pattern}");
        }
        let (whole, document) = (query("a+b"), rawdoc! {"a": "ab", "n": 1});
        let quick = whole.without_slow_searches();
        assert_eq!((whole.matches(&document), quick.matches(&document)), (Ok(true), Err(Undecided::NotSearched)));
        let changes = rawdoc! {"updated": {"a": "ab"}};
        assert_eq!(quick.matches_update(&changes, None, |_| None), Err(Undecided::UnknownField));
    }

    #[test]
    fn a_pattern_that_only_the_first_release_accepted_still_loads() {
        for (pattern, text, expected) in [
            (r"^caf\u00e9(?!s) \u00e0$", "café à", Ok(true)),
            (r"^[\w-.]+@[+-\d]\w-\w$", "a-b.c@-a-b", Ok(true)),
            (r"^[\w-.]+$", "é", Ok(false)),
            (r"^\p{Letter}\u{e9}$", "té", Ok(true)),
            (r"(?<=a+)b", "ab", Err(Undecided::InvalidPattern)),
        ] {
            assert_eq!(search(pattern, text), expected, "{pattern}");
            let query = Query::from_document(&doc! {"a": {"$elemMatch": {"$regex": pattern}}}).unwrap();
            assert_eq!(query.outdated_patterns().count(), 1);
        }
        for pattern in ["(a", "a)", "[a", "*a", "[b-a]", r"a\", r"\u00e9("] {
            let compiled = Query::from_document(&doc! {"a": {"$regex": pattern}});
            assert!(matches!(compiled, Err(QueryError::Regex(_))), "{pattern}");
        }
    }

    #[test]
    fn a_bit_test_needs_a_mask_or_positions() {
        for operand in bson::bson!([-1, 1.5, "1", [-1], [1.5], ["1"], [1_i64 << 31], null]).as_array().unwrap() {
            let compiled = Query::from_document(&doc! {"a": {"$bitsAnySet": operand}});
            assert!(matches!(compiled, Err(QueryError::Operand { .. })), "{operand}");
        }
    }
}
