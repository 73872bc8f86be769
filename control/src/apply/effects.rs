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
use tonic::Status;

/// For all estimates together, so that a slow MongoDB does not hold up a config.
const PATIENCE: Duration = Duration::from_secs(3);
/// A collection up to this size is counted exactly.
const SAMPLE: u64 = 1000;

/// How many documents the old query selects, how many of those the new one turns away, and how many others it takes.
#[derive(Clone, Copy, Default)]
struct Estimate {
    selected: u64,
    leaving: u64,
    arriving: u64,
}

/// One line for each effect. `reindexed` are the names of the routes that `--reindex` rebuilds. Fails if such a reindex
/// would give up, since that leaves the old index without writes.
pub(super) async fn between(old: &Plan, new: &Plan, reindexed: &[String]) -> Result<Vec<String>, Status> {
    let (mut lines, deadline) = (Vec::new(), Instant::now() + PATIENCE);
    for route in &new.routes {
        for sink in &route.sinks {
            let is_reindexed = reindexed.contains(&route.name) && sink.needs.repairs && !sink.needs.no_reindex;
            let said = of_sink(old, new, route, sink, is_reindexed);
            lines.extend(said.into_iter().map(|text| format!("{}/{} {text}", route.name, sink.name)));
        }
        let Some(before) = old.route_by_id(&route.id).filter(|_| route.is_mirrored()) else { continue };
        if (&before.matcher.query, &before.matcher.ids) != (&route.matcher.query, &route.matcher.ids) {
            let estimate = timeout_at(deadline, turned_away((old, before), (new, route))).await;
            lines.push(match estimate {
                Ok(Ok(Estimate { selected: 0, .. })) => continue,
                Ok(Ok(estimate)) => describe_loss(route, estimate, reindexed.contains(&route.name))?,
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
            // Two addresses can be those of one cluster.
            let is_renamed = new.sink_at(&route.address(sink)).is_none_or(|(_, now)| now.kind.location() != index);
            let (what, key) = if sink.kind.mongo_writes().is_some() { ("collection", "uri") } else { ("index", "url") };
            lines.push(match is_renamed {
                true => format!("{name} leaves its old {what} `{index}` behind; delete it when you no longer need it"),
                false => {
                    format!("{name} has a new `{key}`; if that is another cluster, the old one keeps its `{index}`")
                }
            });
        }
    }
    Ok(lines)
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
    } else if is_changed && (route.rescans(sink) || route.scans_for_timers()) {
        said.push(match route.backfill {
            true => "is scanned again".to_owned(),
            false => {
                format!("is not scanned again, since it lacks `backfill: true`; run `opgate backfill {}`", route.name)
            }
        });
    }
    let has_new_members = |(old_route, _): (&Route, _)| old.members_key(old_route) != new.members_key(route);
    if route.matcher.has_transitions() && before.is_some_and(has_new_members) {
        said.push("gets no transition for the documents that start or stop matching by this edit".to_owned());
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
                let has_new_sum = after.sums.iter().any(|sum| !before.sums.contains(sum));
                said.extend(has_new_sum.then(|| "starts its new sums now".to_owned()));
            }
            Some(_) => said.push("starts its counts again, because `count` has changed".to_owned()),
            None => said.push("starts counts of its own".to_owned()),
        }
    }
    said
}

fn describe_loss(route: &Route, estimate: Estimate, is_reindexed: bool) -> Result<String, Status> {
    let Estimate { selected, leaving, arriving } = estimate;
    let exceeds =
        |count, total| route.sinks.iter().filter_map(|it| it.needs.max_sweep).any(|it| !it.allows(count, total));
    let loss = format!(
        "{}: the new query turns away about {leaving} of the {selected} documents that it selects now",
        route.name
    );
    if is_reindexed && exceeds(leaving.saturating_sub(arriving), selected) {
        let fix = "correct the query, or raise `max_sweep` if they should go";
        return Err(Status::failed_precondition(format!("{loss}, so the reindex would fail; {fix}")));
    }
    if is_reindexed || !exceeds(leaving, selected + arriving) {
        return Ok(loss);
    }
    Ok(format!(
        "{loss}; that is more than `max_sweep`, so a scan waits for you to confirm, but any that change meanwhile leave"
    ))
}

async fn turned_away(old: (&Plan, &Route), (plan, route): (&Plan, &Route)) -> opgate_mongo::Result<Estimate> {
    let Some(source) = plan.source(&route.source) else { return Ok(Estimate::default()) };
    let selections = Arc::new([old.0.selection(old.1), plan.selection(route)]);
    let (mongo, mut total) = (connect_source(source).await?, Estimate::default());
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
        let (mut cursor, mut sampled) = (collection.aggregate(&stages, 200).await?, Estimate::default());
        while let Some(documents) = cursor.next_batch().await? {
            let event = |document: Doc| Event {
                key: collection.key_of(&document).ok(),
                document: Some(document),
                ..read.clone()
            };
            let (events, selections): (Vec<_>, _) = (documents.into_iter().map(event).collect(), selections.clone());
            // A regular expression can be slow.
            sampled = spawn_blocking(move || judge(&selections, &events, sampled)).await.unwrap_or(sampled);
        }
        let scaled = |count: u64| count * size / size.min(SAMPLE);
        total.selected += scaled(sampled.selected);
        total.leaving += scaled(sampled.leaving);
        total.arriving += scaled(sampled.arriving);
    }
    Ok(total)
}

/// Adds the events to the estimate.
fn judge([before, after]: &[Selection; 2], events: &[Event], mut estimate: Estimate) -> Estimate {
    for event in events {
        let (was_selected, verdict) = (matches!(before.judge(event), Verdict::Selected), after.judge(event));
        estimate.selected += u64::from(was_selected);
        estimate.leaving += u64::from(was_selected && matches!(verdict, Verdict::Excluded));
        estimate.arriving += u64::from(!was_selected && matches!(verdict, Verdict::Selected));
    }
    estimate
}
