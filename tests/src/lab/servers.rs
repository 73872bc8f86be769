//! The MongoDB replica set and the search server that the tests share.

use anyhow::{Result, ensure};
use opgate_tests::{Mongo, Search};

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
    let status =
        tokio::process::Command::new(program).args(arguments).envs(variables).kill_on_drop(true).status().await?;
    ensure!(status.success(), "`{}` failed", options.command.join(" "));
    Ok(())
}
