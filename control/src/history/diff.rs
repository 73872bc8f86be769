//! The difference between two configs. No I/O.

use std::{collections::BTreeSet, time::Duration};

use opgate_config::ConfigSource;
use similar::TextDiff;

const CONTEXT_LINES: usize = 2;
/// After this long the diff is still right, but no longer the shortest.
const SEARCH_TIME: Duration = Duration::from_millis(500);

/// A unified diff. Lines are compared as written and shown redacted, so a changed secret shows as a changed line.
pub(super) fn between(old: &ConfigSource, new: &ConfigSource) -> String {
    let (old_shown, new_shown) = (old.redacted(), new.redacted());
    let mut diff = of_file(&new.name, [&old.text, &new.text], [&old_shown.text, &new_shown.text]);
    for name in BTreeSet::from_iter(old.files.keys().chain(new.files.keys())) {
        let [old, new, old_shown, new_shown] =
            [old, new, &old_shown, &new_shown].map(|config| config.files.get(name).map_or("", String::as_str));
        diff += &of_file(name, [old, new], [old_shown, new_shown]);
    }
    diff
}

fn of_file(name: &str, [old, new]: [&str; 2], shown: [&str; 2]) -> String {
    let [old_shown, new_shown] = shown.map(|text| Vec::from_iter(text.lines()));
    let (diff, mut text) = (TextDiff::configure().timeout(SEARCH_TIME).diff_lines(old, new), String::new());
    for hunk in diff.unified_diff().context_radius(CONTEXT_LINES).iter_hunks() {
        text += &format!("{}\n", hunk.header());
        for change in hunk.iter_changes() {
            let line = change.new_index().map_or_else(|| old_shown.get(change.old_index()?), |at| new_shown.get(at));
            text += &format!("{}{}\n", change.tag(), line.unwrap_or(&""));
        }
    }
    if text.is_empty() { text } else { format!("--- {name}\n+++ {name}\n{text}") }
}
