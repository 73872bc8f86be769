//! What a new config would delete or leave behind in the state database. Each of these needs `--force`.

use std::time::Duration;

use jiff::Timestamp;
use opgate_bus::{Fault, now_ms};
use opgate_config::{Plan, Route, Sink, SinkKind, Source};
use opgate_mongo::state::HeldTables;
use tokio::time::{Instant, timeout_at};

/// For all counts of waiting documents together.
const PATIENCE: Duration = Duration::from_secs(10);

/// One line for each loss.
pub(super) async fn between(old: &Plan, new: &Plan) -> Vec<String> {
    let (mut lines, deadline) = (Vec::new(), Instant::now() + PATIENCE);
    for route in &old.routes {
        lines.extend(route.sinks.iter().filter_map(|sink| expired_counts(old, new, route, sink)));
        let Some((step, source)) = route.holding_step().zip(old.source(&route.source)) else { continue };
        let Some(fate) = left_behind(old, new, route, source) else { continue };
        let table = format!("{}.{}", step.name(), route.id);
        let count = match timeout_at(deadline, count_waiting(old, source, &table)).await {
            Ok(Ok(0)) => continue,
            Ok(Ok(count)) => count.to_string(),
            Ok(Err(fault)) => format!("unknown, {fault}"),
            Err(_) => "unknown, MongoDB took too long".to_owned(),
        };
        let what = if route.has_timer() { "timers" } else { "debounced changes" };
        lines.push(format!("{}: its {what} (waiting: {count}) {fate}", route.name));
    }
    lines
}

fn expired_counts(old: &Plan, new: &Plan, route: &Route, sink: &Sink) -> Option<String> {
    let address = route.address(sink);
    let (SinkKind::Stats(before), SinkKind::Stats(after)) = (&sink.kind, &new.sink_at(&address)?.1.kind) else {
        return None;
    };
    let has_same_counts = before.count == after.count && old.state.database == new.state.database;
    let kept = after.keep_for.filter(|time| has_same_counts && before.keep_for.is_none_or(|was| *time < was))?;
    let cutoff = Timestamp::from_second(now_ms() / 1000 - i64::try_from(kept.as_secs()).ok()?).ok()?;
    let name = new.name_of(&address);
    Some(format!("{name} has a shorter `keep_for`, which permanently deletes any counts from before {cutoff}"))
}

/// What happens to the documents that wait in the route's `timer` or `debounce`. None if they are still sent.
fn left_behind(old: &Plan, new: &Plan, route: &Route, source: &Source) -> Option<String> {
    let (after, database) = (new.route_by_id(&route.id), &old.state.database);
    if route.has_timer() && !after.is_some_and(Route::has_timer) {
        let fix = "to keep them, keep the step, and rename the route in an `apply` that changes nothing else";
        return Some(format!("never fire, because the route or its `timer` is removed; {fix}"));
    }
    // A route that is removed sends its debounced changes under the old config.
    let after = after?;
    let stay = format!("stay behind in the former `{database}`");
    let fix = format!("run `opgate backfill {}` afterwards", after.name);
    // `debounce` empties a former database, but only if `state.uri` is the same.
    if *database != new.state.database && (route.has_timer() || old.state.uri != new.state.uri) {
        return Some(format!("{stay}; {fix}"));
    }
    let has_moved = old.state_uri(source).origin() != new.state_uri(new.source(&after.source)?).origin();
    has_moved.then(|| format!("{stay}, if the state's new URI is another deployment; {fix}"))
}

/// Asks MongoDB, because no processor reports the number while Opgate starts.
async fn count_waiting(plan: &Plan, source: &Source, table: &str) -> Result<u64, Fault> {
    let mongo = opgate_mongo::connect(&plan.state_uri(source).resolve().map_err(Fault::new)?).await?;
    let tables = HeldTables::open(&mongo, &plan.state.database, table).await.map_err(Fault::new)?;
    tables.count_waiting().await.map_err(Fault::new)
}
