//! What every `opgate import` shares: its notes, and the YAML that cannot run until the user has made its decisions.

use std::{fmt, path::Path};

use opgate_config::Problem;
use serde_json::{Value, json};

pub struct Imported {
    /// The config, which may be invalid. A mistake in the input, such as a script's syntax, is easiest to fix here.
    pub yaml: String,
    /// The same without its `undecided` list, so that it is valid unless there is such a mistake.
    pub decided: String,
    /// What will behave differently. The YAML has them as comments too.
    pub notes: String,
}

impl Imported {
    /// `config` was made from the file at `path`, which is `tool`'s.
    pub fn new(tool: &str, path: &Path, config: &Value, notes: &Notes) -> Result<Self, Problem> {
        let as_yaml = |value: &Value| {
            serde_saphyr::to_string(value).map_err(|error| {
                let message = format!("cannot write it as YAML: {error}");
                Problem::of_file(&path.display().to_string(), message, "report this")
            })
        };
        let comments: String =
            notes.to_string().lines().map(|line| format!("# {line}").trim_end().to_owned() + "\n").collect();
        let decided = format!("# Imported from {tool}.\n#\n{comments}\n{}", as_yaml(config)?);
        let undecided =
            if notes.decisions.is_empty() { String::new() } else { as_yaml(&json!({"undecided": notes.decisions}))? };
        Ok(Self { yaml: decided.clone() + &undecided, decided, notes: notes.to_string() })
    }
}

/// Each decision, each key that was not carried over, and each difference in behaviour.
pub struct Notes {
    decisions: Vec<String>,
    left_out: Vec<String>,
    differences: Vec<String>,
    escape: fn(&str) -> String,
}

impl Notes {
    /// `escape` makes the input's text mean the same in Opgate's config.
    pub fn new(escape: fn(&str) -> String) -> Self {
        Self { decisions: Vec::new(), left_out: Vec::new(), differences: Vec::new(), escape }
    }

    /// The config is invalid until the user removes this from it.
    pub fn undecided(&mut self, decision: &str) {
        add(&mut self.decisions, &(self.escape)(decision));
    }

    pub fn left_out(&mut self, key: &str, reason: &str) {
        add(&mut self.left_out, &(self.escape)(&format!("{key}: {reason}")));
    }

    pub fn differs(&mut self, difference: &str) {
        add(&mut self.differences, &(self.escape)(difference));
    }
}

/// Notes become YAML comments, which a line break in a user's key would end.
fn add(notes: &mut Vec<String>, note: &str) {
    let note = note.replace(char::is_control, " ");
    if !notes.contains(&note) {
        notes.push(note);
    }
}

impl fmt::Display for Notes {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for (heading, notes) in [
            ("To decide, under `undecided`, before the config is valid", &self.decisions),
            ("Not carried over", &self.left_out),
            ("Differences in behaviour", &self.differences),
        ] {
            if !notes.is_empty() {
                writeln!(f, "{heading}:")?;
                notes.iter().try_for_each(|note| writeln!(f, "- {note}"))?;
            }
        }
        Ok(())
    }
}
