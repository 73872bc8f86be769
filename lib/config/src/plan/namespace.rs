//! `db.collection` with `*` wildcards.

use std::{fmt, str::FromStr};

/// `shop.orders`, `shop.*`, `*.orders`, `tenant_*.log_*`. A bare `shop` means `shop.*`.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct NamespacePattern {
    db: String,
    collection: String,
}

#[derive(Debug, PartialEq, thiserror::Error)]
pub enum NamespaceError {
    #[error("a namespace needs a name on each side of its dot")]
    Empty,
    #[error("a database name cannot contain {0:?}")]
    InDatabase(char),
    #[error("a collection name cannot contain {0:?}")]
    InCollection(char),
    #[error("a namespace is at most 255 bytes long")]
    TooLong,
}

impl NamespacePattern {
    /// An empty `collection` stands for the database itself, which matches if any collection of it could.
    pub fn matches(&self, db: &str, collection: &str) -> bool {
        fits(&self.db, db) && (collection.is_empty() || fits(&self.collection, collection))
    }

    /// False only if no collection can match both.
    pub fn may_overlap(&self, other: &Self) -> bool {
        let meet =
            |one: &str, other: &str| fits(one, other) || fits(other, one) || (one.contains('*') && other.contains('*'));
        meet(&self.db, &other.db) && meet(&self.collection, &other.collection)
    }

    /// The database, unless that part has a wildcard.
    pub fn db(&self) -> Option<&str> {
        Some(self.db.as_str()).filter(|db| !db.contains('*'))
    }

    /// The collection, unless that part has a wildcard.
    pub fn collection(&self) -> Option<&str> {
        Some(self.collection.as_str()).filter(|collection| !collection.contains('*'))
    }

    /// The two parts as written, wildcards included.
    pub fn parts(&self) -> (&str, &str) {
        (&self.db, &self.collection)
    }
}

/// Wildcard matching. The first occurrence of each middle piece is enough, so no name can cause backtracking.
fn fits(pattern: &str, name: &str) -> bool {
    let Some((first, rest)) = pattern.split_once('*') else { return pattern == name };
    let (middle, last) = rest.rsplit_once('*').unwrap_or(("", rest));
    let between = name.strip_prefix(first).and_then(|name| name.strip_suffix(last));
    between.and_then(|name| middle.split('*').try_fold(name, |name, piece| Some(name.split_once(piece)?.1))).is_some()
}

impl FromStr for NamespacePattern {
    type Err = NamespaceError;

    fn from_str(text: &str) -> Result<Self, NamespaceError> {
        let (db, collection) = text.split_once('.').unwrap_or((text, "*"));
        if db.is_empty() || collection.is_empty() {
            return Err(NamespaceError::Empty);
        }
        if text.len() > 255 {
            return Err(NamespaceError::TooLong);
        }
        if let Some(bad) = db.chars().find(|c| c.is_control() || "/\\ \"$".contains(*c)) {
            return Err(NamespaceError::InDatabase(bad));
        }
        if let Some(bad) = collection.chars().find(|c| "\0$".contains(*c)) {
            return Err(NamespaceError::InCollection(bad));
        }
        Ok(Self { db: db.to_owned(), collection: collection.to_owned() })
    }
}

impl fmt::Display for NamespacePattern {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}.{}", self.db, self.collection)
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn the_first_dot_divides_database_from_collection() {
        let pattern: NamespacePattern = "*.files".parse().unwrap();
        assert!(pattern.matches("shop", "files"));
        assert!(!pattern.matches("shop", "fs.files"));
        assert!("shop".parse::<NamespacePattern>().unwrap().matches("shop", "fs.files"));
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: proptest::test_runner::RngSeed::Fixed(1), ..Default::default() })]
        #[test]
        fn wildcards_agree_with_a_regex(pattern in "[ab*]{0,6}", name in "[ab]{0,6}") {
            let regex = regex::Regex::new(&format!("^{}$", pattern.replace('*', ".*"))).unwrap();
            prop_assert_eq!(fits(&pattern, &name), regex.is_match(&name));
        }
    }
}
