//! Parses YAML into a tree. Depth and alias expansion are limited.

use std::collections::{HashMap, HashSet};

use serde_saphyr::granit_parser::{Event, Marker, Parser, ScalarStyle};

use crate::{
    Problem,
    problem::QUOTING,
    shell,
    tree::{Node, Value},
};

const MAX_DEPTH: usize = 64;
/// The size limit with aliases expanded, counting the bytes of each scalar and `NODE_WEIGHT` for each node.
const MAX_WEIGHT: usize = 8 << 20;
const NODE_WEIGHT: usize = 16;
const AS_IN_MONGOSH: &str = "write `query: |` and indent the query below it, to have it read as in mongosh";

/// Parses the file's one document. None after a fatal problem; others are only added to `problems`.
pub fn parse(file: &str, text: &str, problems: &mut Vec<Problem>) -> Option<Node> {
    let mut builder = Builder { file, problems, anchors: HashMap::new(), open: Vec::new(), root: None };
    match builder.read(text.trim_start_matches('\u{feff}')) {
        Ok(Some(root)) => return Some(root),
        Ok(None) => problems.push(Problem::of_file(file, "the config is empty", "`opgate init` writes a starter")),
        Err(problem) => problems.push(problem),
    }
    None
}

struct Builder<'b> {
    file: &'b str,
    problems: &'b mut Vec<Problem>,
    anchors: HashMap<usize, Node>,
    /// The lists and mappings that are still open: the position, the anchor and the nodes so far of each.
    open: Vec<(Marker, usize, Vec<Node>)>,
    root: Option<Node>,
}

