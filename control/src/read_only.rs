//! What the read-only token may call and see. Both are lists of what is allowed, so that a new route is refused and a
//! new field is left out until it is added here.

use axum::extract::{MatchedPath, Request};
use opgate_proto::v1::{
    Activity, HeldSweep, Problem, RemovedQueue, ReplayProgress, Replica, RouteStatus, ScanProgress, SinkStatus,
    SourceStatus, StatusResponse,
};

/// Methods of `opgate.v1.Control`, over gRPC and as JSON.
const METHODS: [&str; 3] = ["Status", "Statistics", "ListStatistics"];
const HTTP_ROUTES: [&str; 3] = ["/statistics", "/statistics/{dimensions}", "/request/view"];
const REFLECTION: [&str; 2] = [
    "/grpc.reflection.v1.ServerReflection/ServerReflectionInfo",
    "/grpc.reflection.v1alpha.ServerReflection/ServerReflectionInfo",
];

/// In place of an error's text, which may quote a document's key, a script's exception or the config.
pub const HIDDEN: &str = "the read-only token does not show the details; see the log, or use OPGATE_TOKEN";

pub fn allows(request: &Request) -> bool {
    let path = request.uri().path();
    let method = path.strip_prefix("/opgate.v1.Control/").or(path.strip_prefix("/api/"));
    let route = request.extensions().get::<MatchedPath>().map(MatchedPath::as_str);
    method.is_some_and(|method| METHODS.contains(&method))
        || route.is_some_and(|route| HTTP_ROUTES.contains(&route))
        || REFLECTION.contains(&path)
}

/// Keeps names, states, counts and times.
pub fn status(all: StatusResponse) -> StatusResponse {
    let source = |source: SourceStatus| SourceStatus {
        name: source.name,
        tailer: source.tailer.map(activity),
        router: source.router.map(activity),
    };
    let removed =
        |removed: RemovedQueue| RemovedQueue { queue: removed.queue, activity: removed.activity.map(activity) };
    StatusResponse {
        revision: all.revision,
        ready: all.ready,
        healthy: all.healthy,
        sources: all.sources.into_iter().map(source).collect(),
        routes: all.routes.into_iter().map(route).collect(),
        replicas: all.replicas.into_iter().map(|all| Replica { stage: all.stage, name: all.name }).collect(),
        removed: all.removed.into_iter().map(removed).collect(),
        warnings: all.warnings.into_iter().map(problem).collect(),
        read_only: true,
    }
}

fn route(all: RouteStatus) -> RouteStatus {
    let sink =
        |sink: SinkStatus| SinkStatus { name: sink.name, kind: sink.kind, publisher: sink.publisher.map(activity) };
    RouteStatus {
        name: all.name,
        source: all.source,
        paused: all.paused,
        steps: all.steps.map(activity),
        sinks: all.sinks.into_iter().map(sink).collect(),
        dead_letters: all.dead_letters,
        undecided_updates: all.undecided_updates,
        healthy: all.healthy,
    }
}

#[allow(clippy::needless_update, reason = "a field that is added later must be left out")]
fn activity(all: Activity) -> Activity {
    Activity {
        state: all.state,
        owner: all.owner,
        revision: all.revision,
        lag_ms: all.lag_ms,
        rate: all.rate,
        events: all.events,
        queue_bytes: all.queue_bytes,
        queue_batches: all.queue_batches,
        queue_limit_bytes: all.queue_limit_bytes,
        dead_letters: all.dead_letters,
        problem: all.problem.map(problem),
        last_error: all.last_error.map(problem),
        gaps: all.gaps.into_iter().map(problem).collect(),
        scans: all.scans.into_iter().map(scan).collect(),
        replays: all.replays.into_iter().map(replay).collect(),
        oplog_seconds_left: all.oplog_seconds_left,
        undecided_updates: all.undecided_updates,
        parked_events: all.parked_events,
        failing_documents: all.failing_documents,
        last_success: all.last_success,
        oldest_waiting: all.oldest_waiting,
        dead_letters_full: all.dead_letters_full,
        queue_seconds_left: all.queue_seconds_left,
        skipping: all.skipping,
        gap_events: all.gap_events,
        held_sweep: all.held_sweep.map(held_sweep),
        waiting_documents: all.waiting_documents,
        next_due: all.next_due,
        ..Activity::default()
    }
}

fn problem(all: Problem) -> Problem {
    Problem { cause: HIDDEN.to_owned(), time: all.time, ..Problem::default() }
}

fn scan(all: ScanProgress) -> ScanProgress {
    let ScanProgress { sinks, namespace, done, total, rate, seconds_left, .. } = all;
    ScanProgress { sinks, namespace, done, total, rate, seconds_left, ..ScanProgress::default() }
}

fn replay(all: ReplayProgress) -> ReplayProgress {
    let ReplayProgress { job, sinks, since, until, reached, events, dry_run, result, cause } = all;
    let cause = if cause.is_empty() { cause } else { HIDDEN.to_owned() };
    ReplayProgress { job, sinks, since, until, reached, events, dry_run, result, cause }
}

/// Without its sample of documents' ids.
fn held_sweep(all: HeldSweep) -> HeldSweep {
    HeldSweep { count: all.count, total: all.total, unproven: all.unproven, time: all.time, ..HeldSweep::default() }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn status_loses_all_text_that_may_quote_a_document() {
        let problem = json!({"cause": "secret", "fix": "secret", "time": 7});
        let activity = json!({
            "state": "failing", "events": 3, "problem": problem, "last_error": problem, "gaps": [problem],
            "replays": [{"cause": "secret"}], "held_sweep": {"count": 2, "sample": ["secret"]},
        });
        let all = json!({
            "sources": [{"tailer": activity, "router": activity}],
            "routes": [{"steps": activity, "sinks": [{"publisher": activity}]}],
            "removed": [{"activity": activity}],
            "warnings": [problem],
        });
        let shown = json!(status(serde_json::from_value(all).unwrap()));
        assert!(!shown.to_string().contains("secret"), "{shown}");
        let sink = &shown["routes"][0]["sinks"][0]["publisher"];
        let kept = json!([sink["state"], sink["events"], sink["problem"]["time"], sink["held_sweep"]["count"]]);
        assert_eq!(kept, json!(["failing", 3, 7, 2]));
    }
}
