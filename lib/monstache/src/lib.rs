//! Turns a monstache 6 config into Opgate YAML, with a note for each difference.

mod notes;
mod routes;
mod selection;
mod settings;
mod sink;
mod sources;

use std::path::Path;

use opgate_config::Problem;
use serde_json::json;

use self::{notes::Notes, selection::Selection, settings::Settings};

pub struct Imported {
    /// The config, which may be invalid. A mistake in the TOML, such as a script's syntax, is easiest to fix here.
    pub yaml: String,
    /// What will behave differently. The YAML has them as comments too.
    pub notes: String,
}

pub fn import(path: &Path) -> Result<Imported, Problem> {
    let settings = Settings::read(path)?;
    let mut notes = Notes::of(&settings);
    let selection = Selection::of(&settings, &mut notes);
    let routes = routes::routes(&selection, &mut notes);
    let sources = sources::sources(&selection, &routes);
    let routes: Vec<_> = routes.into_iter().map(|route| route.into_config(sources.len() > 1)).collect();
    let yaml = serde_saphyr::to_string(&json!({"sources": sources, "routes": routes})).map_err(|error| {
        Problem::of_file(&path.display().to_string(), format!("cannot write it as YAML: {error}"), "report this")
    })?;

    let comments: String =
        notes.to_string().lines().map(|line| format!("# {line}").trim_end().to_owned() + "\n").collect();
    Ok(Imported { yaml: format!("# Imported from monstache.\n#\n{comments}\n{yaml}"), notes: notes.to_string() })
}
