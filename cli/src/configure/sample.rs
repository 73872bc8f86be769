//! The part of `validate --connect` that compares a config with the collections and documents that exist.

use std::{collections::BTreeMap, time::Duration};

use bson::rawdoc;
use opgate_config::{NamespacePattern, Plan, Route, Sample, Source, closest};
use opgate_mongo::{Finding, Mongo, Result, connect_source, is_internal, read_stages};

/// How many documents to sample from each collection. Sampling stops early at `MAX_BYTES`.
const DOCUMENTS: i32 = 1000;
const MAX_BYTES: usize = 64 << 20;
/// How many collections to sample for each route. A wildcard can cover thousands.
const MAX_COLLECTIONS: usize = 20;
/// The time limit for one collection. To sample a view, MongoDB has to run its whole pipeline.
const TIMEOUT: Duration = Duration::from_secs(30);

/// `(db, collection)`
type Name = (String, String);

/// Returns warnings about namespaces that do not exist, and a sample for each of the source's routes.
pub async fn sample_source(plan: &Plan, source: &Source) -> (Vec<Finding>, Vec<Sample>) {
    let (mut findings, mut samples) = (Vec::new(), Vec::new());
    if let Err(error) = try_source(plan, source, &mut findings, &mut samples).await {
        findings.push(warning(format!("cannot sample its collections: {}", error.cause), error.fix));
    }
    (findings, samples)
}

async fn try_source(plan: &Plan, source: &Source, findings: &mut Vec<Finding>, out: &mut Vec<Sample>) -> Result<()> {
    let mongo = connect_source(source).await?;
    let routes: Vec<_> = plan.routes_of(&source.name).collect();
    let named = named_namespaces(source, &routes);
    let bounds = routes.iter().flat_map(|route| route.matcher.bounds()).chain(named.iter().cloned());
    let catalog = Catalog::read(&mongo, &bounds.collect::<Vec<_>>(), &plan.state.database).await?;
    // The catalog leaves out the state database. A route that names it has a warning already.
    let is_state = |pattern: &NamespacePattern| pattern.db() == Some(plan.state.database.as_str());
    findings.extend(named.iter().filter(|pattern| !is_state(pattern)).filter_map(|pattern| catalog.lacks(pattern)));

    let mut samples: Vec<_> = routes.iter().map(|route| plan.warnings.new_sample(&route.name)).collect();
    // Each collection is read once, for all the routes that cover it.
    let mut readers = BTreeMap::<&Name, Vec<usize>>::new();
    for (index, route) in routes.iter().enumerate() {
        let covered: Vec<_> = catalog.collections.iter().filter(|(db, name)| route.matcher.covers(db, name)).collect();
        if covered.is_empty()
            && !route.matcher.is_empty()
            && !route.matcher.bounds().iter().any(is_state)
            && route.matcher.listed().all(|pattern| catalog.lacks(pattern).is_none())
        {
            let cause = format!("route {} covers no collection that exists", route.name);
            findings.push(warning(cause, "check its `namespace_regex` and `exclude_regex`, which see `db.collection`"));
        }
        for name in covered.into_iter().take(if samples[index].is_needless() { 0 } else { MAX_COLLECTIONS }) {
            readers.entry(name).or_default().push(index);
        }
    }
    for (name, indexes) in readers {
        let add = |document: &bson::RawDocument| indexes.iter().for_each(|&index| samples[index].add(document));
        if let Ok(read) = tokio::time::timeout(TIMEOUT, read_sample(&mongo, source, name, add)).await {
            read?;
        } else {
            let cause = format!("{}.{} was not sampled within {} s", name.0, name.1, TIMEOUT.as_secs());
            findings.push(warning(cause, "check the fields and types of its routes' queries yourself"));
        }
    }
    *out = samples;
    Ok(())
}

/// Reads random documents, and passes them through the source's `read` stages.
async fn read_sample(
    mongo: &Mongo,
    source: &Source,
    (db, name): &Name,
    mut add: impl FnMut(&bson::RawDocument),
) -> Result<()> {
    let stages = [vec![rawdoc! {"$sample": {"size": DOCUMENTS}}], read_stages(source, db, name).await?].concat();
    let (mut cursor, mut bytes) = (mongo.collection(db, name).aggregate(&stages, 250).await?, 0);
    while bytes < MAX_BYTES
        && let Some(batch) = cursor.next_batch().await?
    {
        for document in &batch {
            bytes += document.as_bytes().len();
            add(document);
        }
    }
    Ok(())
}

/// The distinct namespaces that the routes, their `lookup` steps and the relations name.
fn named_namespaces(source: &Source, routes: &[&Route]) -> Vec<NamespacePattern> {
    let mut names: Vec<_> =
        source.relate.iter().flat_map(|each| [each.from.to_string(), each.to.to_string()]).collect();
    for route in routes {
        names.extend(route.matcher.listed().map(ToString::to_string));
        for (db, collection, _) in route.steps.iter().filter_map(|step| step.searches()) {
            let own = route.matcher.listed().map(|pattern| pattern.parts().0);
            names.extend(own.map(|own| format!("{}.{collection}", db.unwrap_or(own))));
        }
    }
    names.sort();
    names.dedup();
    names.iter().filter_map(|name| name.parse().ok()).collect()
}

struct Catalog {
    /// Every database that the user may read.
    databases: Vec<String>,
    /// The collections of only those databases that the config's patterns match.
    collections: Vec<Name>,
}

impl Catalog {
    async fn read(mongo: &Mongo, patterns: &[NamespacePattern], state_database: &str) -> Result<Self> {
        let (mut databases, mut collections) = (mongo.databases().await?, Vec::new());
        databases.retain(|db| db != state_database && !is_internal(db, ""));
        for db in databases.iter().filter(|db| patterns.iter().any(|pattern| pattern.matches(db, ""))) {
            collections.extend(mongo.collections(db).await?.into_iter().map(|found| (db.clone(), found.name)));
        }
        Ok(Self { databases, collections })
    }

    fn lacks(&self, pattern: &NamespacePattern) -> Option<Finding> {
        if self.collections.iter().any(|(db, name)| pattern.matches(db, name)) {
            return None;
        }
        let (db, collection) = pattern.parts();
        let similar = if self.databases.iter().any(|known| pattern.matches(known, "")) {
            let beside = self.collections.iter().filter(|(known, _)| pattern.matches(known, ""));
            closest(collection, beside.map(|(_, name)| name.as_str())).map(|name| format!("{db}.{name}"))
        } else {
            closest(db, self.databases.iter().map(String::as_str)).map(|db| format!("{db}.{collection}"))
        };
        let otherwise = || "write `db.collection` with the names' own case, or create the collection".to_owned();
        let fix = similar.map_or_else(otherwise, |name| format!("did you mean `{name}`?"));
        Some(warning(format!("the namespace `{pattern}` does not exist"), fix))
    }
}

fn warning(cause: String, fix: impl Into<String>) -> Finding {
    Finding { is_error: false, cause, fix: fix.into() }
}
