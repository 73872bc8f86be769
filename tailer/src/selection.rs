//! The stored hash that tells whether a mirror must be scanned again.

use opgate_config::{Matcher, Plan, Route, Sink};
use xxhash_rust::xxh3::Xxh3;

/// A hash of which documents belong in a mirror, in what form, and in which index. It is stored, so it must not vary
/// by build.
pub(crate) fn hash(plan: &Plan, route: &Route, sink: &Sink) -> u64 {
    let mut hash = Xxh3::new();
    let earlier = plan.routes_of(&route.source).take_while(|earlier| earlier.name != route.name);
    let deciding = earlier.filter(|earlier| earlier.stop).chain([route]);
    let keys = route.steps.iter().filter_map(|step| Some([vec![step.name().to_owned()], step.rescan_key()?]));
    let steps = keys.flatten().flatten().map(String::into_bytes);
    for part in deciding.flat_map(|deciding| conditions(&deciding.matcher)).chain(steps) {
        hash.update(&part.len().to_le_bytes()[..4]);
        hash.update(&part);
    }
    hash.update(sink.kind.location().as_bytes());
    hash.digest()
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
    use opgate_config::ConfigSource;

    use super::*;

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
        let hashes = Vec::from_iter(plan.routes.iter().map(|route| hash(&plan, route, &route.sinks[0])));
        assert_eq!(hashes, [11208612634578753419, 14771844968435388627, 4030141451379256825]);
    }
}
