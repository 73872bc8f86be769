//! Turns a YAML tree into a [`Plan`]. A function that finds a problem records it and returns None. Its caller reads the
//! remaining keys before it returns None too, so that one pass finds every problem.

pub(crate) mod field;
pub(crate) mod literal;
mod matcher;
mod query;
pub(crate) mod request;
mod route;
pub(crate) mod scalar;
mod script;
mod sink;
pub(crate) mod source;
mod step;
mod test;

use std::{
    cell::{Cell, RefCell},
    collections::{BTreeMap, HashSet},
    path::Path,
};

use bson::Bson;
use field::{Field, Fields};
use opgate_event::Query;
pub use query::spelling_as;

use crate::{
    BusOptions, ConfigSource, Plan, Problem, Problems, State, Warning, Warnings,
    config_source::MAX_BYTES,
    grammar::root,
    sample::Assumption,
    shell,
    warning::SUPPRESS,
    yaml::{self, Node},
};

/// A file with more problems than this is probably not a config, and the rest would only hide the first.
const MAX_PROBLEMS: usize = 200;

struct Checker<'b> {
    bundle: &'b ConfigSource,
    /// Where to read script files that the `ConfigSource` does not hold.
    directory: Option<&'b Path>,
    /// This process runs every service, so the variables of connections must be set too.
    needs_variables: bool,
    files: RefCell<BTreeMap<String, String>>,
    lacks_a_file: Cell<bool>,
    problems: RefCell<Vec<Problem>>,
    warnings: RefCell<Vec<Warning>>,
    assumptions: RefCell<Vec<Assumption>>,
}

pub fn plan(bundle: &ConfigSource, needs_variables: bool) -> Result<Plan, Problems> {
    Checker { needs_variables, ..Checker::new(bundle, None) }.check()
}

/// Reads a tail's query, in Extended JSON or mongosh syntax. Messages show `name` as the file name.
pub fn read_query(name: &str, text: &str) -> Result<(Query, Warnings), Problems> {
    let bundle = ConfigSource::from_text(name, text);
    let checker = Checker::new(&bundle, None);
    let query = Field::root(&checker, Node::at(1, 1).quoted(text)).query(query::Scope::Tail);
    query.map(|query| (query, checker.take_warnings())).ok_or_else(|| Problems(checker.problems.take()))
}

/// An id that is written as in mongosh, such as `ObjectId("…")`. None for a bare word or number.
pub fn read_id(text: &str) -> Option<Bson> {
    let (node, taken) = shell::leading_value(text.trim(), &Node::at(1, 1)).ok()?;
    let bundle = ConfigSource::from_text("", text);
    let checker = Checker::new(&bundle, None);
    (taken == text.trim() && !node.is_plain()).then(|| Field::root(&checker, node).bson(literal::Variables::Kept))?
}

/// The text of every script file that the config names.
pub fn script_files(bundle: &ConfigSource, directory: &Path) -> Result<BTreeMap<String, String>, Problems> {
    let checker = Checker::new(bundle, Some(directory));
    match checker.check() {
        Err(problems) if checker.lacks_a_file.get() => Err(problems),
        _ => Ok(checker.files.take()),
    }
}

impl<'b> Checker<'b> {
    fn new(bundle: &'b ConfigSource, directory: Option<&'b Path>) -> Self {
        let files = RefCell::new(bundle.files.clone());
        Self {
            bundle,
            directory,
            needs_variables: false,
            files,
            lacks_a_file: Cell::default(),
            problems: RefCell::default(),
            warnings: RefCell::default(),
            assumptions: RefCell::default(),
        }
    }

    fn check(&self) -> Result<Plan, Problems> {
        let ConfigSource { name, text, .. } = self.bundle;
        if self.bundle.size() > MAX_BYTES {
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

    fn take_warnings(&self) -> Warnings {
        let lines = self.bundle.text.lines().zip(1..);
        let suppressed: HashSet<_> = lines.filter(|(text, _)| text.contains(SUPPRESS)).map(|(_, line)| line).collect();
        let (mut list, mut assumptions) = (self.warnings.take(), self.assumptions.take());
        list.retain(|warning| !suppressed.contains(&warning.0.line));
        assumptions.retain(|assumption| !suppressed.contains(&assumption.place.line));
        list.sort();
        list.dedup();
        list.truncate(MAX_PROBLEMS);
        Warnings { list, assumptions }
    }
}

/// The names that the config defines, even in parts that are invalid, so that one mistake is reported once.
#[derive(Default)]
pub(crate) struct Names {
    sources: Vec<String>,
    /// The sources with `documents: none`.
    without_documents: Vec<String>,
    /// The sources with `before: true`.
    with_before: Vec<String>,
    routes: Vec<String>,
    /// `route/sink`
    sinks: Vec<String>,
    /// The name of some route or sink could not be read.
    incomplete: bool,
}

fn whole(config: &Fields) -> Option<Plan> {
    let mut names = Names::default();
    let sources = config.get("sources").and_then(|sources| source::sources(&sources, &mut names));
    let routes = config.get("routes").and_then(|routes| routes.each(|item| route::route(item, &mut names)));
    names.incomplete |= routes.is_none();
    let tests = config.list("tests", |item| test::test(item, &names));
    let state = config.section_or_defaults("state", &root::STATE).and_then(|fields| state(&fields));
    let bus = config.section_or_defaults("bus", &root::BUS).and_then(|fields| bus(&fields));
    let warnings = config.whole.checker.take_warnings();
    Some(Plan { sources: sources?, routes: routes?, state: state?, bus: bus?, tests: tests?, warnings })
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
    Some(BusOptions { replicas: replicas?, max_queue_size: max_queue_size? })
}
