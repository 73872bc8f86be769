//! `opgate import debezium`: a MongoDB connector's settings as Opgate YAML.
//!
//! Each part takes the settings that it carries over. What is left is a decision for the user, unless it is known to
//! make no difference to the records.

mod fields;
mod file;
mod namespaces;
mod remaining;
mod settings;
mod sink;
mod source;
mod transforms;

use std::path::Path;

use opgate_config::Problem;
use opgate_import::{Imported, Notes};
use serde_json::json;

use self::{settings::Settings, transforms::Transform};

const ALWAYS: &[&str] = &[
    "Opgate does not read Debezium's offset. To take over from a running connector, give the source a `start` and \
     remove `backfill`, as docs/debezium.md shows.",
    "Records are those of Debezium 3.6, without its `__debezium.context` headers.",
    "A record that cannot be written becomes a dead letter, and the others go on.",
];

pub fn import(path: &Path) -> Result<Imported, Problem> {
    let mut settings = Settings::new(file::read(path)?, Notes::new(|note| note.replace("${", "$${")));
    let problem = |message: &str, help: &str| Problem::of_file(&path.display().to_string(), message, help);
    match settings.take("connector.class") {
        Some(class) if class.ends_with("MongoDbConnector") => {}
        Some(class) if class.starts_with(['"', '\'']) => {
            return Err(problem(
                "`connector.class` is in quotes, which are part of a value here",
                "remove the file's quotes",
            ));
        }
        Some(_) => return Err(problem("`connector.class` is not Debezium's MongoDB connector", "import one that is")),
        None => return Err(problem("it has no `connector.class`", "name a connector's JSON or properties file")),
    }
    ALWAYS.iter().for_each(|difference| settings.notes.differs(difference));
    let name = route_name(&settings.take("name").unwrap_or_default());
    let missing = |key: &str| problem(&format!("it has no `{key}`"), "add it, as Debezium needs it too");
    let source = source::source(&mut settings).ok_or_else(|| missing("mongodb.connection.string"))?;
    let prefix = settings.text("topic.prefix").ok_or_else(|| missing("topic.prefix"))?;
    let transform = Transform::read(&mut settings);
    let (mut ops, backfill) = source::ops_and_backfill(&mut settings);
    ops.retain(|op| transform.keeps(op));
    let mut matcher = namespaces::matcher(&mut settings);
    matcher.insert("ops".into(), json!(ops));
    let mut route = json!({"name": name, "match": matcher});
    if backfill {
        route["backfill"] = json!(true);
    }
    let steps = fields::steps(&mut settings);
    if !steps.is_empty() {
        route["steps"] = json!(steps);
    }
    route["sinks"] = json!([{"kafka": sink::kafka(&mut settings, &prefix, transform)}]);
    let notes = remaining::note(settings);
    Imported::new("Debezium", path, &json!({"sources": {"mongodb": source}, "routes": [route]}), &notes)
}

fn route_name(connector: &str) -> String {
    let words = connector.split(|c: char| !c.is_ascii_alphanumeric() && c != '_').filter(|word| !word.is_empty());
    let name: String = Vec::from_iter(words).join("-").chars().take(64).collect();
    if name.is_empty() { "debezium".to_owned() } else { name }
}
