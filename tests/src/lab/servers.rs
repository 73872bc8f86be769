//! The MongoDB replica set and the search server that the tests share.

use std::process::Stdio;

use anyhow::{Result, ensure};
use opgate_tests::{Mongo, Search};
use tokio::io::{AsyncBufReadExt, BufReader};
use tokio::process::ChildStdout;

const PANIC_LINES: usize = 4;

/// Start the servers that the tests share, but for those that a variable already names
#[derive(clap::Args)]
pub struct Options {
    /// Run this with them, and stop them afterwards. Without it, print their variables and wait
    #[arg(last = true)]
    command: Vec<String>,
}

pub async fn run(options: Options) -> Result<()> {
    let unset = |name| std::env::var_os(name).is_none();
    let (mongo, search) = tokio::join!(
        async { if unset(Mongo::VARIABLE) { Mongo::private().start().await } else { Mongo::shared().await } },
        async { if unset(Search::VARIABLE) { Search::private().await } else { Search::shared() } },
    );
    let variables = [(Mongo::VARIABLE, mongo.uri()), (Search::VARIABLE, search.url())];
    let Some((program, arguments)) = options.command.split_first() else {
        variables.iter().for_each(|(name, value)| println!("export {name}='{value}'"));
        return std::future::pending().await;
    };
    let mut command = tokio::process::Command::new(program);
    let mut child = command.args(arguments).envs(variables).stdout(Stdio::piped()).kill_on_drop(true).spawn()?;
    let panics = print_and_collect_panics(child.stdout.take().unwrap()).await?;
    ensure!(child.wait().await?.success(), "`{}` failed\n{panics}", options.command.join(" "));
    Ok(())
}

/// A failed test prints its services' logs, which bury its message. So the messages are shown again at the end.
async fn print_and_collect_panics(output: ChildStdout) -> Result<String> {
    let (mut lines, mut panics, mut wanted) = (BufReader::new(output).split(b'\n'), String::new(), 0);
    while let Some(line) = lines.next_segment().await? {
        let line = String::from_utf8_lossy(&line);
        println!("{line}");
        if line.contains(" panicked at ") {
            wanted = PANIC_LINES;
        }
        if wanted > 0 {
            wanted -= 1;
            panics.extend(line.chars().take(400).chain(['\n']));
        }
    }
    Ok(panics)
}
