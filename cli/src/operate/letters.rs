//! `opgate dead-letters`.

use std::{process::ExitCode, time::Duration};

use clap::{ArgGroup, builder::NonEmptyStringValueParser};
use opgate_proto::v1::{
    DeadLetter, DeadLetterCounts, DeadLettersRequest, ListDeadLettersRequest, ShowDeadLetterRequest, StatusRequest,
};
use serde_json::value::RawValue;

use super::{
    client::{Client, ClientFlags, refused},
    table::{plain, table},
};

const SHOWN_CAUSES: usize = 20;
const PROGRESS_EVERY: Duration = Duration::from_secs(5);

#[derive(clap::Subcommand)]
pub enum Command {
    /// Count them by cause, and list them oldest first
    List {
        #[command(flatten)]
        filter: Filter,
        /// At most this many
        #[arg(long, value_name = "N")]
        limit: Option<u32>,
    },
    /// Show one, with its event
    Show { id: String },
    /// Try again. An index gets the document as it is now
    Replay {
        #[command(flatten)]
        chosen: Chosen,
        /// Pass the original change through the current steps
        #[arg(long, conflicts_with = "current")]
        rerun: bool,
        /// Send the document as it is now, in order with live changes, or a delete if it is gone
        #[arg(long)]
        current: bool,
    },
    /// Delete permanently
    Discard(Chosen),
}

// An empty text, as from a shell variable that is not set, is refused. It would make `discard` take more than was meant.
#[derive(clap::Args)]
pub struct Filter {
    /// Only this route's, or one sink's as ROUTE/SINK
    #[arg(long)]
    route: Option<String>,
    /// Only those whose cause contains this text
    #[arg(long, value_name = "TEXT", value_parser = NonEmptyStringValueParser::new())]
    cause: Option<String>,
    /// Only those that failed since then: RFC 3339, or a duration ago such as 2h
    #[arg(long, value_name = "TIME", value_parser = NonEmptyStringValueParser::new())]
    since: Option<String>,
    /// Only those of the document with this _id, or with this event id. May be repeated
    #[arg(long = "id", value_name = "ID")]
    ids: Vec<String>,
}

#[derive(clap::Args)]
#[command(group(ArgGroup::new("choice").required(true).multiple(true).args(["id", "route", "cause", "since", "ids"])))]
pub struct Chosen {
    /// One dead letter
    #[arg(conflicts_with = "Filter")]
    id: Option<String>,
    #[command(flatten)]
    filter: Filter,
}

impl Command {
    pub async fn run(self, flags: &ClientFlags) -> anyhow::Result<ExitCode> {
        let mut client = flags.connect().await?;
        match self {
            Self::List { filter, limit } => list(client, filter.request(limit.unwrap_or(0)), flags).await?,
            Self::Show { id } => {
                let letter = client.show_dead_letter(ShowDeadLetterRequest { id }).await.map_err(refused)?.into_inner();
                let DeadLetter { id, time, cause, fix, event, .. } = &letter;
                let fields = [
                    ("id", id),
                    ("time", time),
                    ("at", &origin(&letter)),
                    ("cause", cause),
                    ("fix", fix),
                    ("event", event),
                ];
                let mut lines = fields.map(|(name, value)| format!("{name:6}{}", plain(value))).to_vec();
                lines.extend((!letter.response.is_empty()).then(|| format!("response {}", plain(&letter.response))));
                flags.print(&for_programs(&letter)?, &lines.join("\n"))?;
            }
            Self::Replay { chosen, rerun, current } => {
                let request = DeadLettersRequest { rerun, current, ..chosen.request() };
                let reply = with_progress(client.clone(), client.replay_dead_letters(request)).await?;
                flags.print(&reply, &format!("replayed {}; one that fails again is listed again", reply.count))?;
                reply.warnings.iter().for_each(|warning| eprintln!("warning: {}", plain(warning)));
                if reply.kept > 0 {
                    return Ok(ExitCode::FAILURE);
                }
            }
            Self::Discard(chosen) => {
                let reply = with_progress(client.clone(), client.discard_dead_letters(chosen.request())).await?;
                flags.print(&reply, &format!("discarded {}", reply.count))?;
            }
        }
        Ok(ExitCode::SUCCESS)
    }
}

