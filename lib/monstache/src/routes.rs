//! Divides monstache's namespaces among routes, so that each collection is in exactly one.
//!
//! Collections that the TOML names share a route if they are treated alike. Wildcard routes take the rest, and exclude
//! the named ones by regex. With `stop` instead, a later route's index would remove what an earlier one wrote.

use serde_json::{Value, json};

use super::{
    notes::Notes,
    scripts,
    selection::Selection,
    settings::{DeleteStrategy, given, spelt},
    sink,
    template::{VARIABLE, WHOLE, escaped},
};

pub struct Route {
    name: String,
    pub namespaces: Vec<String>,
    include: Option<String>,
    exclude: Vec<String>,
    pub treatment: Treatment,
}

#[derive(PartialEq)]
pub struct Treatment {
    /// The namespace of its source's pipeline.
    pub pipeline: Option<String>,
    ops: Option<Value>,
    backfill: bool,
    steps: Vec<Value>,
    sink: Value,
}

pub fn routes(selection: &Selection, notes: &mut Notes) -> Vec<Route> {
    let mut routes: Vec<Route> = Vec::new();
    for namespace in selection.named() {
        let (watched, read) = (selection.is_watched(namespace), selection.is_read(namespace));
        let related = selection.is_related_to(namespace);
        let follows = !selection.settings.disable_change_events && !selection.is_only_a_trigger(namespace);
        if !(read || (follows && (watched || related))) {
            continue;
        }
        if follows && !watched {
            notes
                .differs(&format!("{namespace} was only read; unless it is a view, its changes are now followed too."));
        }
        let treatment = treatment(selection, namespace, follows, read);
        match routes.iter_mut().find(|route| route.treatment == treatment) {
            Some(alike) => alike.namespaces.push(namespace.to_owned()),
            None => {
                let namespaces = vec![namespace.to_owned()];
                routes.push(Route {
                    name: namespace.to_owned(),
                    namespaces,
                    include: None,
                    exclude: Vec::new(),
                    treatment,
                });
            }
        }
    }
    routes.extend(wide_routes(selection, notes));
    let mut taken = Vec::new();
    for route in &mut routes {
        let name = identifier(&route.name);
        let mut candidates = std::iter::once(name.clone()).chain((2..).map(|number| format!("{name}-{number}")));
        route.name = candidates.find(|name| !taken.contains(name)).unwrap_or_default();
        taken.push(route.name.clone());
    }
    routes
}

/// The routes for databases or the whole deployment.
fn wide_routes(selection: &Selection, notes: &mut Notes) -> Vec<Route> {
    let settings = selection.settings;
    let follows = !settings.disable_change_events;
    let scopes = match (follows, selection.reads_all()) {
        (true, _) => selection.streams.iter().copied().filter(|stream| !stream.contains('.')).collect(),
        (false, true) => vec![""],
        (false, false) => Vec::new(),
    };
    if follows && selection.reads_all() && selection.streams != [""] {
        notes.undecided("`direct-read-namespaces = [\"\"]` now reads only what is also followed, not every database");
    }
    let parts = parts(selection, notes);
    let mut routes = Vec::new();
    for scope in scopes {
        let prefix = if scope.is_empty() { String::new() } else { format!("{scope}.") };
        let named = selection.named().into_iter().filter(|name| name.starts_with(&prefix));
        let mut exclude: Vec<_> = named.map(|name| format!("^{}$", escaped(name))).collect();
        exclude.push(r"\.chunks$".to_owned());
        let own_database = given(&settings.config_database_name).unwrap_or("monstache");
        exclude.extend(scope.is_empty().then(|| format!(r"^{}\.", escaped(own_database))));
        exclude.extend(given(&settings.namespace_exclude_regex).map(|pattern| format!("(?:{pattern})")));
        for Part { include, without, backfill } in parts.iter().filter(|part| follows || part.backfill) {
            routes.push(Route {
                name: given(scope).unwrap_or("everything").to_owned(),
                namespaces: vec![format!("{}.*", given(scope).unwrap_or("*"))],
                include: include.map(str::to_owned),
                exclude: exclude
                    .iter()
                    .cloned()
                    .chain(without.iter().map(|pattern| format!("(?:{pattern})")))
                    .collect(),
                treatment: treatment(selection, scope, follows, *backfill),
            });
        }
    }
    routes
}

