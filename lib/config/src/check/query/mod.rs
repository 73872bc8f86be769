//! Reads queries and ids, and warns where they will not match what their author meant.
//!
//! A mapping is always read as YAML and Extended JSON, so a warning never changes what a query matches. A query that
//! is given as one string is read as mongosh would.

mod hint;
mod lint;
mod names;
mod patterns;
mod values;

use bson::{Bson, Document};
pub use hint::Scope;
use lint::Lint;
use opgate_event::Query;
pub use values::spelling_as;

use super::{Field, literal::Variables};
use crate::{
    characters::{pasted, shown},
    shell,
    tree::{Node, Value},
};

const EXAMPLE: &str = "write a MongoDB query such as `{total: {$gt: 100}}`";
const PCRE_SPELLINGS: &str = r"write it for PCRE2, as in `[\w.-]`, `\x{e9}` and `\p{L}`";

impl Field<'_> {
    pub fn query(&self, scope: Scope) -> Option<Query> {
        let conditions = Self { node: self.conditions()?, ..self.clone() };
        let document = conditions.document(scope.variables())?;
        let mut lint = Lint::new(self, scope);
        lint.query(&conditions.node, "");
        match Query::from_document(&document) {
            Ok(query) => {
                lint.warn();
                for cause in query.outdated_patterns() {
                    self.warn(format!("MongoDB would refuse a regular expression here: {cause}"), PCRE_SPELLINGS);
                }
                Some(query)
            }
            Err(error) => {
                lint.explain_error();
                self.fail(
                    format!("invalid `query`: {error}"),
                    format!("{EXAMPLE}; `script` can do what a query cannot"),
                )
            }
        }
    }

    /// The query as a mapping, whether it was written as a string, a `$match` stage or a list of such stages.
    fn conditions(&self) -> Option<Node> {
        let node = match self.node.text().map(|text| shell::query(text, &self.node)) {
            None => self.node.clone(),
            Some(Ok(parsed)) => parsed,
            Some(Err(error)) => {
                return Self { node: error.at, ..self.clone() }
                    .fail(format!("invalid `query`: {}", error.cause), EXAMPLE);
            }
        };
        let Value::List(stages) = &node.value else { return Some(match_stage(&node).unwrap_or(node)) };
        match stages.iter().map(match_stage).collect::<Option<Vec<_>>>().as_deref() {
            Some([only]) => Some(only.clone()),
            Some(all @ [_, ..]) => Some(node.map(vec![(node.standing_in("$and"), node.list(all.to_vec()))])),
            _ => self.fail("`query` is a list, and not one of `$match` stages alone", EXAMPLE),
        }
    }

    /// One of a route's `ids`.
    pub fn id(&self, route: &str) -> Option<Bson> {
        let id = self.bson(Variables::Resolved)?;
        let mut lint = Lint::new(self, Scope::Route(route));
        lint.id(&self.node);
        lint.warn();
        Some(id)
    }

    /// One of a route's `changed`.
    pub fn changed_path(&self, route: &str) -> Option<String> {
        let path = self.path()?;
        let mut lint = Lint::new(self, Scope::Route(route));
        lint.changed(&self.node);
        lint.warn();
        Some(path)
    }

    /// Warns of mistakes in a source's `$match` stages. `stages` are this list's items.
    pub fn lint_stages(&self, stages: &[Document], on_stream: bool) {
        let Value::List(items) = &self.node.value else { return };
        let mut scope = if on_stream { Scope::ChangeStream } else { Scope::Stage };
        for (item, stage) in items.iter().zip(stages) {
            if let Some(query) = match_stage(item) {
                let mut lint = Lint::new(self, scope);
                lint.query(&query, "");
                lint.warn();
            } else if !stage.contains_key("$unset") {
                // This stage may add fields to the event.
                scope = Scope::Stage;
            }
        }
    }

    /// Warns of a namespace that is valid, but that no collection is likely to have.
    pub fn lint_namespace(&self) {
        let text = self.node.text().unwrap_or_default();
        if let Some((what, cleaned)) = pasted(text, self.node.is_plain()) {
            self.warn(format!("`{}` has {what}", shown(text)), format!("write `{}`", shown(&cleaned)));
        } else if let Some(hint) = names::several(text) {
            self.warn(hint.message, hint.help);
        }
    }

    /// Warns of a pattern that YAML or a copy from JavaScript has changed.
    pub fn lint_pattern(&self) {
        if let Some(hint) = patterns::of_pattern(&self.node, false) {
            self.warn(hint.message, hint.help);
        }
    }
}

/// The query of `{$match: query}`.
fn match_stage(node: &Node) -> Option<Node> {
    match node.entries() {
        [(key, query)] if key.text() == Some("$match") => Some(query.clone()),
        _ => None,
    }
}
