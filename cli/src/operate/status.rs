//! `opgate status`.

use std::{process::ExitCode, time::Duration};

use bytesize::ByteSize;
use opgate_proto::v1::{Activity, Problem, RouteStatus, StatusRequest, StatusResponse};

use super::{
    client::{ClientFlags, refused},
    table::{plain, table},
};

pub async fn run(check: bool, flags: &ClientFlags) -> anyhow::Result<ExitCode> {
    let status = flags.connect().await?.status(StatusRequest {}).await.map_err(refused)?.into_inner();
    flags.print(&status, &describe(&status))?;
    Ok(if check && !status.healthy { ExitCode::FAILURE } else { ExitCode::SUCCESS })
}

fn describe(status: &StatusResponse) -> String {
    if status.revision == 0 {
        return "no config is stored yet; run `opgate apply`".to_owned();
    }
    let parts = parts(status);
    let rows = parts.iter().map(|(name, activity)| row(name, activity)).collect();
    let notes = parts.iter().flat_map(|(name, activity)| notes(activity).map(move |note| format!("{name}: {note}\n")));
    let warnings = status.warnings.iter().map(|warning| format!("{}\n", explain("warning: ", warning)));
    let notes = notes.chain(status.routes.iter().filter(|route| route.undecided_updates > 0).map(undecided));
    format!(
        "revision {}, {}, {}\n\n{}\n{}",
        status.revision,
        if status.ready { "ready" } else { "not ready" },
        if status.healthy { "healthy" } else { "unhealthy" },
        table(["PART", "STATE", "LAG", "QUEUE", "EVENTS/S", "DEAD", "LAST SUCCESS", "OLDEST WAITING", "OWNER"], rows),
        notes.chain(warnings).collect::<String>(),
    )
}

/// The rows of the status table, in the order that events pass through the stages.
fn parts(status: &StatusResponse) -> Vec<(String, &Activity)> {
    let mut parts = Vec::new();
    for source in &status.sources {
        parts.push((format!("source {}", source.name), &source.tailer));
        parts.push((format!("router {}", source.name), &source.router));
        for route in status.routes.iter().filter(|route| route.source == source.name) {
            parts.push((format!("steps {}", route.name), &route.steps));
            parts
                .extend(route.sinks.iter().map(|sink| (format!("sink {}/{}", route.name, sink.name), &sink.publisher)));
        }
    }
    parts.extend(status.removed.iter().map(|removed| (format!("removed {}", removed.queue), &removed.activity)));
    parts.into_iter().filter_map(|(name, activity)| Some((name, activity.as_ref()?))).collect()
}

fn row(name: &str, activity: &Activity) -> [String; 9] {
    let queued = |text: String| if activity.queue_limit_bytes == 0 { "-".to_owned() } else { text };
    [
        name.to_owned(),
        activity.state.clone(),
        if activity.lag_ms < 1000 { format!("{}ms", activity.lag_ms) } else { span(activity.lag_ms / 1000) },
        queued(ByteSize(activity.queue_bytes).to_string()),
        format!("{:.0}", activity.rate),
        queued(activity.dead_letters.to_string()),
        ago(activity.last_success),
        ago(activity.oldest_waiting),
        activity.owner.clone(),
    ]
}

/// `time` is in epoch milliseconds, or 0 for none.
fn ago(time: i64) -> String {
    if time == 0 { "-".to_owned() } else { format!("{} ago", span((opgate_bus::now_ms() - time).max(0) as u64 / 1000)) }
}

fn notes(activity: &Activity) -> impl Iterator<Item = String> {
    let scans = activity.scans.iter().map(|scan| {
        let left = scan.seconds_left.map(|seconds| format!(", {} left", span(seconds))).unwrap_or_default();
        let (namespace, sinks) = (plain(&scan.namespace), scan.sinks.join(", "));
        if namespace.is_empty() {
            return format!("about to read the collections for {sinks}");
        }
        format!("reading {namespace} for {sinks}: {} of about {}, {:.0}/s{left}", scan.done, scan.total, scan.rate)
    });
    let now = activity.problem.iter().map(|problem| explain("", problem));
    let oplog = activity.oplog_seconds_left.filter(|_| activity.problem.is_some());
    let oplog = oplog.map(|seconds| format!("about {} of oplog is left", span(seconds.max(0) as u64)));
    let past = activity.last_error.iter().filter(|_| activity.problem.is_none() || activity.state == "waiting");
    let gaps = activity.gaps.iter().map(|gap| explain("gap ", gap));
    let parked = (activity.parked_events > 0).then(|| {
        format!("parked events: {}; documents being retried: {}", activity.parked_events, activity.failing_documents)
    });
    let waiting = activity.waiting_documents.map(|count| match count {
        0 => "documents waiting: 0".to_owned(),
        _ => format!("documents waiting: {count}; the next is due at {}", opgate_event::date_text(activity.next_due)),
    });
    let dead = (activity.dead_letters > 0)
        .then(|| format!("dead letters: {}; `opgate dead-letters list` shows why they failed", activity.dead_letters));
    let replays = super::replay::status_lines(&activity.replays);
    let past = past.map(|problem| explain("last error ", problem));
    now.chain(oplog).chain(parked).chain(waiting).chain(gaps).chain(past).chain(dead).chain(scans).chain(replays)
}

fn undecided(route: &RouteStatus) -> String {
    let (name, count) = (&route.name, route.undecided_updates);
    format!(
        "route {name}: {count} update{} undecided, and may have been missed: a queried field was gone or had changed \
         again\n  fix: keep post-images; `opgate validate --connect` prints the command\n",
        if count == 1 { " was" } else { "s were" }
    )
}

fn explain(kind: &str, problem: &Problem) -> String {
    let time =
        if problem.time == 0 { String::new() } else { format!("at {}: ", opgate_event::date_text(problem.time)) };
    let fix = if problem.fix.is_empty() { String::new() } else { format!("\n  fix: {}", plain(&problem.fix)) };
    format!("{kind}{time}{}{fix}", plain(&problem.cause))
}

fn span(seconds: u64) -> String {
    let rounded = if seconds < 3600 { seconds } else { seconds / 60 * 60 };
    humantime::format_duration(Duration::from_secs(rounded)).to_string()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn dead_letters_get_a_note_even_if_no_error_is_remembered() {
        assert_eq!(notes(&Activity::default()).count(), 0);
        let notes: Vec<_> = notes(&Activity { dead_letters: 2, ..Activity::default() }).collect();
        assert_eq!(notes, ["dead letters: 2; `opgate dead-letters list` shows why they failed"]);
    }
}
