//! Walks a query, and collects its hints and what it assumes of the documents.

use std::collections::HashSet;

use bson::Bson;

use super::{
    hint::{Hint, Scope, is_operators},
    names, patterns,
    values::{self, Operand},
};
use crate::{Warning, characters::shown, check::Field, sample::type_class, tree::Node, warning::Assumption};

pub struct Lint<'l> {
    field: &'l Field<'l>,
    scope: Scope<'l>,
    hints: Vec<(Node, Hint)>,
    assumptions: Vec<Assumption>,
}

impl<'l> Lint<'l> {
    pub fn new(field: &'l Field<'l>, scope: Scope<'l>) -> Self {
        Self { field, scope, hints: Vec::new(), assumptions: Vec::new() }
    }

    pub fn warn(self) {
        for (node, hint) in &self.hints {
            self.at(node).warn(&hint.message, &hint.help);
        }
        self.field.checker.assumptions.borrow_mut().extend(self.assumptions);
    }

    /// Reports the hints as errors, for a query that does not compile. They often explain it better than the compiler.
    pub fn explain_error(self) {
        for (node, hint) in self.hints.iter().filter(|(_, hint)| !hint.is_guess) {
            self.at(node).report(&hint.message, &hint.help);
        }
    }

    /// `parent` is the path of the array whose elements the query is matched against, or empty.
    pub fn query(&mut self, query: &Node, parent: &str) {
        for (key, value) in self.sound_entries(query) {
            match key.text().unwrap_or_default() {
                "$and" | "$or" | "$nor" => value.items().iter().for_each(|branch| self.query(branch, parent)),
                operator if operator.starts_with('$') => {}
                name => {
                    let path = if parent.is_empty() { name.to_owned() } else { format!("{parent}.{name}") };
                    let of_event = || names::of_event_field(name, value, self.scope).filter(|_| parent.is_empty());
                    let hint = names::of_path(name).or_else(|| names::of_logic(name, value)).or_else(of_event);
                    self.note(key, &path, None, hint);
                    self.condition(&path, value);
                }
            }
        }
    }

    pub fn id(&mut self, id: &Node) {
        self.operand("_id", "ids", id, true);
    }

    pub fn changed(&mut self, node: &Node) {
        let path = node.text().unwrap_or_default();
        let hint = names::of_key(node).or_else(|| names::of_changed(path));
        self.note(node, path, None, hint);
    }

    fn condition(&mut self, path: &str, condition: &Node) {
        if !is_operators(condition) {
            return self.operand(path, "", condition, true);
        }
        // If the condition has `$type`, the author chose the value's type on purpose.
        let check_type = condition.entries().iter().all(|(key, _)| key.text() != Some("$type"));
        for (key, operand) in self.sound_entries(condition) {
            match key.text().unwrap_or_default() {
                operator @ ("$eq" | "$ne" | "$gt" | "$gte" | "$lt" | "$lte") => {
                    self.operand(path, operator, operand, check_type);
                }
                operator @ ("$in" | "$nin" | "$all") => self.list(path, operator, operand.items(), check_type),
                "$elemMatch" if !is_operators(operand) => self.query(operand, path),
                "$not" if !is_operators(operand) => self.operand(path, "$not", operand, check_type),
                "$elemMatch" | "$not" => self.condition(path, operand),
                "$exists" => self.hint(operand, values::of_exists(operand)),
                "$regex" => {
                    let hint = patterns::of_pattern(operand, true);
                    self.note(operand, path, self.value(operand), hint);
                }
                _ => {}
            }
        }
    }

    fn list(&mut self, path: &str, operator: &str, items: &[Node], check_type: bool) {
        let (conditions, values): (Vec<_>, Vec<_>) = items.iter().partition(|item| is_operators(item));
        conditions.into_iter().for_each(|condition| self.condition(path, condition));
        // A list such as `["66f1…", {$oid: "66f1…"}]` or `[null, ""]` allows for several types on purpose.
        let has_typed = values.iter().any(|item| !item.entries().is_empty() || item.is_null());
        let classes: HashSet<_> =
            values.iter().filter_map(|item| Some(type_class(self.value(item)?.element_type()))).collect();
        let is_mixed = has_typed && classes.len() > 1;
        let twins: HashSet<_> = values.iter().filter_map(|item| item.entries().first()?.1.text()).collect();
        for item in values {
            let has_twin = item.text().is_some_and(|text| twins.contains(text));
            self.operand(path, operator, item, check_type && !has_twin);
            if is_mixed {
                self.assumptions.pop_if(|last| last.value.is_some() && last.warning.is_none());
            }
        }
    }

