mod combinations;
mod joins;
mod plans;
mod problems;
mod queries;
mod stats;
mod triggers;

use crate::{ConfigSource, Plan, Problems, Route};

const SOURCE: &str = "sources: {shop: {uri: \"${UNSET_URI}\"}}\n";

fn check(text: &str) -> Result<Plan, Problems> {
    Plan::check(&ConfigSource::from_text("opgate.yaml", text))
}

/// A config whose one route has these keys beside its name.
fn with_route(keys: &str) -> String {
    format!("{SOURCE}routes: [{{name: r, {keys}}}]")
}

fn with_sink(sink: &str) -> String {
    with_route(&format!("match: {{namespace: a.b}}, sinks: [{sink}]"))
}

fn with_match(keys: &str) -> String {
    with_route(&format!("match: {{{keys}}}, sinks: [log]"))
}

fn with_source(keys: &str) -> String {
    format!("sources: {{shop: {{uri: 'mongodb://h', {keys}}}}}\nroutes: []")
}

#[track_caller]
fn route(text: &str) -> Route {
    check(text).unwrap_or_else(|problems| panic!("{problems}")).routes.remove(0)
}

/// `OPGATE_UPDATE_DOCS=1 cargo test -p opgate-config` rewrites the page.
#[test]
fn the_reference_page_is_current() {
    const MARKER: &str = "<!-- The rest is generated from the schema. -->\n\n";
    let path = concat!(env!("CARGO_MANIFEST_DIR"), "/../../docs/config.md");
    let page = std::fs::read_to_string(path).unwrap();
    let current = format!("{}{MARKER}{}", page.split_once(MARKER).unwrap().0, crate::reference());
    if std::env::var_os("OPGATE_UPDATE_DOCS").is_some() {
        return std::fs::write(path, current).unwrap();
    }
    assert!(page == current, "docs/config.md is stale; run this test with OPGATE_UPDATE_DOCS=1");
}
