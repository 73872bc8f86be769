//! The include and exclude lists as a route's `match`.
//!
//! Each item is a regular expression that must match a whole name, in any case. So even plain names become
//! `namespace_regex`: `namespace` would miss a collection whose name the list spells in another case.

use regex::Regex;
use serde_json::{Map, Value, json};

use super::settings::{Settings, escaped};

pub fn matcher(settings: &mut Settings) -> Map<String, Value> {
    let is_literal = settings.choice("filters.match.mode", &["regex", "literal"]) == "literal";
    let [mut databases, mut collections, not_databases, not_collections] =
        ["database.include.list", "collection.include.list", "database.exclude.list", "collection.exclude.list"]
            .map(|key| patterns(settings, key, is_literal));
    let scope = settings.choice("capture.scope", &["deployment", "database", "collection"]);
    // Debezium gives the target to the driver, so its case does count.
    let target = settings.list("capture.target").pop().filter(|_| scope != "deployment");
    if let Some(target) = &target {
        let list = std::mem::take(if scope == "database" { &mut databases } else { &mut collections });
        if !list.is_empty() && !includes(&list, target) {
            settings.notes.undecided("capture.target: the include list leaves it out, and the route takes it");
        }
    }
    if !databases.is_empty() && !collections.is_empty() {
        match in_both(&collections, &databases).filter(|both| !both.is_empty()) {
            Some(both) => collections = both,
            None => settings.notes.undecided(
                "database.include.list: a route has one `namespace_regex`, which is the collections'; narrow it to these databases",
            ),
        }
    }

    let in_databases = |list: &[String]| (!list.is_empty()).then(|| format!(r"^{}\.", any_of(list)));
    let whole = |list: &[String]| (!list.is_empty()).then(|| format!("^{}$", any_of(list)));
    let included = whole(&collections).or_else(|| in_databases(&databases));
    if included.is_some() {
        settings.notes.differs(
            "`namespace_regex` ignores case, as Debezium's lists did, so the source reads other collections' changes \
             too. `namespace` with the exact names reads less.",
        );
    }
    let names = target.or_else(|| included.is_none().then(|| "*".to_owned()));
    let excluded = Vec::from_iter(in_databases(&not_databases).into_iter().chain(whole(&not_collections))).join("|");
    let keys = [("namespace", names), ("namespace_regex", included), ("exclude_regex", Some(excluded))];
    let given = keys.into_iter().filter_map(|(key, text)| Some((key, text.filter(|text| !text.is_empty())?)));
    given.map(|(key, text)| (key.to_owned(), json!(escaped(&text)))).collect()
}

fn patterns(settings: &mut Settings, key: &str, is_literal: bool) -> Vec<String> {
    let mut patterns = settings.list(key);
    if is_literal {
        return patterns.iter().map(|name| regex::escape(name)).collect();
    }
    let count = patterns.len();
    patterns.retain(|pattern| Regex::new(pattern).is_ok());
    if patterns.len() < count {
        settings.notes.undecided(&format!(
            "{key}: an expression was left out, because it is not valid or needs look-around; write it into `match`"
        ));
    }
    patterns
}

fn any_of(patterns: &[String]) -> String {
    format!("(?i:{})", patterns.join("|"))
}

fn includes(patterns: &[String], name: &str) -> bool {
    Regex::new(&format!("^{}$", any_of(patterns))).is_ok_and(|list| list.is_match(name))
}

/// Patterns for the collections that are in both lists. None unless each of `collections` spells its database.
fn in_both(collections: &[String], databases: &[String]) -> Option<Vec<String>> {
    // A `|` outside a group could name another database, and a leading `*` would repeat the dot.
    let (db, dot, group) = (r"(?:[\w-]|\\-)+", r"(?:\\\.|\[\.\]|\.)", r"\([^()]*\)");
    let collection = format!("(?:[^*+?{{|()]|{group})(?:[^|()]|{group})*");
    let parts = Regex::new(&format!(r"^\^?({db})(?:\.[*+]\$?|{dot}({collection}))$")).ok()?;
    let mut both = Vec::new();
    for pattern in collections {
        let found = parts.captures(pattern)?;
        let db = found[1].replace('\\', "");
        match found.get(2) {
            Some(collection) if includes(databases, &db) => both.push(format!(r"{db}\.{}", collection.as_str())),
            Some(_) => {}
            // `shop.*` also matches `shop2.orders`.
            None => {
                for listed in databases.iter().map(|listed| listed.replace(r"\-", "-")) {
                    if !listed.chars().all(|c| c.is_alphanumeric() || "_-".contains(c)) {
                        return None;
                    }
                    both.extend(
                        listed.to_lowercase().starts_with(&db.to_lowercase()).then(|| format!(r"{listed}\..*")),
                    );
                }
            }
        }
    }
    Some(both)
}

#[cfg(test)]
mod tests {
    use opgate_import::Notes;

    use super::*;

    fn check(lists: &[(&str, &str)], expected: Value) {
        let lists = lists.iter().map(|(key, value)| ((*key).to_owned(), (*value).to_owned()));
        let mut settings = Settings::new(lists.collect(), Notes::new(str::to_owned));
        assert_eq!(Value::from(matcher(&mut settings)), expected);
    }

    #[test]
    fn the_lists_ignore_case_and_the_target_does_not() {
        let (dbs, collections) = ("database.include.list", "collection.include.list");
        check(&[], json!({"namespace": "*"}));
        check(&[(dbs, "a, t_.*")], json!({"namespace_regex": r"^(?i:a|t_.*)\."}));
        check(&[(collections, r"a.b,b.c{1\,2}")], json!({"namespace_regex": "^(?i:a.b|b.c{1,2})$"}));
        check(
            &[(collections, "a.b+"), ("filters.match.mode", "literal")],
            json!({"namespace_regex": r"^(?i:a\.b\+)$"}),
        );
        check(
            &[("capture.scope", "database"), ("capture.target", "a-b"), (dbs, "A.*"), (collections, ".*c")],
            json!({"namespace": "a-b", "namespace_regex": "^(?i:.*c)$"}),
        );
        check(
            &[("database.exclude.list", "a"), ("collection.exclude.list", "b.c")],
            json!({"namespace": "*", "exclude_regex": r"^(?i:a)\.|^(?i:b.c)$"}),
        );
    }

    #[test]
    fn a_collection_must_be_in_both_include_lists() {
        let both = |collections: &str, databases: &str| {
            let [collections, databases] =
                [collections, databases].map(|list| Vec::from_iter(list.split(',').map(String::from)));
            in_both(&collections, &databases).map(|both| both.join(","))
        };
        assert_eq!(both(r"a.b,c.d,a\.(e|f)_.*,a[.]g", "A").unwrap(), r"a\.b,a\.(e|f)_.*,a\.g");
        assert_eq!(both("a.*", "A,a2,b").unwrap(), r"A\..*,a2\..*");
        for (collections, databases) in [(r".*\.b", "a"), ("a.b|c.d", "a"), ("a.*", "a.*"), ("a.*b", "a")] {
            assert_eq!(both(collections, databases), None, "{collections}");
        }
    }
}
