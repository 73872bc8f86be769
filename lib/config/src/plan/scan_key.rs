//! The stored hashes that tell whether a mirror must be scanned again.

use xxhash_rust::xxh3::Xxh3;

use super::{Matcher, Pipeline, Plan, Route, Sink};

/// All that a scan's result depends on in the config. It is stored, so it must not vary by build.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ScanKey {
    /// The match, the steps and the index.
    pub selection: u64,
    /// The source's `pipeline`, and the sink's other options that place a document. Never 0.
    pub placement: u64,
}

impl Plan {
    pub fn scan_key(&self, route: &Route, sink: &Sink) -> ScanKey {
        ScanKey { selection: selection(self, route, sink), placement: placement(self, route, sink) | 1 }
    }

    /// All that the members of a route with `when` depend on in the config. It is stored too.
    pub fn members_key(&self, route: &Route) -> u64 {
        hash_of(conditions(&route.matcher).into_iter().chain([pipeline(self, route)])).digest()
    }

    /// All that the records of a route's joins depend on in the config. It is stored too, and never 0. None if the
    /// route keeps no records.
    pub fn links_key(&self, route: &Route) -> Option<u64> {
        let joins = self.live_joins(route).into_iter().filter(|join| join.has_records());
        let tables = Vec::from_iter(joins.map(|join| format!("{}\0{}", join.table, join.searched.is_some())));
        let steps = route.steps.iter().enumerate().filter(|(at, _)| route.links_depend_on(*at));
        let steps = steps.filter_map(|(_, step)| step.rescan_key()).flatten();
        let selection = self.members_key(route).to_string();
        let parts = tables.iter().cloned().chain(steps).chain([selection, self.state.database.clone()]);
        (!tables.is_empty()).then(|| hash_of(parts.map(String::into_bytes)).digest() | 1)
    }
}

impl ScanKey {
    pub fn combined(self) -> u64 {
        self.selection ^ self.placement
    }
}

fn selection(plan: &Plan, route: &Route, sink: &Sink) -> u64 {
    let earlier = plan.routes_of(&route.source).take_while(|earlier| earlier.name != route.name);
    let deciding = earlier.filter(|earlier| earlier.stop).chain([route]);
    let keys = route.steps.iter().filter_map(|step| Some([vec![step.name().to_owned()], step.rescan_key()?]));
    let steps = keys.flatten().flatten().map(String::into_bytes);
    let mut hash = hash_of(deciding.flat_map(|deciding| conditions(&deciding.matcher)).chain(steps));
    hash.update(sink.kind.location().as_bytes());
    hash.digest()
}

fn placement(plan: &Plan, route: &Route, sink: &Sink) -> u64 {
    hash_of(sink.kind.placement().into_iter().map(String::into_bytes).chain([pipeline(plan, route)])).digest()
}

fn pipeline(plan: &Plan, route: &Route) -> Vec<u8> {
    match plan.source(&route.source).and_then(|source| source.pipeline.as_ref()) {
        Some(Pipeline::Stages { stream, read }) => {
            bson::doc! {"stream": stream, "read": read}.to_vec().unwrap_or_default()
        }
        Some(Pipeline::Script(script)) => script.source().into(),
        None => Vec::new(),
    }
}

fn hash_of(parts: impl Iterator<Item = Vec<u8>>) -> Xxh3 {
    let mut hash = Xxh3::new();
    for part in parts {
        hash.update(&part.len().to_le_bytes()[..4]);
        hash.update(&part);
    }
    hash
}

fn conditions(matcher: &Matcher) -> [Vec<u8>; 6] {
    let listed: Vec<String> = matcher.listed().map(ToString::to_string).collect();
    let regexes = [&matcher.namespace_regex, &matcher.exclude_regex];
    let [included, excluded] = regexes.map(|regex| regex.as_ref().map_or("", |regex| regex.as_str()).into());
    [
        listed.join("\0").into(),
        included,
        excluded,
        matcher.query.as_ref().map_or(&[][..], |query| query.source().as_bytes()).into(),
        bson::doc! {"ids": &matcher.ids}.to_vec().unwrap_or_default(),
        matcher.script.as_ref().map_or("", |script| script.source()).into(),
    ]
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::ConfigSource;

    const CONFIG: &str = r"
sources: {shop: {uri: 'mongodb://db'}}
routes:
  - {name: plain, match: {namespace: shop.plain}, sinks: [log]}
  - {name: first, stop: true, match: {namespace_regex: '^shop\.', exclude_regex: tmp, ids: [1, a]}, sinks: [stats]}
  - name: all
    match: {namespace: [shop.orders, crm], query: {total: {$gt: 1}}, script: 'e => true'}
    steps:
      - full_document
      - call_once: {url: 'http://h'}
      - map: {script: 'd => d', namespace: shop.orders}
      - filter: {script: 'd => true'}
      - lookup: {from: crm.people, local_field: by, as: person}
      - plugin: {url: 'http://h'}
      - transform: {script: 'e => e', ignore_null: true}
    sinks: [elastic: {url: 'http://h', index: '${PREFIX:-a}-{collection}'}]";

    /// If this fails, an upgrade would scan users' collections again. Restore the encoding; do not change the numbers.
    #[test]
    fn the_hash_is_the_one_that_releases_stored() {
        let plan = Plan::check(&ConfigSource::from_text("test", CONFIG)).unwrap();
        let hashes = Vec::from_iter(plan.routes.iter().map(|route| selection(&plan, route, &route.sinks[0])));
        assert_eq!(hashes, [11208612634578753419, 14771844968435388627, 4030141451379256825]);
    }
}
