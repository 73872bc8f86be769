//! `opgate dead-letters`.

use opgate_proto::v1::{DeadLetter, DeadLettersRequest, ListDeadLettersRequest, ShowDeadLetterRequest};
use serde_json::value::RawValue;

use super::{
    client::{ClientFlags, refused},
    table::{plain, table},
};

#[derive(clap::Subcommand)]
pub enum Command {
    /// List them, oldest first
    List {
        /// Only this route's
        #[arg(long)]
        route: Option<String>,
        /// At most this many
        #[arg(long, value_name = "N")]
        limit: Option<u32>,
    },
    /// Show one, with its event
    Show { id: String },
    /// Try again. An index gets the document as it is now
    Replay(Chosen),
    /// Delete for good
    Discard(Chosen),
}

#[derive(clap::Args)]
#[group(required = true, multiple = false)]
pub struct Chosen {
    /// One dead letter
    id: Option<String>,
    /// All of a route's
    #[arg(long)]
    route: Option<String>,
}

impl Command {
    pub async fn run(self, flags: &ClientFlags) -> anyhow::Result<()> {
        let mut client = flags.connect().await?;
        match self {
            Self::List { route, limit } => {
                let request = ListDeadLettersRequest { route: route.unwrap_or_default(), limit: limit.unwrap_or(0) };
                let mut letters = client.list_dead_letters(request).await.map_err(refused)?.into_inner();
                let mut rows = Vec::new();
                while let Some(letter) = letters.message().await.map_err(refused)? {
                    if flags.json { flags.print(&for_programs(&letter)?, "")? } else { rows.push(row(letter)) }
                }
                match (flags.json, rows.is_empty()) {
                    (true, _) => Ok(()),
                    (false, true) => crate::print("no dead letters\n"),
                    (false, false) => crate::print(&table(["ID", "TIME", "AT", "EVENT", "CAUSE"], rows)),
                }
            }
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
                flags.print(&for_programs(&letter)?, &lines.join("\n"))
            }
            Self::Replay(chosen) => {
                let reply = client.replay_dead_letters(chosen.request()).await.map_err(refused)?.into_inner();
                flags.print(&reply, &format!("replayed {}; one that fails again is listed again", reply.count))
            }
            Self::Discard(chosen) => {
                let reply = client.discard_dead_letters(chosen.request()).await.map_err(refused)?.into_inner();
                flags.print(&reply, &format!("discarded {}", reply.count))
            }
        }
    }
}

impl Chosen {
    fn request(self) -> DeadLettersRequest {
        DeadLettersRequest { id: self.id.unwrap_or_default(), route: self.route.unwrap_or_default() }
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
