//! `field.exclude.list` as `fields` steps.

use serde_json::{Value, json};

use super::settings::{Settings, escaped};

/// A step for each namespace in the list, whose items are `db.collection.path`.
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
    if !excluded.is_empty() {
        settings.notes.differs("`field.exclude.list` ignored the case of a namespace, and a `fields` step does not.");
    }
    let step = |(namespace, paths)| json!({"fields": {"namespace": namespace, "exclude": paths}});
    excluded.into_iter().map(step).collect()
}
