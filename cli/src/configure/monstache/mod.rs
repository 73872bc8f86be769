//! `opgate import monstache`: a monstache 6 config as Opgate YAML, with a note for all that will differ.

mod notes;
mod routes;
mod selection;
mod settings;
mod sink;
mod sources;

use std::{path::Path, process::ExitCode};

use opgate_config::{ConfigSource, Plan};
use serde_json::json;

use self::{notes::Notes, selection::Selection, settings::Settings};

pub fn run(path: &Path) -> anyhow::Result<ExitCode> {
    let settings = match Settings::read(path) {
        Ok(settings) => settings,
        Err(problem) => return Ok(super::bad_config(&problem.into())),
    };
    let mut notes = Notes::of(&settings);
    let selection = Selection::of(&settings, &mut notes);
    let routes = routes::routes(&selection, &mut notes);
    let sources = sources::sources(&selection, &routes);
    let routes: Vec<_> = routes.into_iter().map(|route| route.into_config(sources.len() > 1)).collect();
    let yaml = serde_saphyr::to_string(&json!({"sources": sources, "routes": routes}))?;

    let comments: String =
        notes.to_string().lines().map(|line| format!("# {line}").trim_end().to_owned() + "\n").collect();
    let config = format!("# Imported from monstache.\n#\n{comments}\n{yaml}");
    crate::print(&config)?;
    eprint!("{notes}");
    // What is wrong in the TOML, such as a script's syntax, is easiest to mend in the YAML, so that is printed first.
    Ok(match Plan::check(&ConfigSource::from_text("<output>", config)) {
        Ok(_) => ExitCode::SUCCESS,
        Err(problems) => super::bad_config(&problems),
    })
}
