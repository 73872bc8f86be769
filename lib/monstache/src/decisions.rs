//! What an imported config would do differently from monstache, so that the user has to decide before it can run.

use super::{
    notes::Notes,
    scripts,
    selection::Selection,
    settings::{DeleteStrategy, given},
    template::{VARIABLE, WHOLE},
};

pub fn add(selection: &Selection, notes: &mut Notes) {
    let settings = selection.settings;
    for script in [&settings.script, &settings.filter, &settings.pipeline].into_iter().flatten() {
        let whose = given(&script.namespace).unwrap_or("all namespaces");
        for lacking in scripts::lacking(&script.script) {
            notes.undecided(&format!("a script for {whose} uses {lacking}, and fails until it is rewritten"));
        }
    }
    // monstache searched every index for the copy. Without a backfill, Opgate does not know where its copies are.
    let searches_all = settings.delete_strategy != DeleteStrategy::Ignore
        && !settings.disable_change_events
        && ["", "*"].contains(&settings.delete_index_pattern.as_str());
    for script in settings.script.iter().filter(|script| searches_all && scripts::indexes(&script.script).is_none()) {
        let is_routed =
            script.routing || settings.routing_namespaces.iter().any(|it| it.is_empty() || *it == script.namespace);
        if is_routed && !selection.is_read(&script.namespace) {
            notes.undecided(&format!(
                "a script for {} computes the index, so a delete finds only what Opgate has written; for monstache's \
                 copies, set `backfill: true` or name their indexes in `delete_index_pattern`",
                given(&script.namespace).unwrap_or("all namespaces")
            ));
        }
    }
    // monstache read the old value back from the deleted document's copy.
    for relate in selection.relations.iter().filter(|_| settings.delete_strategy != DeleteStrategy::Ignore) {
        if !["", "_id"].contains(&relate.src_field.as_str()) && !selection.is_only_a_trigger(&relate.namespace) {
            notes.undecided(&format!(
                "a delete in {0} refreshes {1} only if the source has `before: true`, and {0} has pre-images turned on",
                relate.namespace, relate.with_namespace
            ));
        }
    }
    let named = selection.named();
    let regexes = [
        &settings.namespace_regex,
        &settings.namespace_exclude_regex,
        &settings.namespace_drop_regex,
        &settings.namespace_drop_exclude_regex,
        &settings.direct_read_dynamic_include_regex,
        &settings.direct_read_dynamic_exclude_regex,
    ];
    let has_variable = |text: &str| text.contains(VARIABLE);
    let compares_variables = regexes
        .iter()
        .filter(|regex| !regex.is_empty())
        .any(|regex| named.iter().any(|name| has_variable(name) || has_variable(regex)));
    let follows_database = selection.streams.iter().any(|stream| !stream.is_empty() && !stream.contains('.'));
    let has_drop_regex = !settings.namespace_drop_regex.is_empty() || !settings.namespace_drop_exclude_regex.is_empty();
    let follows_all = !settings.disable_change_events && selection.streams.iter().any(|stream| !stream.contains('.'));
    let drops_collections = settings.dropped_collections.unwrap_or(true);
    for (applies, decision) in [
        (
            compares_variables || (follows_database && named.iter().any(|name| name.contains(WHOLE))),
            "the routes depend on the template's variables in namespaces; set them and import again",
        ),
        (
            !drops_collections && settings.dropped_databases.unwrap_or(true),
            "monstache deleted indexes when a database was dropped, but not a collection; `on_drop` covers both, and is `keep`",
        ),
        (
            drops_collections && has_drop_regex && follows_all,
            "the drop regexes were applied only to the collections named here; routes with a wildcard have `on_drop: keep`",
        ),
        (
            settings.mapping.iter().any(|mapping| !mapping.pipeline.is_empty()),
            "a mapping's `pipeline` is now used, and monstache 6.7 ignored it; remove it from the sink if it should not run",
        ),
    ] {
        if applies {
            notes.undecided(decision);
        }
    }
}