impl Builder<'_> {
    fn read(&mut self, text: &str) -> Result<Option<Node>, Problem> {
        for event in Parser::new_from_str(text) {
            let (event, span) = event.map_err(|error| {
                let line = text.lines().nth(error.marker().line().saturating_sub(1)).unwrap_or_default();
                let help = match line.trim_start_matches(' ').starts_with('\t') {
                    true => "indent with spaces, not tabs".to_owned(),
                    false if line.starts_with("```") => "remove the lines of Markdown's code fence".to_owned(),
                    false if text.trim_start().starts_with("//") || line.trim_start().starts_with("//") => {
                        "begin a comment with `#`, not `//`".to_owned()
                    }
                    false if line.contains("query:") || self.is_in_query() => query_help(text, error.marker()),
                    false => format!("check the indentation and the brackets; {QUOTING}"),
                };
                self.problem(position(error.marker()), &format!("invalid YAML: {}", error.kind()), &help)
            })?;
            let at = position(&span.start);
            if event.tag().is_some_and(|tag| tag.is_custom()) {
                self.problems.push(self.problem(at, "YAML tags such as `!name` are not supported", QUOTING));
            }
            let is_string = event.tag().is_some_and(|tag| tag.is_yaml_core_schema_tag("str"));
            match event {
                Event::Scalar { value, style, anchor_id, .. } => {
                    let weight = NODE_WEIGHT + value.len();
                    let value = Value::Scalar {
                        text: (*value).into(),
                        plain: matches!(style, ScalarStyle::Plain { .. }) && !is_string,
                    };
                    let offset = span.start.byte_offset();
                    self.add(Node { line: at.0, column: at.1, value, offset, weight, height: 0 }, anchor_id)?;
                }
                Event::Alias { anchor_id, .. } => {
                    let inside_itself = || self.problem(at, "an alias is inside its own anchor", "write the value out");
                    self.add(self.anchors.get(&anchor_id).cloned().ok_or_else(inside_itself)?, 0)?;
                }
                Event::SequenceStart { anchor_id, .. } | Event::MappingStart { anchor_id, .. } => {
                    self.within_depth(at, 1)?;
                    self.open.push((span.start, anchor_id, Vec::new()));
                }
                Event::SequenceEnd { .. } => self.close(false)?,
                Event::MappingEnd { .. } => self.close(true)?,
                _ => {}
            }
        }
        Ok(self.root.take())
    }

    fn is_in_query(&self) -> bool {
        self.open.iter().any(|(_, _, nodes)| nodes.len() % 2 == 1 && nodes.last().and_then(Node::text) == Some("query"))
    }

    fn close(&mut self, is_map: bool) -> Result<(), Problem> {
        let Some((start, anchor, nodes)) = self.open.pop() else { return Ok(()) };
        let (line, column) = position(&start);
        let weight = nodes.iter().fold(NODE_WEIGHT, |sum, node| sum.saturating_add(node.weight));
        if weight > MAX_WEIGHT {
            return Err(self.problem(
                (line, column),
                "aliases expand this past the limit of 8MiB",
                "use fewer aliases",
            ));
        }
        let height = 1 + nodes.iter().map(|node| node.height).max().unwrap_or(0);
        let value = if is_map { Value::Map(self.entries(&nodes).into()) } else { Value::List(nodes.into()) };
        self.add(Node { line, column, value, offset: None, weight, height }, anchor)
    }

    fn entries(&mut self, nodes: &[Node]) -> Vec<(Node, Node)> {
        let (mut entries, mut merged, mut seen) = (Vec::new(), Vec::new(), HashSet::new());
        for [key, value] in nodes.as_chunks().0 {
            let at = (key.line, key.column);
            match (key.text(), &value.value) {
                (None, _) => self.problems.push(self.problem(at, "a key must be text", QUOTING)),
                (Some("<<"), Value::List(maps)) => merged.extend(maps.iter()),
                (Some("<<"), _) => merged.push(value),
                (Some(name), _) if seen.insert(name) => entries.push((key.clone(), value.clone())),
                (Some(name), _) => {
                    self.problems.push(self.problem(at, &format!("duplicate key `{name}`"), "keep one of the two"));
                }
            }
        }
        for node in merged {
            let Value::Map(inherited) = &node.value else {
                self.problems.push(self.problem((node.line, node.column), "`<<` merges mappings", "write `<<: *name`"));
                continue;
            };
            entries.extend(inherited.iter().filter(|(key, _)| seen.insert(key.text().unwrap_or_default())).cloned());
        }
        entries
    }

    fn add(&mut self, node: Node, anchor: usize) -> Result<(), Problem> {
        let at = (node.line, node.column);
        self.within_depth(at, node.height)?;
        if anchor != 0 {
            self.anchors.insert(anchor, node.clone());
        }
        match self.open.last_mut() {
            Some((_, _, nodes)) => nodes.push(node),
            None if node.is_null() => {}
            None if self.root.is_none() => self.root = Some(node),
            None => return Err(self.problem(at, "the file holds a second YAML document", "remove the `---` above")),
        }
        Ok(())
    }

    fn within_depth(&self, at: (usize, usize), height: usize) -> Result<(), Problem> {
        match self.open.len() + height > MAX_DEPTH {
            true => Err(self.problem(at, "the config is nested deeper than the limit of 64 levels", "flatten it")),
            false => Ok(()),
        }
    }

    fn problem(&self, (line, column): (usize, usize), message: &str, help: &str) -> Problem {
        Problem { line, column, ..Problem::of_file(self.file, message, help) }
    }
}

/// The help for a YAML syntax error in a query. If the query is valid in mongosh, it shows the YAML form.
fn query_help(text: &str, error: &Marker) -> String {
    let respelt = || {
        let (before, _) = text.get(..error.byte_offset()?)?.rsplit_once("query:")?;
        let (query, _) = shell::leading_value(&text[before.len() + "query:".len()..], &Node::at(0, 0)).ok()?;
        (!query.entries().is_empty()).then(|| format!("write `query: {}`", shell::spelling(&query)))
    };
    format!("{}; or {AS_IN_MONGOSH}", respelt().unwrap_or_else(|| "check the brackets and the quotes".to_owned()))
}

fn position(marker: &Marker) -> (usize, usize) {
    (marker.line(), marker.col() + 1)
}
