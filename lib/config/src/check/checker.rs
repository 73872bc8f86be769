//! What one pass over a config collects.

use std::{
    cell::{Cell, RefCell},
    collections::{BTreeMap, HashSet},
    path::Path,
};

use crate::{
    ConfigSource, Problem, Warning, Warnings,
    warning::{Assumption, SUPPRESS},
};

/// A file with more problems than this is probably not a config, and the rest would only hide the first.
pub const MAX_PROBLEMS: usize = 200;

pub struct Checker<'b> {
    pub config: &'b ConfigSource,
    /// Where to read script files that the `ConfigSource` does not hold.
    pub directory: Option<&'b Path>,
    /// This process runs every service, so the variables of connections must be set too.
    pub needs_variables: bool,
    pub files: RefCell<BTreeMap<String, String>>,
    pub lacks_a_file: Cell<bool>,
    pub problems: RefCell<Vec<Problem>>,
    pub warnings: RefCell<Vec<Warning>>,
    pub assumptions: RefCell<Vec<Assumption>>,
}

impl<'b> Checker<'b> {
    pub fn new(config: &'b ConfigSource, directory: Option<&'b Path>) -> Self {
        let files = RefCell::new(config.files.clone());
        Self {
            config,
            directory,
            needs_variables: false,
            files,
            lacks_a_file: Cell::default(),
            problems: RefCell::default(),
            warnings: RefCell::default(),
            assumptions: RefCell::default(),
        }
    }

    pub fn take_warnings(&self) -> Warnings {
        let lines = self.config.text.lines().zip(1..);
        let suppressed: HashSet<_> = lines.filter(|(text, _)| text.contains(SUPPRESS)).map(|(_, line)| line).collect();
        let (mut list, mut assumptions) = (self.warnings.take(), self.assumptions.take());
        list.retain(|warning| !suppressed.contains(&warning.0.line));
        assumptions.retain(|assumption| !suppressed.contains(&assumption.position.line));
        list.sort();
        list.dedup();
        list.truncate(MAX_PROBLEMS);
        Warnings { list, assumptions }
    }
}

/// The names that the config defines, even in parts that are invalid, so that one mistake is reported once.
#[derive(Default)]
pub struct Names {
    pub sources: Vec<String>,
    /// The sources with `documents: none`.
    pub without_documents: Vec<String>,
    /// The sources with `before: true`.
    pub with_before: Vec<String>,
    pub routes: Vec<String>,
    /// `route/sink`
    pub sinks: Vec<String>,
    /// The name of some route or sink could not be read.
    pub incomplete: bool,
}
