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
use opgate_import::Imported;
use serde_json::json;

use self::{notes::Notes, selection::Selection, settings::Settings};

pub fn import(path: &Path) -> Result<Imported, Problem> {
    let mut notes = Notes::default();
    let settings = Settings::read(path, &mut notes)?;
    notes.add_for(&settings);
    let selection = Selection::of(&settings, &mut notes);
    decisions::add(&selection, &mut notes);
    let routes = routes::routes(&selection, &mut notes);
    let sources = sources::sources(&selection, &routes);
    let routes: Vec<_> = routes.into_iter().map(|route| route.into_config(sources.len() > 1)).collect();
    Imported::new("monstache", path, &json!({"sources": sources, "routes": routes}), &notes)
}
