//! Turns a monstache 6 config into Opgate YAML, with a note for each difference.

mod aws;
mod decisions;
mod notes;
mod routes;
mod scripts;
mod selection;
mod settings;
mod sink;
mod sources;
mod template;

use std::path::Path;

use opgate_config::Problem;
use serde_json::json;

use self::{notes::Notes, selection::Selection, settings::Settings};

pub struct Imported {
    /// The config, which may be invalid. A mistake in the TOML, such as a script's syntax, is easiest to fix here.
    pub yaml: String,
    /// The same without its `undecided` list, so that it is valid unless there is such a mistake.
    pub decided: String,
    /// What will behave differently. The YAML has them as comments too.
    pub notes: String,
}

pub fn import(path: &Path) -> Result<Imported, Problem> {
    let mut notes = Notes::default();
    let settings = Settings::read(path, &mut notes)?;
    notes.add_for(&settings);
    let selection = Selection::of(&settings, &mut notes);
    decisions::add(&selection, &mut notes);
    let routes = routes::routes(&selection, &mut notes);
    let sources = sources::sources(&selection, &routes);
    let routes: Vec<_> = routes.into_iter().map(|route| route.into_config(sources.len() > 1)).collect();
    let as_yaml = |value: serde_json::Value| {
        serde_saphyr::to_string(&value).map_err(|error| {
            Problem::of_file(&path.display().to_string(), format!("cannot write it as YAML: {error}"), "report this")
        })
    };
    let comments: String =
        notes.to_string().lines().map(|line| format!("# {line}").trim_end().to_owned() + "\n").collect();
    let decided = format!("# Imported from monstache.\n#\n{comments}\n");
    let decided = decided + &as_yaml(json!({"sources": sources, "routes": routes}))?;
    let undecided =
        if notes.decisions.is_empty() { String::new() } else { as_yaml(json!({"undecided": notes.decisions}))? };
    Ok(Imported { yaml: decided.clone() + &undecided, decided, notes: notes.to_string() })
}
