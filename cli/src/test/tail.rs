//! `opgate tail`.

use std::{
    collections::HashMap,
    io::{self, IsTerminal, Write},
    process::ExitCode,
};

use futures::StreamExt;
use opgate_control::tail::{self, Replies};
use opgate_proto::v1::TailRequest;
use serde_json::value::RawValue;

use crate::operate::{
    client::{ClientFlags, refused},
    table::plain,
};

#[derive(clap::Args)]
pub struct Tail {
    /// A collection (shop.orders), a database, or a pattern with `*`
    namespace: String,
    /// Read this MongoDB directly. Without it, ask a running Opgate
    #[arg(long, conflicts_with = "source", value_parser = clap::builder::NonEmptyStringValueParser::new())]
    uri: Option<String>,
    /// Which of a running Opgate's sources, if it has several
    #[arg(long, value_name = "NAME")]
    source: Option<String>,
    /// Only these kinds of event, or `all` [default: the changes of documents, drops and renames]
    #[arg(long, value_name = "OP,...", value_delimiter = ',')]
    ops: Vec<String>,
    /// Only documents that match this MongoDB query, in Extended JSON or as in mongosh
    #[arg(long, value_name = "JSON")]
    query: Option<String>,
    /// Only the document with this _id, and any that match the query. May be repeated
    #[arg(long = "id", value_name = "ID", allow_negative_numbers = true)]
    ids: Vec<String>,
    /// Once a document has matched, keep showing its updates and its delete
    #[arg(long)]
    follow: bool,
    /// Only when a document starts to match (enter), changes and still matches (stay), or stops matching (leave)
    #[arg(long, value_name = "TRANSITION,...", value_delimiter = ',', conflicts_with = "follow")]
    when: Vec<String>,
    /// Add MongoDB's own event as `raw`
    #[arg(long)]
    raw: bool,
    /// Continue after the event that had this `cursor`
    #[arg(long, value_name = "CURSOR")]
    after: Option<String>,
    #[command(flatten)]
    client: ClientFlags,
}

impl Tail {
    pub async fn run(self) -> anyhow::Result<ExitCode> {
        let Self { namespace, uri, source, ops, query, ids, follow, when, raw, after, client } = self;
        let [source, query, after] = [source, query, after].map(Option::unwrap_or_default);
        let request = TailRequest { namespace, source, query, ids, follow, raw, after, ops, when };
        opgate_service::print_warnings(tail::warnings(&request));
        let replies = match uri {
            Some(uri) => tail::direct(&uri, &request).await,
            None => client.connect().await?.tail(request).await.map(|replies| replies.into_inner().boxed()),
        };
        let replies = replies.map_err(refused)?;
        eprintln!("listening");
        tokio::select! {
            printed = print(replies, !client.json && io::stdout().is_terminal()) => printed?,
            () = reader_gone() => {}
        }
        Ok(ExitCode::SUCCESS)
    }
}

async fn print(replies: Replies, for_people: bool) -> anyhow::Result<()> {
    let mut chunks = replies.ready_chunks(64);
    while let Some(chunk) = chunks.next().await {
        let (mut text, mut ended) = (String::new(), Ok(()));
        for reply in chunk {
            match reply {
                Ok(reply) if !reply.notice.is_empty() => eprintln!("{}", reply.notice),
                Ok(reply) if reply.event.is_empty() => {}
                Ok(reply) if for_people => text += &readable(&reply.event)?,
                Ok(reply) => text.extend([&reply.event, "\n"]),
                Err(status) => ended = ended.and(Err(refused(status))),
            }
        }
        match io::stdout().write_all(text.as_bytes()) {
            Err(error) if error.kind() == io::ErrorKind::BrokenPipe => break,
            written => written?,
        }
        ended?;
    }
    Ok(())
}

/// A headline, and a line for each part that the event has. Values stay as they were written, with every digit.
fn readable(event: &str) -> serde_json::Result<String> {
    let parts: HashMap<&str, &RawValue> = serde_json::from_str(event)?;
    let part = |name| parts.get(name).map(|raw| raw.get()).filter(|raw| *raw != "null");
    let bare = |name| part(name).map(|raw| raw.trim_matches('"'));
    let namespace = [bare("db"), bare("collection")].into_iter().flatten().collect::<Vec<_>>().join(".");
    let headline = [bare("time"), bare("op"), bare("transition"), Some(&namespace), part("key")];
    let mut lines = vec![headline.into_iter().flatten().collect::<Vec<_>>().join("  ")];
    for name in ["document", "before", "changes", "details", "raw", "cursor"] {
        lines.extend(bare(name).map(|value| format!("  {name:9}{value}")));
    }
    // JSON leaves some control characters unescaped, and a document must not send escape codes to the terminal.
    Ok(lines.iter().map(|line| plain(line) + "\n").collect::<String>() + "\n")
}

/// Returns when stdout is a pipe that nobody reads any more, so that `tail | head -1` ends without another event.
async fn reader_gone() {
    #[cfg(unix)]
    {
        use tokio::io::{Interest, unix::AsyncFd};
        // SAFETY: this process never closes or replaces its stdout.
        if let Ok(stdout) = unsafe { AsyncFd::register_with_interest(io::stdout(), Interest::ERROR) }
            && stdout.ready(Interest::ERROR).await.is_ok()
        {
            return;
        }
    }
    std::future::pending().await
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_terminal_gets_every_digit_and_no_control_character() {
        let event = "{\"op\":\"insert\",\"db\":\"a\",\"collection\":\"b\",\"key\":{\"_id\":1},\"time\":\"T\",\
                     \"document\":{\"n\":1234567890123456789.01,\"s\":\"\u{9b}\"},\"before\":null,\"cursor\":\"c\"}";
        let expected =
            "T  insert  a.b  {\"_id\":1}\n  document {\"n\":1234567890123456789.01,\"s\":\" \"}\n  cursor   c\n\n";
        assert_eq!(super::readable(event).unwrap(), expected);
    }
}