    /// `operator` is empty where the value follows the field's name.
    fn operand(&mut self, path: &str, operator: &str, node: &Node, check_type: bool) {
        let Some(value) = self.value(node) else { return };
        let hint = match &value {
            Bson::Document(_) => {
                for (key, inner) in self.sound_entries(node) {
                    self.operand(&format!("{path}.{}", key.text().unwrap_or_default()), "$eq", inner, check_type);
                }
                names::of_subdocument(path, node)
            }
            Bson::Array(_) => {
                node.items().iter().for_each(|item| self.operand(path, "$in", item, check_type));
                None
            }
            Bson::RegularExpression(regex) => patterns::of_escapes(regex.pattern.as_str()),
            _ => values::of_scalar(&Operand { path, operator, node, value: &value, source: self.source(node) }),
        };
        match hint {
            Some(hint) if !check_type && !hint.is_guess => self.hint(node, Some(hint)),
            _ if !check_type => {}
            // In `ids`, 24 hex digits stand for both types.
            None if operator == "ids" && value.as_str().is_some_and(values::is_object_id) => {}
            hint => self.note(node, path, Some(value), hint),
        }
    }

    /// A mapping's entries, except those whose key gets a hint. Checking their values would report the mistake twice.
    fn sound_entries<'n>(&mut self, mapping: &'n Node) -> Vec<&'n (Node, Node)> {
        let (mut sound, mut seen, mut cut_at) = (Vec::new(), HashSet::new(), 0);
        for entry @ (key, value) in mapping.entries() {
            // YAML cuts `Timestamp(1, 2)` at its comma, and takes the rest for a key.
            if key.offset.is_some_and(|offset| offset < cut_at) {
                continue;
            }
            if let Some((offset, source)) = value.offset.zip(self.source(value)) {
                cut_at = offset + values::uncut(value, source).map_or(0, str::len);
            }
            let has_value = !value.is_null() || !matches!(value.text(), Some("" | "~")) || self.is_tilde(value);
            let hint = if !has_value {
                Some(names::without_value(key, self.source(key)))
            } else if seen.insert(key.text()) {
                names::of_key(key)
            } else {
                let message =
                    format!("`{}` is given twice, and only the last counts", shown(key.text().unwrap_or_default()));
                Some(Hint::new(message, "give it once with all its operators, or write `$and: [{…}, {…}]`"))
            };
            match hint {
                Some(hint) => self.hints.push((key.clone(), hint)),
                None => sound.push(entry),
            }
        }
        sound
    }

    /// Whether the source really has a `~`. The parser also gives `~` for a missing value.
    fn is_tilde(&self, node: &Node) -> bool {
        self.source(node).is_none_or(|source| source.starts_with('~'))
    }

    /// Records the assumption that documents have `path`, with values like `value`, and any hint against it.
    fn note(&mut self, node: &Node, path: &str, value: Option<Bson>, hint: Option<Hint>) {
        if let (Scope::Route(route), false) = (self.scope, path.contains("${")) {
            let warning = hint.as_ref().map(|hint| Warning(self.at(node).problem(&hint.message, &hint.help)));
            self.assumptions.push(Assumption {
                route: route.to_owned(),
                position: self.at(node).problem("", ""),
                path: path.to_owned(),
                value,
                written: node.entries().first().map_or(node, |(_, inner)| inner).text().map(str::to_owned),
                warning,
                is_guess: hint.as_ref().is_some_and(|hint| hint.is_guess),
            });
        }
        self.hint(node, hint);
    }

    fn hint(&mut self, node: &Node, hint: Option<Hint>) {
        self.hints.extend(hint.map(|hint| (node.clone(), hint)));
    }

    fn at(&self, node: &Node) -> Field<'l> {
        Field { node: node.clone(), ..self.field.clone() }
    }

    fn value(&self, node: &Node) -> Option<Bson> {
        self.at(node).bson(self.scope.variables())
    }

    /// The YAML file from this node on. None for a node of a query that is given as a string.
    fn source(&self, node: &Node) -> Option<&'l str> {
        self.field.checker.config.text.trim_start_matches('\u{feff}').get(node.offset?..)
    }
}
