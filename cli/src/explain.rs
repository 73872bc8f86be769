//! `opgate explain` and `opgate deliveries`.

use std::{
    process::ExitCode,
    time::{Duration, Instant},
};

use opgate_proto::v1::{
    DeliveriesRequest, Delivery, ExplainRequest, ExplainedChange, Output, RouteVerdict, SinkVerdict,
};
use serde_json::value::RawValue;

use crate::operate::{
    client::{ClientFlags, refused},
    table::{plain, table},
};

const PROGRESS_EVERY: Duration = Duration::from_secs(3);

#[derive(clap::Subcommand)]
pub enum Command {
    /// Show why a document's changes did or did not fire each route. It sends nothing
    Explain {
        /// The collection, such as shop.orders
        namespace: String,
        /// The document's _id
        #[arg(allow_negative_numbers = true)]
        id: String,
        /// RFC 3339, or a duration ago such as 2h [default: the start of the oplog]
        #[arg(long, value_name = "TIME")]
        since: Option<String>,
        /// Only this source [default: each that has a route for the collection]
        #[arg(long, value_name = "NAME")]
        source: Option<String>,
        #[command(flatten)]
        client: ClientFlags,
    },
    /// List a route's recent attempts to deliver events, oldest first
    Deliveries {
        #[arg(value_name = "ROUTE[/SINK]")]
        route: String,
        /// Only for the document with this _id, or the event with this id. May be repeated
        #[arg(long = "id", value_name = "ID", allow_negative_numbers = true)]
        ids: Vec<String>,
        /// Only the attempts that failed
        #[arg(long)]
        failed: bool,
        /// The newest this many, up to 1000
        #[arg(long, value_name = "N", default_value_t = 100)]
        limit: u32,
        #[command(flatten)]
        client: ClientFlags,
    },
}

impl Command {
    pub async fn run(self) -> anyhow::Result<ExitCode> {
        match self {
            Self::Explain { namespace, id, since, source, client } => {
                let [since, source] = [since, source].map(Option::unwrap_or_default);
                explain(ExplainRequest { namespace, id, since, source }, &client).await?;
            }
            Self::Deliveries { route, ids, failed, limit, client } => {
                deliveries(DeliveriesRequest { route, ids, failed, limit }, &client).await?;
            }
        }
        Ok(ExitCode::SUCCESS)
    }
}

async fn explain(request: ExplainRequest, flags: &ClientFlags) -> anyhow::Result<()> {
    let mut replies = flags.connect().await?.explain(request).await.map_err(refused)?.into_inner();
    let mut shown = Instant::now();
    while let Some(reply) = replies.message().await.map_err(refused)? {
        match (reply.progress, &reply.change) {
            (Some(_), _) if shown.elapsed() < PROGRESS_EVERY => {}
            (Some(progress), _) => {
                eprintln!("reading the oplog: {:.0}%; --since makes it shorter", progress * 100.0);
                shown = Instant::now();
            }
            (None, Some(change)) => flags.print(change, &describe(change))?,
            (None, None) => {
                flags.print(&serde_json::json!({"note": reply.note}), &format!("note: {}", plain(&reply.note)))?;
            }
        }
    }
    Ok(())
}

fn describe(ExplainedChange { source, op, time, event_id, routes, .. }: &ExplainedChange) -> String {
    let mut lines = vec![match op.as_str() {
        "now" => format!("the document as it is now  source {source}"),
        _ => format!("{time}  {op}  event {event_id}  source {source}"),
    }];
    for RouteVerdict { route, verdict, condition, detail, notes, sinks } in routes {
        lines.push(match verdict.as_str() {
            "turned_away" => format!("  {route}: turned away by {condition}: {detail}"),
            "failed" => format!("  {route}: fails: {detail}"),
            _ => format!("  {route}: {verdict}"),
        });
        lines.extend(notes.iter().map(|note| format!("    note: {note}")));
        for SinkVerdict { sink, state, detail, would_send, .. } in sinks {
            lines.extend((!state.is_empty()).then(|| format!("    {sink}: {}: {detail}", state.replace('_', " "))));
            lines.extend(would_send.iter().map(|output| format!("    {sink}: {}", action(output))));
        }
    }
    lines.iter().map(|line| format!("\n{}", plain(line))).collect()
}

fn action(Output { method, url, index, id, topic, key, subject, body, removed, failure }: &Output) -> String {
    if !failure.is_empty() {
        return format!("would make a dead letter: {failure}");
    }
    let parts =
        [if *removed { "would remove" } else { "would send" }, method, url, index, id, topic, key, subject, body];
    Vec::from_iter(parts.into_iter().filter(|part| !part.is_empty())).join(" ")
}

async fn deliveries(request: DeliveriesRequest, flags: &ClientFlags) -> anyhow::Result<()> {
    let reply = flags.connect().await?.deliveries(request).await.map_err(refused)?.into_inner();
    opgate_service::print_warnings(&reply.warnings);
    if flags.json {
        return reply.deliveries.iter().try_for_each(|delivery| flags.print(&for_programs(delivery)?, ""));
    }
    if reply.deliveries.is_empty() {
        return crate::print("no such attempts are on record; a publisher keeps only recent ones, until it restarts\n");
    }
    let head = ["TIME", "SINK", "EVENT", "CHANGE", "STATUS", "DURATION", "TRY", "CAUSE"];
    let rows = table(head, reply.deliveries.iter().map(row).collect());
    let responses = [""].into_iter().chain(reply.deliveries.iter().map(|delivery| delivery.response.as_str()));
    let with_response = |(row, response): (&str, &str)| match response {
        "" => format!("{row}\n"),
        _ => format!("{row}\n  response: {}\n", plain(response)),
    };
    crate::print(&rows.lines().zip(responses).map(with_response).collect::<String>())
}

fn row(delivery: &Delivery) -> [String; 8] {
    let Delivery { time, sink, event_id, op, namespace, key, failed, status, duration_ms, attempt, cause, .. } =
        delivery.clone();
    let status = match (status, failed) {
        (0, true) => "failed".to_owned(),
        (0, false) => "ok".to_owned(),
        (status, _) => status.to_string(),
    };
    let change = format!("{op} {namespace} {key:.60}");
    [time, sink, event_id, change, status, format!("{duration_ms:.1}ms"), attempt.to_string(), cause]
}

#[derive(serde::Serialize)]
struct ForPrograms<'d> {
    #[serde(flatten)]
    fields: serde_json::Map<String, serde_json::Value>,
    key: &'d RawValue,
}

/// `key` is embedded as JSON, as in a dead letter.
fn for_programs(delivery: &Delivery) -> serde_json::Result<ForPrograms<'_>> {
    let mut fields: serde_json::Map<_, _> = serde_json::from_value(serde_json::to_value(delivery)?)?;
    fields.retain(|name, _| name != "key");
    Ok(ForPrograms { fields, key: serde_json::from_str(&delivery.key)? })
}
