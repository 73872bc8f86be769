//! What could keep a `join` from refreshing its route, or make that slow.

use opgate_config::{Lookup, Pipeline, Plan, Route, Source};

use super::{Catalog, Survey};
use crate::{CollectionKind, Result};

pub(super) async fn inspect(
    survey: &mut Survey,
    catalog: &mut Catalog<'_>,
    plan: &Plan,
    source: &Source,
    route: &Route,
) -> Result<()> {
    for join in plan.live_joins(route) {
        let Lookup { collection: from, local_field, .. } = &join.options.lookup;
        for db in join.namespaces(route).iter().filter_map(|pattern| pattern.db()) {
            if catalog.find(db, from).await?.is_some_and(|found| found.kind != CollectionKind::Collection) {
                let cause =
                    format!("{db}.{from} is a view or a time series, so MongoDB reports no changes for a `join`");
                survey.add(true, cause, "join an ordinary collection, or use `lookup`".to_owned());
            }
        }
        for own in join.searched.iter().flatten() {
            if catalog.mongo.is_indexed(&own.db, &own.collection, local_field).await? == Some(false) {
                let cause =
                    format!("{own} has no index on `{local_field}`, so each change to `{from}` reads all of it");
                survey.add(false, cause, format!("create an index on {{{local_field:?}: 1}}"));
            }
        }
        let may_drop_changes = match &source.pipeline {
            Some(Pipeline::Stages { stream, .. }) => stream.iter().any(|stage| !stage.contains_key("$unset")),
            Some(Pipeline::Script(_)) => true,
            None => false,
        };
        if may_drop_changes {
            let cause =
                format!("the source's `pipeline` may hide changes to `{from}` from the `join` of `{}`", route.name);
            survey.add(false, cause, "let them pass, or select documents with the route's `query`".to_owned());
        }
    }
    Ok(())
}
