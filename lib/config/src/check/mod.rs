//! Turns a YAML tree into a [`Plan`]. A function that finds a problem records it and returns None. Its caller reads the
//! remaining keys before it returns None too, so that one pass finds every problem.

mod checker;
mod combinations;
pub(crate) mod field;
pub(crate) mod literal;
mod loops;
pub(crate) mod matcher;
mod query;
pub(crate) mod request;
mod route;
pub(crate) mod scalar;
mod schedule;
mod script;
mod shared_ids;
mod sink;
pub(crate) mod source;
mod step;
mod step_paths;
mod test;

use std::{collections::BTreeMap, io, path::Path};

use bson::Bson;
use checker::{Checker, MAX_PROBLEMS, Names};
use field::{Field, Fields};
use opgate_event::Query;
pub(crate) use query::Scope;
pub use query::spelling_as;

use crate::{
    BusOptions, ConfigSource, Plan, Problem, Problems, RoutePositions, State, Warnings, config_source::MAX_BYTES,
    grammar::root, read_text, shell, tree::Node, yaml,
};

impl Plan {
    /// Does no I/O, and needs none of the variables that connections and credentials refer to.
    pub fn check(config: &ConfigSource) -> Result<Self, Problems> {
        Checker::new(config, None).check()
    }

    /// As [`Self::check`], for a process that runs every service: a variable that is not set is a problem too.
    pub fn check_with_variables(config: &ConfigSource) -> Result<Self, Problems> {
        Checker { needs_variables: true, ..Checker::new(config, None) }.check()
    }
}

impl ConfigSource {
    /// Fails if the config or one of its scripts cannot be read, and then reports its other problems as well.
    pub fn read(path: impl AsRef<Path>) -> Result<Self, Problems> {
        let path = path.as_ref();
        let name = path.display().to_string();
        let text = read_text(path).map_err(|cause| {
            let help = match cause.kind() {
                io::ErrorKind::NotFound => "name the config with `-c FILE`, or create one with `opgate init`",
                _ => "a config is a YAML file in UTF-8; `opgate init` writes one",
            };
            Problem::of_file(&name, format!("cannot read the config: {cause}"), help)
        })?;
        let mut config = Self::from_text(name, text);
        config.files = script_files(&config, path.parent().unwrap_or(Path::new("")))?;
        Ok(config)
    }
}

/// Reads a tail's query, in Extended JSON or mongosh syntax. Messages show `name` as the file name.
pub fn read_query(name: &str, text: &str) -> Result<(Query, Warnings), Problems> {
    let config = ConfigSource::from_text(name, text);
    let checker = Checker::new(&config, None);
    let query = Field::root(&checker, Node::at(1, 1).quoted(text)).query(query::Scope::Tail);
    query.map(|query| (query, checker.take_warnings())).ok_or_else(|| Problems(checker.problems.take()))
}

/// An id that is written as in mongosh, such as `ObjectId("…")`. None for a bare word or number.
pub fn read_id(text: &str) -> Option<Bson> {
    let (node, taken) = shell::leading_value(text.trim(), &Node::at(1, 1)).ok()?;
    let config = ConfigSource::from_text("", text);
    let checker = Checker::new(&config, None);
    (taken == text.trim() && !node.is_plain()).then(|| Field::root(&checker, node).bson(literal::Variables::Kept))?
}

/// The text of every script file that the config names.
fn script_files(config: &ConfigSource, directory: &Path) -> Result<BTreeMap<String, String>, Problems> {
    let checker = Checker::new(config, Some(directory));
    match checker.check() {
        Err(problems) if checker.lacks_a_file.get() => Err(problems),
        _ => Ok(checker.files.take()),
    }
}

impl Checker<'_> {
    fn check(&self) -> Result<Plan, Problems> {
        let ConfigSource { name, text, .. } = self.config;
        if self.config.size() > MAX_BYTES {
            let message = "the config and its scripts are larger than the limit of 512KiB";
            return Err(Problem::of_file(name, message, "move large tables out of scripts and into MongoDB").into());
        }
        let tree = yaml::parse(name, text, &mut self.problems.borrow_mut());
        let plan = tree.and_then(|tree| whole(&Field::root(self, tree).section(&root::CONFIG)?));
        let mut problems = self.problems.take();
        if !problems.is_empty() {
            problems.extend(Problem::of_no_break_space(name, text));
        }
        // An anchor's problem is found again at each of its aliases.
        problems.sort();
        problems.dedup();
        problems.truncate(MAX_PROBLEMS);
        plan.filter(|_| problems.is_empty()).ok_or(Problems(problems))
    }
}

fn whole(config: &Fields) -> Option<Plan> {
    let mut names = Names::default();
    let sources = config.get("sources").and_then(|sources| source::sources(&sources, &mut names));
    let routes = config.get("routes").and_then(|routes| routes.each(|item| route::route(item, &mut names)));
    if let Some((list, routes)) = config.given("routes").zip(routes.as_ref()) {
        shared_ids::warn(list, routes);
        loops::check(list, routes, sources.as_deref().unwrap_or_default());
    }
    config.list("undecided", undecided);
    names.incomplete |= routes.is_none();
    let tests = config.list("tests", |item| test::test(item, &names));
    let state = config.section_or_defaults("state", &root::STATE).and_then(|fields| state(&fields));
    let bus = config.section_or_defaults("bus", &root::BUS).and_then(|fields| bus(&fields));
    let route_positions = RoutePositions::of(routes.as_ref()?);
    let plan = Plan {
        sources: sources?,
        routes: routes?,
        state: state?,
        bus: bus?,
        tests: tests?,
        warnings: Warnings::default(),
        route_positions,
    };
    if let Some(list) = config.given("routes") {
        combinations::check(list, &plan);
    }
    Some(Plan { warnings: config.whole.checker.take_warnings(), ..plan })
}

/// An import lists what it could not carry over, so that the config cannot run until someone has decided.
fn undecided(item: &Field) -> Option<()> {
    item.fail(format!("undecided: {}", item.verbatim()?), "change the config or accept this, then remove the entry")
}

fn state(fields: &Fields) -> Option<State> {
    let uri = fields.optional("uri", source::uri);
    let field = fields.get("database")?;
    let database = field.string()?;
    let is_name = database.len() < 64 && !database.contains(|c: char| c.is_control() || "/\\. \"$*".contains(c));
    if !is_name || ["admin", "config", "local"].contains(&database.as_str()) {
        return field.fail("`database` is not a name that the state can have", "use a name such as `opgate`");
    }
    Some(State { uri: uri?, database })
}

fn bus(fields: &Fields) -> Option<BusOptions> {
    let replicas = fields.count("replicas");
    let max_queue_size = fields.get("max_queue_size")?.size();
    let max_dead_letter_size = fields.get("max_dead_letter_size")?.size();
    Some(BusOptions {
        replicas: replicas?,
        max_queue_size: max_queue_size?,
        max_dead_letter_size: max_dead_letter_size?,
    })
}
