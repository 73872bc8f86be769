//! What will follow from a new config: rescans, documents that leave, indexes that stay behind, and new counts.

use std::{sync::Arc, time::Duration};

use bson::rawdoc;
use opgate_config::{Deletes, Plan, Route, Sink, SinkKind};
use opgate_event::{Doc, Event, EventId, Namespace, Op, Selection, Verdict};
use opgate_mongo::{connect_source, read_stages};
use tokio::{
    task::spawn_blocking,
    time::{Instant, timeout_at},
};

/// For all estimates together, so that a slow MongoDB does not hold up a config.
const PATIENCE: Duration = Duration::from_secs(3);
/// A collection up to this size is counted exactly.
const SAMPLE: u64 = 1000;

/// One line for each effect. `reindexed` are the names of the routes that `--reindex` rebuilds.
pub(super) async fn between(old: &Plan, new: &Plan, reindexed: &[String]) -> Vec<String> {
    let (mut lines, deadline) = (Vec::new(), Instant::now() + PATIENCE);
    for route in &new.routes {
        for sink in &route.sinks {
            let said = of_sink(old, new, route, sink, reindexed.contains(&route.name) && sink.needs.repairs);
            lines.extend(said.into_iter().map(|text| format!("{}/{} {text}", route.name, sink.name)));
        }
        let Some(before) = old.route_by_id(&route.id).filter(|_| route.is_mirrored()) else { continue };
        if (&before.matcher.query, &before.matcher.ids) != (&route.matcher.query, &route.matcher.ids) {
            let estimate = timeout_at(deadline, turned_away((old, before), (new, route))).await;
            lines.push(match estimate {
                Ok(Ok((count, selected))) => describe_loss(route, count, selected),
                Ok(Err(error)) => format!("{}: cannot tell what the new query turns away: {}", route.name, error.cause),
                Err(_) => format!("{}: cannot tell what the new query turns away: MongoDB took too long", route.name),
            });
        }
    }
    for (route, sink) in old.routes.iter().flat_map(|route| route.sinks.iter().map(move |sink| (route, sink))) {
        // The first entry of a placement is the server, without its password.
        let place = |sink: &Sink| (sink.kind.location().to_owned(), sink.kind.placement().into_iter().next());
        let mut sinks = new.routes.iter().flat_map(|route| &route.sinks).filter(|other| other.needs.repairs);
        if sink.needs.repairs && !sinks.any(|other| place(other) == place(sink)) {
            let (index, name) = (sink.kind.location(), old.name_of(&route.address(sink)));
            lines.push(format!("{name} leaves its old index `{index}` behind; delete it when you no longer need it"));
        }
    }
    lines
}

fn of_sink(old: &Plan, new: &Plan, route: &Route, sink: &Sink, is_reindexed: bool) -> Vec<String> {
    let (before, mut said) = (old.sink_at(&route.address(sink)), Vec::new());
    let is_changed =
        before.is_some_and(|(old_route, old_sink)| old.scan_key(old_route, old_sink) != new.scan_key(route, sink));
    let is_first = before.is_none_or(|(old_route, _)| !old_route.backfill || old_route.source_id != route.source_id);
    if is_reindexed {
        said.push("is reindexed".to_owned());
    } else if route.backfill && is_first {
        said.push("is backfilled".to_owned());
    } else if is_changed && route.rescans(sink) {
        said.push(match route.backfill {
            true => "is scanned again".to_owned(),
            false => {
                format!("is not scanned again, since it lacks `backfill: true`; run `opgate backfill {}`", route.name)
            }
        });
    }
    let before = before.map(|(_, before)| before);
    let same_index = before.filter(|before| !is_reindexed && before.has_same_destination(sink));
    if let (Some(SinkKind::Elastic(before)), SinkKind::Elastic(after)) = (same_index.map(|it| &it.kind), &sink.kind)
        && before.id != after.id
        && after.deletes != Deletes::Ignore
        && (before.deletes, after.deletes) != (Deletes::Stateful, Deletes::Stateful)
    {
        // Until the scan ends, the index holds each document twice.
        let is_held = !after.max_sweep.allows(500, 1000);
        let held =
            if is_held { "; they are half of the index then, so `max_sweep` holds them until you confirm" } else { "" };
        said.push(format!("keeps the copies under the old `id` until a scan has ended{held}"));
    }
    if same_index.is_some_and(|before| before.kind.schema() != sink.kind.schema()) {
        said.push(
            "keeps its index as it is; `--reindex` or `opgate reindex` puts the new `create` in force".to_owned(),
        );
    }
    if let SinkKind::Stats(after) = &sink.kind {
        match before.map(|before| &before.kind) {
            Some(SinkKind::Stats(before)) if before.count == after.count => {
                let is_finer = after.sizes.iter().any(|size| !before.sizes.contains(size))
                    || after.dimensions.iter().any(|dimension| !before.dimensions.contains(dimension));
                said.extend(
                    is_finer.then(|| "keeps its counts; those by a new size or dimension start now".to_owned()),
                );
            }
            Some(_) => said.push("starts its counts again, because `count` has changed".to_owned()),
            None => said.push("starts counts of its own".to_owned()),
        }
    }
    said
}

