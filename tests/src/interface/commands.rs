//! Commands, arguments and flags, from the help of a binary and of each of its subcommands.

use std::process::Command;

use crate::{output, programs};

pub async fn describe(binary: &str) -> Vec<String> {
    let (mut lines, mut pending) = (Vec::new(), vec![binary.to_owned()]);
    while let Some(name) = pending.pop() {
        let mut command = Command::new(programs::binary(binary));
        command.args(name.split(' ').skip(1)).arg("-h").env("NO_COLOR", "1");
        let help = output(command).await.success().stdout;
        let usage = help.lines().find(|line| line.starts_with("Usage:")).expect("a usage line");
        lines.push(format!("command {name}"));
        let mut arguments = 0;
        for (section, entry) in entries(&help) {
            let (syntax, about) = entry.split_once("  ").unwrap_or((&entry, ""));
            let (subject, facts) = match section {
                "Commands:" => {
                    pending.extend((syntax != "help").then(|| format!("{name} {syntax}")));
                    continue;
                }
                "Arguments:" => {
                    arguments += 1;
                    (format!("argument {arguments}"), argument(syntax))
                }
                _ => flag(syntax, usage),
            };
            let facts = facts.into_iter().chain(notes(about));
            lines.extend(facts.map(|fact| format!("command {name} {subject}: {fact}")));
        }
    }
    lines
}

/// Each entry with the heading of its section. Clap puts a description on the next line if the entries are wide.
fn entries(help: &str) -> Vec<(&str, String)> {
    let (mut section, mut entries) = ("", Vec::<(&str, String)>::new());
    for line in help.lines().filter(|line| !line.trim().is_empty()) {
        match (line.len() - line.trim_start().len(), entries.last_mut()) {
            (0, _) => section = line,
            (1..=6, _) => entries.push((section, line.trim().to_owned())),
            (_, Some((_, entry))) => entry.push_str(line),
            (_, None) => {}
        }
    }
    entries
}

/// From `<ROUTE>`, or `[ID]` for one that is optional.
fn argument(syntax: &str) -> Vec<String> {
    let takes = format!("takes <{}>", syntax.trim_matches(['<', '>', '[', ']', '.']));
    [takes].into_iter().chain(syntax.starts_with('[').then(|| "optional".to_owned())).collect()
}

/// The name and the facts of a flag such as `-c, --config <FILE>`. The usage line names only required flags.
fn flag(syntax: &str, usage: &str) -> (String, Vec<String>) {
    let (short, long) = syntax.split_once(", ").map_or((None, syntax), |(short, long)| (Some(short), long));
    let (name, value) = long.split_once(' ').unwrap_or((long, "no value"));
    let mut facts = vec![format!("takes {value}")];
    facts.extend(short.map(|short| format!("short {short}")));
    facts.extend((!usage.split(' ').any(|word| word == name)).then(|| "optional".to_owned()));
    (name.to_owned(), facts)
}

/// The notes that Clap adds to a description.
fn notes(about: &str) -> Vec<String> {
    let note = |label: &str| about.split_once(&format!("[{label}: "))?.1.split(']').next();
    let variable = note("env").and_then(|variable| variable.split('=').next());
    // A default of several words is the description's own prose.
    let default = note("default").filter(|default| !default.contains(' '));
    let choices = note("possible values").into_iter().flat_map(|choices| choices.split(", "));
    let mut facts: Vec<_> = choices.map(|choice| format!("accepts {choice}")).collect();
    facts.extend(variable.map(|variable| format!("variable {variable}")));
    facts.extend(default.map(|default| format!("default {default}")));
    facts
}
