//! The `join` step.

use bson::{Bson, Document};
use opgate_event::Query;

use super::Lookup;
use crate::{check::Scope, component::*, problem::suggest};

const MAX_LIMIT: usize = 1_000_000;
const ACCUMULATORS: &str = "$addToSet $avg $bottom $bottomN $concatArrays $count $first $firstN $last $lastN $max $maxN \
    $median $mergeObjects $min $minN $percentile $push $setUnion $stdDevPop $stdDevSamp $sum $top $topN";

pub(super) static KEYS: Section = Section {
    name: "join",
    about: "A `lookup` that refreshes this route's documents when the other collection changes.",
    keys: &[
        required("from", Text, "`db.collection`, or a collection with no dot in the event's database."),
        preset("local_field", Text, "_id", "A path in the event's document."),
        preset("foreign_field", Text, "_id", "A path in the documents of `from`."),
        required("as", Text, "The field that takes the result."),
        preset("many", Flag, "false", "An array of every match, in place of one document or null."),
        optional("query", Shape::Query, "Only the documents of `from` that match."),
        optional("sort", Shape::Document, "The order of the matches, as in `{date: -1}`. Ties go by `_id`."),
        optional("limit", Shape::Count(MAX_LIMIT), "With `many`, the most matches to keep."),
        optional("fields", TEXTS, "The only paths to keep of each match."),
        optional("group", Shape::Document, "In place of the matches, accumulators over them, as in `{n: {$sum: 1}}`."),
    ],
};

#[derive(Clone, Debug, PartialEq)]
pub struct JoinStep {
    pub lookup: Lookup,
    pub query: Option<Query>,
    /// Each path, and whether it ascends.
    pub sort: Vec<(String, bool)>,
    pub limit: Option<usize>,
    /// Empty for all.
    pub fields: Vec<String>,
    /// Each field of the result, its accumulator and that one's argument. Empty if there is no `group`.
    pub group: Vec<(String, String, Bson)>,
}

impl From<Lookup> for JoinStep {
    fn from(lookup: Lookup) -> Self {
        Self { lookup, query: None, sort: Vec::new(), limit: None, fields: Vec::new(), group: Vec::new() }
    }
}

impl JoinStep {
    /// The paths in `from` that the result depends on. None if it may depend on any.
    pub fn used_paths(&self) -> Option<Vec<String>> {
        if self.fields.is_empty() && self.group.is_empty() {
            return None;
        }
        let mut paths = vec![self.lookup.foreign_field.clone()];
        paths.extend(self.fields.iter().cloned());
        paths.extend(self.sort.iter().map(|(path, _)| path.clone()));
        paths.extend(self.query.iter().flat_map(Query::paths).map(|path| path.join(".")));
        self.group.iter().try_for_each(|(.., argument)| add_paths(argument, &mut paths))?;
        Some(paths)
    }
}

/// Adds the paths that an expression reads. None if it may read the whole document.
fn add_paths(expression: &Bson, paths: &mut Vec<String>) -> Option<()> {
    match expression {
        Bson::String(text) if text.starts_with("$$ROOT") || text.starts_with("$$CURRENT") => return None,
        Bson::String(text) if !text.starts_with("$$") => paths.extend(text.strip_prefix('$').map(str::to_owned)),
        Bson::Array(items) => items.iter().try_for_each(|item| add_paths(item, paths))?,
        Bson::Document(fields) if fields.contains_key("$getField") => return None,
        Bson::Document(fields) => {
            paths.extend(fields.get_document("sortBy").into_iter().flat_map(Document::keys).cloned());
            fields.values().try_for_each(|inner| add_paths(inner, paths))?;
        }
        _ => {}
    }
    Some(())
}

impl StepType for JoinStep {
    fn read(fields: &Fields, earlier: &[Step]) -> Option<Self> {
        let lookup = Lookup::read(fields, earlier);
        let query = fields.optional("query", |field| field.query(Scope::Stage));
        let (sort, group) = (fields.optional("sort", sort), fields.optional("group", group));
        let limit = fields.optional("limit", |_| fields.count("limit"));
        let kept = fields.several("fields", Field::path);
        ["many", "limit", "fields"].into_iter().for_each(|key| fields.exclusive("group", key));
        let lookup = lookup?;
        if let Some(limit) = fields.given("limit").filter(|_| !lookup.many && !fields.has("group")) {
            limit.report("`limit` needs `many: true`", "add it, or remove `limit` to join one document");
        }
        if let Some(into) = fields.given("as").filter(|_| lookup.into.split('.').next() == Some("_id")) {
            into.report("`as` cannot replace `_id`", "name another field");
        }
        let (sort, group) = (sort?.unwrap_or_default(), group?.unwrap_or_default());
        Some(Self { lookup, query: query?, sort, limit: limit?, fields: kept?, group })
    }

    fn rescan_key(&self) -> Option<Vec<String>> {
        let mut key = self.lookup.rescan_key()?;
        let query = self.query.iter().flat_map(|query| query.source().as_bytes()).map(|byte| format!("{byte:02x}"));
        let sort = self.sort.iter().map(|(path, ascends)| format!("{path}\0{ascends}\0"));
        let group = self.group.iter().map(|(name, accumulator, argument)| {
            format!("{name}\0{accumulator}\0{}\0", argument.clone().into_canonical_extjson())
        });
        let limit = self.limit.unwrap_or(0).to_string();
        key.extend([query.collect(), sort.collect(), limit, self.fields.join("\0"), group.collect()]);
        Some(key)
    }

    fn shapes_documents(&self) -> bool {
        true
    }

    fn may_set(&self, path: &str) -> bool {
        self.lookup.may_set(path)
    }

    fn searches(&self) -> Option<(Option<&str>, &str, &str)> {
        self.lookup.searches()
    }

    fn as_join(&self) -> Option<&JoinStep> {
        Some(self)
    }
}

fn sort(field: &Field) -> Option<Vec<(String, bool)>> {
    let entry = |(path, direction): &(Field, Field)| {
        let help = "write `1` to ascend or `-1` to descend";
        let ascends = direction.parsed("a direction", help, |text| ["-1", "1"].iter().position(|it| *it == text));
        Some((path.path()?, ascends? == 1))
    };
    all(field.entries()?.iter().map(entry))
}

fn group(field: &Field) -> Option<Vec<(String, String, Bson)>> {
    let example = "write `count: {$sum: 1}` or `stars: {$avg: $stars}`";
    let entry = |(name, value): &(Field, Field)| {
        if name.key.is_empty() || name.key == "_id" || name.key.starts_with('$') || name.key.contains(['.', '\0']) {
            return name.invalid("a name for a field of `group`", "use any name but `_id`, with no `$` or dot");
        }
        let entries = value.entries()?;
        let [(accumulator, argument)] = entries.as_slice() else {
            return value.fail(format!("`{}` needs exactly one accumulator", name.key), example);
        };
        if !ACCUMULATORS.split_whitespace().any(|known| known == accumulator.key) {
            return accumulator.invalid("an accumulator", suggest(&accumulator.key, ACCUMULATORS.split_whitespace()));
        }
        let expression = argument.bson(Variables::Resolved)?;
        if expression.as_str().is_some_and(|text| !text.starts_with('$')) {
            argument.warn(format!("`{}` is given a constant", accumulator.key), "begin a field's path with `$`");
        }
        Some((name.key.clone(), accumulator.key.clone(), expression))
    };
    match field.entries()? {
        entries if entries.is_empty() => field.fail("`group` is empty", example),
        entries => all(entries.iter().map(entry)),
    }
}