fn describe_loss(route: &Route, count: u64, selected: u64) -> String {
    let is_held =
        route.sinks.iter().filter_map(|sink| sink.needs.max_sweep).any(|limit| !limit.allows(count, selected));
    let held = if is_held {
        "; that is more than `max_sweep`, so the scan waits for you to confirm, but each of them that changes meanwhile leaves"
    } else {
        ""
    };
    format!(
        "{}: the new query turns away about {count} of the {selected} documents that it selects now{held}",
        route.name
    )
}

/// About how many documents only the old query selects, and how many it selects in all.
async fn turned_away(old: (&Plan, &Route), (plan, route): (&Plan, &Route)) -> opgate_mongo::Result<(u64, u64)> {
    let Some(source) = plan.source(&route.source) else { return Ok((0, 0)) };
    let selections = Arc::new([old.0.selection(old.1), plan.selection(route)]);
    let (mongo, mut lost, mut selected) = (connect_source(source).await?, 0, 0);
    for (db, found) in mongo.collections_in(&route.matcher.bounds()).await? {
        if ![old.1, route].iter().all(|route| route.matcher.covers(&db, &found.name)) || db == plan.state.database {
            continue;
        }
        let collection = mongo.collection(&db, &found.name);
        let size = collection.count().await?.max(1);
        let sample = (size > SAMPLE).then(|| rawdoc! {"$sample": {"size": SAMPLE as i64}});
        let stages: Vec<_> = sample.into_iter().chain(read_stages(source, &db, &found.name).await?).collect();
        let namespace = Namespace { source: source.name.clone(), db, collection: found.name };
        let read = Event::new(EventId(0), Op::Read, namespace.into());
        let (mut cursor, mut counts) = (collection.aggregate(&stages, 200).await?, (0, 0));
        while let Some(documents) = cursor.next_batch().await? {
            let event = |document: Doc| Event {
                key: collection.key_of(&document).ok(),
                document: Some(document),
                ..read.clone()
            };
            let (events, selections): (Vec<_>, _) = (documents.into_iter().map(event).collect(), selections.clone());
            // A regular expression can be slow.
            let (leaving, staying) = spawn_blocking(move || judge(&selections, &events)).await.unwrap_or_default();
            counts = (counts.0 + leaving, counts.1 + leaving + staying);
        }
        lost += counts.0 * size / size.min(SAMPLE);
        selected += counts.1 * size / size.min(SAMPLE);
    }
    Ok((lost, selected))
}

/// Of the events that the first selection takes: how many the second turns away, and how many it does not.
fn judge([before, after]: &[Selection; 2], events: &[Event]) -> (u64, u64) {
    let selected = events.iter().filter(|event| matches!(before.judge(event), Verdict::Selected));
    let (leaving, staying): (Vec<_>, Vec<_>) =
        selected.partition(|event| matches!(after.judge(event), Verdict::Excluded));
    (leaving.len() as u64, staying.len() as u64)
}
