//! Compares what routes assume of their documents with a sample of those. It keeps types and names, never values.

use std::collections::{BTreeMap, BTreeSet};

use bson::{Bson, RawDocument, spec::ElementType as Kind};
use opgate_event::{Value, type_name};

use crate::{
    Problem, Warning, Warnings,
    characters::{quoted, shown},
    check::spelling_as,
    problem::closest,
    warning::{Assumption, SUPPRESS},
};

/// The most field names kept for each path. This bounds memory on a collection with arbitrary keys.
const MAX_NAMES: usize = 1000;

/// What some of a route's documents hold at the paths that it names.
#[derive(Default)]
pub struct Sample {
    route: String,
    documents: usize,
    fields: BTreeMap<String, Seen>,
}

#[derive(Default)]
struct Seen {
    /// The types of the values, and of their elements.
    kinds: Vec<Kind>,
    /// The number of fields of each subdocument.
    sizes: BTreeSet<usize>,
    /// For documents that lack the path: the depth of the missing part, and the field names found at that depth.
    other_names: BTreeSet<(usize, String)>,
}

impl Sample {
    pub fn add(&mut self, document: &RawDocument) {
        self.documents += 1;
        for (path, seen) in &mut self.fields {
            seen.follow(document.into(), &path.split('.').collect::<Vec<_>>(), 0);
        }
    }

    /// Whether the route names no field, so that there is nothing to sample for.
    pub fn is_needless(&self) -> bool {
        self.fields.is_empty()
    }
}

impl Warnings {
    /// An empty sample of the fields that this route names.
    pub fn new_sample(&self, route: &str) -> Sample {
        let own = self.assumptions.iter().filter(|assumption| assumption.route == route);
        let fields = own.map(|assumption| (assumption.path.clone(), Seen::default())).collect();
        Sample { route: route.to_owned(), documents: 0, fields }
    }

    /// Adds warnings for what the sample contradicts, and removes the guesses that it disproves.
    pub fn revise(&mut self, sample: &Sample) {
        let (mut settled, mut added) = (BTreeSet::new(), Vec::new());
        for assumption in self.assumptions.iter().filter(|each| each.route == sample.route && sample.documents > 0) {
            let Some(seen) = sample.fields.get(&assumption.path) else { continue };
            let (found, is_confirmed) = match &assumption.value {
                None if seen.kinds.is_empty() => (Some(seen.absence(&assumption.path, sample.documents)), false),
                None => (None, true),
                Some(value) => (seen.mismatch(assumption, value), seen.holds_only(value)),
            };
            let found = found.map(|(message, help)| Warning(Problem { message, help, ..assumption.position.clone() }));
            match &assumption.warning {
                None => added.extend(found),
                // For a wrong type the sample's warning is better. For a missing field the guess explains more.
                Some(guess)
                    if assumption.is_guess && (is_confirmed || found.is_some() && assumption.value.is_some()) =>
                {
                    settled.insert(guess.clone());
                    added.extend(found);
                }
                Some(_) => {}
            }
        }
        self.list.retain(|warning| !settled.contains(warning));
        self.list.extend(added);
        self.list.sort();
        self.list.dedup();
    }
}

impl Seen {
    /// As in a query, a part can name a field of an array's elements, or a position.
    fn follow(&mut self, value: Value<'_>, parts: &[&str], depth: usize) {
        let elements = value.items().filter(|_| value.is_array());
        let Some(part) = parts.get(depth) else { return elements.chain([value]).for_each(|value| self.record(value)) };
        if let Some(child) = value.get(part) {
            self.follow(child, parts, depth + 1);
        } else if value.is_document() && self.kinds.is_empty() && self.other_names.len() < MAX_NAMES {
            let names = value.fields().take(MAX_NAMES).map(|(name, _)| String::from_utf8_lossy(name).into_owned());
            self.other_names.extend(names.map(|name| (depth, name)));
        }
        elements.filter(|element| element.is_document()).for_each(|element| self.follow(element, parts, depth));
    }

    fn record(&mut self, value: Value<'_>) {
        if !self.kinds.contains(&value.kind()) {
            self.kinds.push(value.kind());
        }
        self.sizes.extend(value.is_document().then(|| value.fields().count()));
    }

    /// The types seen, except null and array, which do not show the field's real type.
    fn value_kinds(&self) -> Vec<Kind> {
        self.kinds.iter().copied().filter(|kind| !matches!(kind, Kind::Null | Kind::Array)).collect()
    }

    fn holds_only(&self, value: &Bson) -> bool {
        let kinds = self.value_kinds();
        !kinds.is_empty() && kinds.iter().all(|kind| type_class(*kind) == type_class(value.element_type()))
    }

    fn absence(&self, path: &str, documents: usize) -> (String, String) {
        let mut parts: Vec<_> = path.split('.').collect();
        let depth = self.other_names.last().map_or(0, |(depth, _)| *depth);
        let names = self.other_names.iter().filter(|(at, _)| *at == depth).map(|(_, name)| name.as_str());
        let help = match closest(parts[depth], names) {
            Some(name) => {
                parts[depth] = name;
                format!("did you mean `{}`?", shown(&parts.join(".")))
            }
            None => format!("check its spelling, or end the line with `{SUPPRESS}` if the field is rare or new"),
        };
        (format!("no sampled document has `{}` ({documents} sampled)", shown(path)), help)
    }

    fn mismatch(&self, assumption: &Assumption, value: &Bson) -> Option<(String, String)> {
        let (path, kinds) = (shown(&assumption.path), self.value_kinds());
        let holds = |kind| self.kinds.iter().any(|seen| type_class(*seen) == type_class(kind));
        let fits = match value {
            Bson::Null | Bson::Undefined | Bson::MinKey | Bson::MaxKey => true,
            // Most fractions have no exact double, so they equal no decimal.
            Bson::Double(number) if kinds == [Kind::Decimal128] => (number * 1024.0).fract() == 0.0,
            Bson::Document(document) if self.sizes.first().is_some_and(|fewest| *fewest > document.len()) => {
                let field = quoted(&format!("{path}.{}", document.keys().next()?));
                let message =
                    format!("`{path}` is compared as a whole, and each sampled one has more fields than this");
                return Some((message, format!("name each field by its path, as in `{field}: …`")));
            }
            _ => holds(value.element_type()),
        };
        let kind = *kinds.first().filter(|_| !fits)?;
        let written = assumption.written.as_deref();
        let spelling = match value {
            Bson::Array(_) => Some("{$in: […]}".to_owned()),
            Bson::String(text) => written.and_then(|written| spelling_as(kind, written, text)),
            Bson::Document(_) => None,
            _ => written.and_then(|written| spelling_as(kind, written, written)),
        };
        let names = kinds.iter().map(|kind| type_name(*kind)).collect::<Vec<_>>().join(" or ");
        let given = type_name(value.element_type());
        let help = spelling.map_or_else(|| format!("write a value of type {names}"), |text| format!("write `{text}`"));
        Some((format!("`{path}` has the type {names} in the sampled documents, but this value's is {given}"), help))
    }
}

/// One name for the kinds that can equal each other. A regular expression matches strings.
pub(crate) fn type_class(kind: Kind) -> &'static str {
    match kind {
        Kind::Int32 | Kind::Int64 | Kind::Double | Kind::Decimal128 => "number",
        Kind::String | Kind::Symbol | Kind::RegularExpression => "string",
        other => type_name(other),
    }
}
