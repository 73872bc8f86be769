//! `field.exclude.list` as `fields` steps.

use serde_json::{Value, json};

use super::settings::{Settings, escaped};

/// A step for each namespace in the list, whose items are `db.collection.path`. The namespace is in any case, and
/// may have `*`.
pub fn steps(settings: &mut Settings) -> Vec<Value> {
    let mut excluded: Vec<(String, Vec<String>)> = Vec::new();
    for item in settings.list("field.exclude.list") {
        let [db, collection, path] = item.splitn(3, '.').collect::<Vec<_>>()[..] else {
            settings.notes.undecided("field.exclude.list: an item is not `db.collection.field`, and was left out");
            continue;
        };
        let (namespace, path) = (format!("{db}.{collection}"), escaped(path));
        match excluded.iter_mut().find(|(known, _)| *known == namespace) {
            Some((_, paths)) => paths.push(path),
            None => excluded.push((namespace, vec![path])),
        }
    }
    let step = |(namespace, paths): (String, _)| {
        let regex = format!("^(?i:{})$", Vec::from_iter(namespace.split('*').map(regex::escape)).join(".*"));
        json!({"fields": {"namespace_regex": regex, "exclude": paths}})
    };
    excluded.into_iter().map(step).collect()
}
