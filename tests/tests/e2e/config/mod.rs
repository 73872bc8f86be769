//! `opgate init`, `validate`, `schema` and `import`, and every config that the repository shows.

mod commands;
mod connection_strings;
mod examples;
mod monstache;
mod monstache_shapes;
mod pages;
mod trigger_examples;
mod warnings;

use std::path::Path;

use opgate_tests::{Output, opgate, output};

/// Runs `opgate ARGUMENTS` in a directory.
async fn opgate_in(directory: &Path, arguments: &[&str]) -> Output {
    let mut command = opgate(arguments);
    command.current_dir(directory);
    output(command).await
}

/// Runs `opgate ARGUMENTS` in a new directory that holds one file.
pub async fn opgate_on(name: &str, text: &str, arguments: &[&str]) -> Output {
    let directory = tempfile::tempdir().unwrap();
    std::fs::write(directory.path().join(name), text).unwrap();
    opgate_in(directory.path(), arguments).await
}
