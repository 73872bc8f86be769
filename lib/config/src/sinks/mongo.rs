//! The `mongo` sink's options. `publisher-mongo` runs it.

use opgate_event::{Op, Part, Template};

use crate::{Lookup, MaxSweep, NamespacePattern, Route, check::source, component::*};

pub(super) static KEYS: Section = Section {
    name: "mongo",
    about: "Writes to MongoDB in transactions. Its own writes do not trigger its route.",
    keys: &[
        NAME,
        required("uri", Text, "A replica set or a sharded cluster. The sink keeps its position there, in `state.database`."),
        required("collection", Text, "A template for `db.collection`."),
        required(
            "mode",
            Shape::Choice(&["insert", "mirror", "update"]),
            "`insert` appends the payload, or else the event. `mirror` keeps the collection equal to the route. \
             `update` runs what the script returns.",
        ),
        optional(
            "script",
            Text,
            "For `update`: `event => ({filter, update, upsert, many, arrayFilters})` or `{filter, delete: true}`, a list \
             of them, or null.",
        ),
        FILE,
        SCRIPT_TIMEOUT,
        MAX_MEMORY,
        preset(
            "max_sweep",
            Text,
            "90%",
            "For `mirror`: a scan that would remove more than this, and at least 10 documents, waits for `opgate sweep`.",
        ),
        choice("on_drop", &["delete", "keep"], "For `mirror`: what happens to the copies of a dropped or renamed collection."),
    ],
};

#[derive(Clone, Debug, PartialEq)]
pub struct MongoSink {
    pub uri: EnvString,
    pub collection: EnvTemplate,
    pub mode: MongoMode,
}

#[derive(Clone, Debug, PartialEq)]
pub enum MongoMode {
    Insert,
    Mirror { max_sweep: MaxSweep, keeps_dropped: bool },
    Update(Script),
}

impl SinkType for MongoSink {
    fn read(fields: &Fields, _: &[Step]) -> Option<Self> {
        let uri = fields.read("uri", source::uri);
        let name = fields.choice("mode", &["insert", "mirror", "update"]);
        let collection = fields.read("collection", |field| collection(field, name == Some("mirror")));
        let options = [("update", &["script", "file", "timeout", "max_memory"][..]), ("mirror", &["max_sweep", "on_drop"][..])];
        for (mode, keys) in options.into_iter().filter(|(mode, _)| name.is_some_and(|name| name != *mode)) {
            for field in keys.iter().filter_map(|key| fields.given(key)) {
                field.report(format!("`{}` needs `mode: {mode}`", field.key), "remove it, or change `mode`");
            }
        }
        let mode = match name? {
            "insert" => MongoMode::Insert,
            "update" => MongoMode::Update(fields.script()?),
            _ => {
                let keeps_dropped = fields.choice("on_drop", &[false, true]);
                MongoMode::Mirror { max_sweep: fields.read("max_sweep", MaxSweep::read)?, keeps_dropped: keeps_dropped? }
            }
        };
        Some(Self { uri: uri?, collection: collection?, mode })
    }

    fn needs(&self) -> Needs {
        let needs = Needs { publisher: Publisher::Mongo, total_order: true, ..Needs::default() };
        let MongoMode::Mirror { max_sweep, .. } = self.mode else { return needs };
        let (mirror, max_sweep) = (Some("mode: update"), Some(max_sweep));
        Needs { mirror, max_sweep, documents: true, scan_markers: true, repairs: true, no_reindex: true, ..needs }
    }

    fn has_same_destination(&self, other: &SinkKind) -> bool {
        other.mongo_writes().is_some_and(|other| (&self.uri, &self.collection) == (&other.uri, &other.collection))
    }

    fn location(&self) -> &str {
        self.collection.text().written()
    }

    fn placement(&self) -> Vec<String> {
        // A sink that becomes a mirror needs a scan.
        vec![self.uri.origin(), self.is_mirror().to_string()]
    }

    fn mongo_writes(&self) -> Option<&MongoSink> {
        Some(self)
    }
}

impl MongoSink {
    pub fn is_mirror(&self) -> bool {
        matches!(self.mode, MongoMode::Mirror { .. })
    }

    /// Patterns that include every collection that it may write to for the route, whatever its variables are.
    pub fn targets(&self, route: &Route) -> Vec<NamespacePattern> {
        let template = with_wildcards(self.collection.text());
        let target = |from: &NamespacePattern| {
            let name = template.as_ref().and_then(|template| fill(template, from.parts()).parse().ok());
            name.or_else(|| "*".parse().ok())
        };
        route.matcher.bounds().iter().filter_map(target).collect()
    }
}

impl Route {
    /// False only if none of its sinks can write to a collection that it watches or joins. Two URIs may name one deployment, so
    /// this compares only the collections' names.
    pub fn may_see_own_writes(&self) -> bool {
        let sinks = self.sinks.iter().filter_map(|sink| sink.kind.mongo_writes());
        sinks.flat_map(|sink| sink.targets(self)).any(|target| self.may_watch(&target) || self.may_join(&target))
    }

    /// Whether a change in such a collection can make a `join` step read the route's documents again.
    pub(crate) fn may_join(&self, pattern: &NamespacePattern) -> bool {
        let joins = self.steps.iter().filter_map(|step| step.as_join()).filter(|_| self.matcher.has_op(Op::Read));
        let mut joined = joins.flat_map(|join| {
            let Lookup { db, collection, .. } = &join.lookup;
            let beside = move |own: NamespacePattern| format!("{}.{collection}", db.as_deref().unwrap_or(own.parts().0));
            self.matcher.bounds().into_iter().map(beside)
        });
        joined.any(|name| name.parse().is_ok_and(|joined| pattern.may_overlap(&joined)))
    }

    pub(crate) fn may_watch(&self, pattern: &NamespacePattern) -> bool {
        match pattern.db().zip(pattern.collection()) {
            Some((db, collection)) => self.matcher.covers(db, collection),
            None => self.matcher.bounds().iter().any(|own| own.may_overlap(pattern)),
        }
    }
}

fn collection(field: &Field, is_mirror: bool) -> Option<EnvTemplate> {
    let collection = field.template()?;
    // A variable may hold anything, so the publisher checks the value again.
    if collection.text().written().contains("${") {
        return Some(collection);
    }
    let template = with_wildcards(collection.text())?;
    let sample = fill(&template, ("db", "collection"));
    let is_valid = sample.replace('*', "x").parse::<NamespacePattern>().is_ok() && sample.contains('.');
    if !is_valid || collection.text().written().contains('*') {
        return field.invalid("a collection's name", "write `db.collection`, such as `audit.orders` or `copy.{collection}`");
    }
    if is_mirror && !depends_only_on_namespace(&template) {
        return field.fail("a mirror's `collection` can use only `{db}` and `{collection}`", "give each collection a route");
    }
    Some(collection)
}

pub fn depends_only_on_namespace(template: &Template) -> bool {
    template.parts().all(|part| matches!(part, Part::Literal(_) | Part::Placeholder { root: "db" | "collection", .. }))
}

fn with_wildcards(text: &EnvString) -> Option<Template> {
    Template::parse(&text.expand(|_| Ok("*".to_owned())).ok()?).ok()
}

/// The template's text for a namespace, with `*` for every other placeholder.
fn fill(template: &Template, (db, collection): (&str, &str)) -> String {
    let text = template.parts().map(|part| match part {
        Part::Literal(text) => text,
        Part::Placeholder { root: "db", .. } => db,
        Part::Placeholder { root: "collection", .. } => collection,
        Part::Placeholder { .. } => "*",
    });
    text.collect()
}
