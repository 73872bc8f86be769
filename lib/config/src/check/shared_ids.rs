//! Warns where documents of different collections can get one id in one index.

use super::Field;
use crate::{Deletes, Elastic, EnvTemplate, NamespacePattern, Route, SinkKind, WriteMode};

/// `list` is the config's list of these routes.
pub fn warn(list: &Field, routes: &[Route]) {
    let mut earlier: Vec<(&Route, &Elastic)> = Vec::new();
    for (item, route) in list.items().unwrap_or_default().iter().zip(routes) {
        for sink in &route.sinks {
            let SinkKind::Elastic(options) = &sink.kind else { continue };
            // A step may choose the id.
            let is_chosen = route.steps.iter().any(|step| step.may_relocate() || step.unwinds());
            if is_chosen || options.deletes == Deletes::Ignore {
                continue;
            }
            let alike = earlier.iter().filter(|(_, other)| {
                (&other.urls, &other.index, &other.id) == (&options.urls, &options.index, &options.id)
            });
            let own = route.matcher.bounds();
            let all: Vec<_> = alike.flat_map(|(other, _)| other.matcher.bounds()).chain(own.clone()).collect();
            if own.iter().any(|one| all.iter().any(|other| may_collide(options, one, other))) {
                item.warn(
                    format!(
                        "sink `{}/{}` shares an index between collections, so documents with the same `_id` would overwrite each other",
                        route.name, sink.name
                    ),
                    "write `id: \"{db}.{collection}.{key._id}\"`, or `# nowarn` on this line if no `_id` repeats",
                );
            }
            earlier.push((route, options));
        }
    }
}

/// Whether the patterns can match two collections that neither the index nor the id tells apart.
fn may_collide(options: &Elastic, one: &NamespacePattern, other: &NamespacePattern) -> bool {
    let templates = || [Some(&options.index), options.id.as_ref()].into_iter().flatten();
    if templates().any(EnvTemplate::depends_on_document) {
        return false;
    }
    let uses = |name: &str| templates().any(|template| template.text().written().contains(name));
    let parts = [("{db}", one.parts().0, other.parts().0), ("{collection}", one.parts().1, other.parts().1)];
    let has_wildcard = |one: &str, other: &str| one.contains('*') || other.contains('*');
    // With `write: update`, collections that are named one by one are meant to fill one copy together.
    if options.write == WriteMode::Update && !parts.iter().any(|(_, one, other)| has_wildcard(one, other)) {
        return false;
    }
    let are_apart = parts.iter().any(|(name, one, other)| uses(name) && one != other && !has_wildcard(one, other));
    !are_apart && parts.iter().any(|(name, one, other)| !uses(name) && (one != other || has_wildcard(one, other)))
}