impl Filter {
    fn request(self, limit: u32) -> ListDeadLettersRequest {
        let [route, cause, since] = [self.route, self.cause, self.since].map(Option::unwrap_or_default);
        ListDeadLettersRequest { route, limit, cause, since, ids: self.ids }
    }
}

impl Chosen {
    fn request(self) -> DeadLettersRequest {
        let ListDeadLettersRequest { route, cause, since, ids, .. } = self.filter.request(0);
        DeadLettersRequest { id: self.id.unwrap_or_default(), route, cause, since, ids, ..Default::default() }
    }
}

/// With `--json`, one letter on each line and nothing else.
async fn list(mut client: Client, request: ListDeadLettersRequest, flags: &ClientFlags) -> anyhow::Result<()> {
    let mut letters = client.list_dead_letters(request.clone()).await.map_err(refused)?.into_inner();
    let mut rows = Vec::new();
    while let Some(letter) = letters.message().await.map_err(refused)? {
        if flags.json { flags.print(&for_programs(&letter)?, "")? } else { rows.push(row(letter)) }
    }
    if rows.is_empty() {
        return crate::print(if flags.json { "" } else { "no dead letters\n" });
    }
    let DeadLetterCounts { total, mut causes, .. } =
        client.count_dead_letters(request).await.map_err(refused)?.into_inner();
    causes.truncate(SHOWN_CAUSES);
    let others = total - causes.iter().map(|cause| cause.count).sum::<u64>();
    let mut counts: Vec<_> = causes.into_iter().map(|it| [it.count.to_string(), it.cause]).collect();
    counts.extend((others > 0).then(|| [others.to_string(), "other causes".to_owned()]));
    let letters = table(["ID", "TIME", "AT", "EVENT", "CAUSE"], rows);
    crate::print(&format!("{}\n{letters}", table(["COUNT", "CAUSE"], counts)))
}

/// Says on stderr how many dead letters are left, for as long as the call lasts.
async fn with_progress<T>(
    mut client: Client,
    call: impl Future<Output = Result<tonic::Response<T>, tonic::Status>>,
) -> anyhow::Result<T> {
    let mut call = std::pin::pin!(call);
    loop {
        if let Ok(reply) = tokio::time::timeout(PROGRESS_EVERY, &mut call).await {
            return Ok(reply.map_err(refused)?.into_inner());
        }
        if let Ok(status) = client.status(StatusRequest {}).await {
            let left: u64 = status.get_ref().routes.iter().map(|route| route.dead_letters).sum();
            eprintln!("working; the routes have {left} dead letters left");
        }
    }
}

fn origin(letter: &DeadLetter) -> String {
    match letter.sink.as_str() {
        "" => format!("{} ({})", letter.route, letter.stage),
        sink => format!("{}/{sink}", letter.route),
    }
}

fn row(letter: DeadLetter) -> [String; 5] {
    let (origin, event) = (origin(&letter), format!("{} {} {:.60}", letter.op, letter.namespace, letter.key));
    [letter.id, letter.time, origin, event, letter.cause]
}

#[derive(serde::Serialize)]
struct ForPrograms<'l> {
    #[serde(flatten)]
    fields: serde_json::Map<String, serde_json::Value>,
    key: &'l RawValue,
    #[serde(skip_serializing_if = "Option::is_none")]
    event: Option<&'l RawValue>,
}

/// A dead letter for `--json`: `key` and `event` are embedded as JSON, not as strings, and keep every digit.
fn for_programs(letter: &DeadLetter) -> serde_json::Result<ForPrograms<'_>> {
    let mut fields: serde_json::Map<_, _> = serde_json::from_value(serde_json::to_value(letter)?)?;
    fields.retain(|name, _| name != "key" && name != "event");
    let event = (!letter.event.is_empty()).then(|| serde_json::from_str(&letter.event)).transpose()?;
    Ok(ForPrograms { fields, key: serde_json::from_str(&letter.key)?, event })
}