/// A subset of a wildcard route's namespaces, which is either backfilled or not.
struct Part<'s> {
    include: Option<&'s str>,
    without: Vec<&'s str>,
    backfill: bool,
}

fn parts<'s>(selection: &Selection<'s>, notes: &mut Notes) -> Vec<Part<'s>> {
    let settings = selection.settings;
    let followed = given(&settings.namespace_regex);
    let [read, unread] = [&settings.direct_read_dynamic_include_regex, &settings.direct_read_dynamic_exclude_regex]
        .map(|text| given(text));
    if !selection.reads_all() || followed.is_some() {
        for (key, pattern) in
            [("direct-read-dynamic-include-regex", read), ("direct-read-dynamic-exclude-regex", unread)]
        {
            let is_same = key.contains("include") && pattern == followed;
            if pattern.is_some() && selection.reads_all() && !is_same {
                notes
                    .undecided(&format!("{key}: a route has one regex, so all that `namespace-regex` selects is read"));
            }
        }
        return vec![Part { include: followed, without: Vec::new(), backfill: selection.reads_all() }];
    }
    let mut parts = vec![Part { include: read, without: unread.into_iter().collect(), backfill: true }];
    parts.extend(read.map(|read| Part {
        include: None,
        without: unread.into_iter().chain([read]).collect(),
        backfill: false,
    }));
    parts.extend(unread.map(|unread| Part { include: Some(unread), without: Vec::new(), backfill: false }));
    parts
}

/// `namespace` is a collection, or the scope of a wildcard route.
fn treatment(selection: &Selection, namespace: &str, follows: bool, backfill: bool) -> Treatment {
    let settings = selection.settings;
    let sink = sink::elastic(settings, namespace, follows);
    // A sink that ignores deletes does not mirror its route, so it gets drops only if `ops` has them.
    let needs_drops = settings.delete_strategy == DeleteStrategy::Ignore && sink["on_drop"] == "delete";
    let ops = match (follows, needs_drops) {
        (false, _) => Some(json!(["read"])),
        (true, true) => Some(json!(["insert", "update", "replace", "read", "drop", "drop_database"])),
        (true, false) => None,
    };
    Treatment {
        pipeline: selection.pipeline(namespace).map(|pipeline| pipeline.namespace.clone()),
        ops,
        backfill,
        steps: scripts::steps(settings, namespace),
        sink,
    }
}

impl Route {
    pub fn into_config(self, names_its_source: bool) -> Value {
        let Treatment { pipeline, ops, backfill, steps, sink } = self.treatment;
        sink::without_nulls(json!({
            "name": self.name,
            "source": names_its_source.then(|| source_name(pipeline.as_deref())),
            "match": sink::without_nulls(json!({
                "namespace": sink::one_or_list(&self.namespaces),
                "namespace_regex": self.include.as_deref().map(spelt),
                "exclude_regex": given(&self.exclude.join("|")).map(spelt),
                "ops": ops,
            })),
            "backfill": backfill.then_some(true),
            "steps": Some(steps).filter(|steps| !steps.is_empty()),
            "sinks": [{"elastic": sink}],
        }))
    }
}

/// The name of the source whose pipeline is for this namespace.
pub fn source_name(pipeline: Option<&str>) -> String {
    pipeline.and_then(given).map_or("mongo".to_owned(), |namespace| format!("mongo-{}", identifier(namespace)))
}

fn identifier(namespace: &str) -> String {
    let namespace = namespace.replace(WHOLE, "").replace(VARIABLE, "").replace('}', "");
    namespace.chars().map(|c| if c.is_ascii_alphanumeric() || c == '_' { c } else { '-' }).take(56).collect()
}
