//! The include and exclude lists as a route's `match`.
//!
//! Each item is a regular expression that must match a whole name, in any case. Where all items of a list only spell
//! names, they become `namespace`, so that the source watches no more than it must.

use regex::Regex;
use serde_json::{Map, Value, json};

use super::settings::{Settings, escaped};

pub fn matcher(settings: &mut Settings) -> Map<String, Value> {
    let is_literal = settings.choice("filters.match.mode", &["regex", "literal"]) == "literal";
    let [mut databases, mut collections, not_databases, not_collections] =
        ["database.include.list", "collection.include.list", "database.exclude.list", "collection.exclude.list"]
            .map(|key| patterns(settings, key, is_literal));
    let scope = settings.choice("capture.scope", &["deployment", "database", "collection"]);
    let target = settings.list("capture.target").pop().filter(|_| scope != "deployment");
    if let Some(target) = target {
        let list = if scope == "database" { &mut databases } else { &mut collections };
        if !list.is_empty() && !Regex::new(&format!("^{}$", any_of(list))).is_ok_and(|list| list.is_match(&target)) {
            settings.notes.undecided("capture.target: the include list leaves it out, and the route takes it");
        }
        *list = vec![regex::escape(&target)];
    }

    let in_databases = |list: &[String]| format!(r"^{}\.", any_of(list));
    let whole = |list: &[String]| format!("^{}$", any_of(list));
    let (names, regex) = match (spelt(&collections, true), spelt(&databases, false)) {
        (Some(names), listed) => {
            let is_listed = |name: &String| listed.iter().flatten().any(|db| name.starts_with(&format!("{db}.")));
            let is_narrowed = !databases.is_empty() && !names.iter().all(is_listed);
            (Some(names), is_narrowed.then(|| in_databases(&databases)))
        }
        (None, listed) if !collections.is_empty() => {
            if listed.is_none() && !databases.is_empty() {
                settings.notes.undecided(
                    "database.include.list: a route has one `namespace_regex`, which is the collections'; narrow it to these databases",
                );
            }
            (listed, Some(whole(&collections)))
        }
        (None, None) if !databases.is_empty() => (None, Some(in_databases(&databases))),
        (None, listed) => (listed.or_else(|| Some(vec!["*".to_owned()])), None),
    };
    let mut matcher = Map::new();
    if let Some(names) = names {
        if names != ["*"] {
            settings
                .notes
                .differs("Debezium's lists ignored case, and `namespace` does not. Check each name's spelling.");
        }
        matcher.insert("namespace".into(), json!(names));
    }
    matcher.extend(regex.map(|regex| ("namespace_regex".into(), json!(escaped(&regex)))));
    let mut excluded = Vec::new();
    excluded.extend((!not_databases.is_empty()).then(|| in_databases(&not_databases)));
    excluded.extend((!not_collections.is_empty()).then(|| whole(&not_collections)));
    if !excluded.is_empty() {
        matcher.insert("exclude_regex".into(), json!(escaped(&excluded.join("|"))));
    }
    matcher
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

/// None if the list is empty, or one of its patterns needs a regular expression.
fn spelt(patterns: &[String], has_collection: bool) -> Option<Vec<String>> {
    let names: Option<Vec<_>> = patterns.iter().map(|pattern| wildcard(pattern, has_collection)).collect();
    names.filter(|names| !names.is_empty())
}

/// The pattern with `*` wildcards. A bare dot in a collection's name is taken to mean a dot.
fn wildcard(pattern: &str, has_collection: bool) -> Option<String> {
    let pattern = pattern.trim_start_matches('^').trim_end_matches('$');
    let name = pattern.replace("[.]", "\0").replace(r"\.", "\0").replace(r"\-", "-").replace(".*", "\u{1}");
    if !name.chars().all(|c| c.is_alphanumeric() || "_-.\0\u{1}".contains(c)) {
        return None;
    }
    let name = name.replace('\0', ".").replace('\u{1}', "*");
    match name.split_once('.') {
        // Here `.*` could also match the dot, or a part of the collection.
        Some((db, collection)) if has_collection && !db.contains('*') && !db.is_empty() && !collection.is_empty() => {
            Some(name)
        }
        None if !has_collection => Some(name),
        _ => None,
    }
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
    fn names_become_namespaces_and_the_rest_stays_a_regex() {
        let (dbs, collections) = ("database.include.list", "collection.include.list");
        check(&[], json!({"namespace": ["*"]}));
        check(&[(dbs, "a, t_.*")], json!({"namespace": ["a", "t_*"]}));
        check(&[(dbs, "a|b")], json!({"namespace_regex": r"^(?i:a|b)\."}));
        check(&[(collections, r"a.b,a\.c_.*,a[.]d"), (dbs, "a")], json!({"namespace": ["a.b", "a.c_*", "a.d"]}));
        check(
            &[(collections, "a.b,c.d"), (dbs, "a")],
            json!({"namespace": ["a.b", "c.d"], "namespace_regex": r"^(?i:a)\."}),
        );
        check(
            &[(collections, r"a.*,b.c{1\,2}"), (dbs, "a")],
            json!({"namespace": ["a"], "namespace_regex": "^(?i:a.*|b.c{1,2})$"}),
        );
        check(
            &[(collections, "a.b+"), ("filters.match.mode", "literal")],
            json!({"namespace_regex": r"^(?i:a\.b\+)$"}),
        );
        check(&[("capture.scope", "database"), ("capture.target", "a-b")], json!({"namespace": ["a-b"]}));
        check(
            &[("database.exclude.list", "a"), ("collection.exclude.list", "b.c")],
            json!({"namespace": ["*"], "exclude_regex": r"^(?i:a)\.|^(?i:b.c)$"}),
        );
    }
}
