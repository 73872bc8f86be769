//! The `elastic` sink's options. `publisher-elastic` runs it.

use crate::{Auth, MaxSweep, component::*, request::AUTH};

pub(super) static KEYS: Section = Section {
    name: "elastic",
    about: "Mirrors its route in Elasticsearch or OpenSearch. Unless `deletes` is `ignore`, `ops` must hold the defaults.",
    keys: &[
        NAME,
        required("url", TEXTS, "The nodes of one cluster."),
        preset("index", Text, "{db}.{collection}", "A template; the name is lower-cased."),
        optional("create", Shape::Document, "Settings and mappings for an index that is missing."),
        optional("id", Text, "A template. By default the document's `_id`."),
        optional("routing", Text, "A template."),
        optional("join", Shape::Section(&JOIN), "Parents and children in one index."),
        optional("pipeline", Text, "An ingest pipeline."),
        choice("write", &["replace", "update"], "`update` keeps the fields that other programs add to a copy."),
        optional(
            "deletes",
            Shape::Choice(&["stateless", "stateful", "ignore"]),
            "By default `stateful` if a template, `_meta_monstache` or a plugin can make the location depend on the \
             document, and otherwise `stateless`. With `write: update`, `stateless` means `stateful`.",
        ),
        optional("delete_index_pattern", Text, "Where a `stateless` delete searches for a document's location."),
        preset("delete_protection", Flag, "true", "A delete that searches acts only on a single hit."),
        preset(
            "max_sweep",
            Text,
            "90%",
            "A scan that would remove more of an index than this, and at least 10 documents, waits for `opgate sweep`.",
        ),
        choice(
            "on_drop",
            &["keep", "delete", "resync"],
            "`delete` removes an index that the dropped collection alone feeds. `resync` scans again once the \
             collection is back.",
        ),
        choice("on_rename", &["as_drop", "keep"], "`keep` leaves the index of a collection that is renamed away."),
        optional("patches", Shape::Section(&PATCHES), "Keep each document's history. `{}` takes the defaults."),
        optional("user", Text, "For basic authentication."),
        optional("password", Text, "For basic authentication."),
        optional("api_key", Text, "In place of a user and password."),
        AUTH,
        TIMEOUT,
        TLS,
    ],
};

static JOIN: Section = Section {
    name: "parent_child",
    about: "Fills a field of type `join`.",
    keys: &[
        required("field", Text, "The field in the mapping."),
        required("name", Text, "The relation that these documents have."),
        optional("parent", Text, "A template for the parent's id. Leave it out for parents."),
    ],
};

static PATCHES: Section = Section {
    name: "patches",
    about: "A history of RFC 7396 merge patches inside each indexed document.",
    keys: &[
        preset("attribute", Text, "json-merge-patches", "The field that holds it."),
        preset("keep", Shape::Count(1_000_000), "100", "The most entries."),
    ],
};

#[derive(Clone, Debug, PartialEq)]
pub struct Elastic {
    /// At least one.
    pub urls: Vec<EnvString>,
    /// `{db}.{collection}` unless given. The sink lower-cases what it renders.
    pub index: EnvTemplate,
    /// The body of the request that creates a missing index: a JSON object.
    pub create: Option<serde_json::Value>,
    pub id: Option<EnvTemplate>,
    pub routing: Option<EnvTemplate>,
    pub join: Option<Join>,
    pub pipeline: Option<String>,
    pub write: WriteMode,
    /// With the default already worked out from the templates and the route's steps.
    pub deletes: Deletes,
    pub delete_index_pattern: Option<String>,
    pub delete_protection: bool,
    pub max_sweep: MaxSweep,
    pub on_drop: OnDrop,
    /// `on_rename: keep`
    pub ignores_renames: bool,
    pub patches: Option<Patches>,
    pub user: Option<EnvString>,
    pub password: Option<EnvString>,
    pub api_key: Option<EnvString>,
    pub auth: Option<Auth>,
    /// For one request.
    pub timeout: Duration,
    pub tls: Tls,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Join {
    pub field: String,
    pub name: String,
    /// None for the parents themselves.
    pub parent: Option<EnvTemplate>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum WriteMode {
    Replace,
    Update,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Deletes {
    Stateless,
    Stateful,
    Ignore,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum OnDrop {
    Keep,
    Delete,
    Resync,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Patches {
    pub attribute: String,
    /// At least 1.
    pub keep: usize,
}

impl SinkType for Elastic {
    fn read(fields: &Fields, steps: &[Step]) -> Option<Self> {
        fields.exclusive("api_key", "user");
        fields.exclusive("auth", "user");
        fields.exclusive("auth", "api_key");
        fields.needs("password", "user");
        let urls = fields.several("url", request::url).filter(|urls| !urls.is_empty());
        let index = fields.read("index", Field::template);
        let create = fields.optional("create", |body| body.entries().and_then(|_| body.json(Variables::Resolved)));
        let [id, routing] = ["id", "routing"].map(|key| fields.optional(key, Field::template));
        let join = fields.optional("join", join);
        let [pipeline, delete_index_pattern] =
            ["pipeline", "delete_index_pattern"].map(|key| fields.optional(key, Field::string));
        let choices = [Deletes::Stateless, Deletes::Stateful, Deletes::Ignore];
        let deletes = fields.optional("deletes", |_| fields.choice("deletes", &choices));
        let delete_protection = fields.read("delete_protection", Field::flag);
        let max_sweep = fields.read("max_sweep", MaxSweep::read);
        let on_drop = fields.choice("on_drop", &[OnDrop::Keep, OnDrop::Delete, OnDrop::Resync]);
        let write = fields.choice("write", &[WriteMode::Replace, WriteMode::Update]);
        let ignores_renames = fields.choice("on_rename", &[false, true]);
        let patches = fields.optional("patches", patches);
        let [user, password, api_key] = ["user", "password", "api_key"].map(|key| fields.optional(key, Field::text));
        let auth = fields.optional("auth", Auth::read);
        let (timeout, tls) = (fields.read("timeout", Field::duration), request::tls(fields));

        let (index, id, routing, join) = (index?, id?, routing?, join?);
        let parent = join.as_ref().and_then(|join| join.parent.as_ref());
        let location = [Some(&index), id.as_ref(), routing.as_ref(), parent];
        let moves = steps.iter().any(|step| step.may_relocate())
            || location.into_iter().flatten().any(EnvTemplate::depends_on_document);
        Some(Elastic {
            urls: urls?,
            index,
            create: create?,
            id,
            routing,
            join,
            pipeline: pipeline?,
            write: write?,
            deletes: match deletes? {
                // Only the records can tell whether another document shares a merged copy.
                None | Some(Deletes::Stateless) if write == Some(WriteMode::Update) => Deletes::Stateful,
                given => given.unwrap_or(if moves { Deletes::Stateful } else { Deletes::Stateless }),
            },
            delete_index_pattern: delete_index_pattern?,
            delete_protection: delete_protection?,
            max_sweep: max_sweep?,
            on_drop: on_drop?,
            ignores_renames: ignores_renames?,
            patches: patches?,
            user: user?,
            password: password?,
            api_key: api_key?,
            auth: auth?,
            timeout: timeout?,
            tls: tls?,
        })
    }

    fn needs(&self) -> Needs {
        let (mirror, drops) =
            ((self.deletes != Deletes::Ignore).then_some("deletes: ignore"), self.on_drop == OnDrop::Delete);
        let state = self.deletes == Deletes::Stateful || self.write == WriteMode::Update;
        Needs {
            publisher: Publisher::Elastic,
            state,
            mirror,
            max_sweep: mirror.map(|_| self.max_sweep),
            documents: true,
            drops,
            resyncs: self.on_drop == OnDrop::Resync,
            scan_markers: true,
            repairs: true,
            merges: self.write == WriteMode::Update,
            ..Needs::default()
        }
    }

    fn has_same_destination(&self, other: &SinkKind) -> bool {
        matches!(other, SinkKind::Elastic(other) if self.urls == other.urls && self.index == other.index)
    }

    fn has_same_output(&self, kind: &SinkKind) -> bool {
        let SinkKind::Elastic(other) = kind else { return false };
        self.has_same_destination(kind)
            && (&self.id, &self.routing, &self.join) == (&other.id, &other.routing, &other.join)
            && (&self.pipeline, &self.patches, self.write) == (&other.pipeline, &other.patches, other.write)
    }

    fn location(&self) -> &str {
        self.index.text().written()
    }

    fn placement(&self) -> Vec<String> {
        // A URL's origin leaves out its password, whose change moves no document.
        let mut origins: Vec<_> = self.urls.iter().map(EnvString::origin).collect();
        origins.sort();
        origins.dedup();
        let parent = self.join.as_ref().and_then(|join| join.parent.as_ref());
        let templates = [self.id.as_ref(), self.routing.as_ref(), parent];
        let written = templates.map(|template| template.map_or("", |template| template.text().written()).to_owned());
        let join = self.join.iter().flat_map(|join| [join.field.clone(), join.name.clone()]);
        // The scan records which fields are the sink's.
        let merges = (self.write == WriteMode::Update).then(|| "update".to_owned());
        [origins.join(" ")].into_iter().chain(written).chain(join).chain(merges).collect()
    }

    fn schema(&self) -> Option<&serde_json::Value> {
        self.create.as_ref()
    }
}

fn join(field: &Field) -> Option<Join> {
    let fields = field.section(&JOIN)?;
    let [field, name] = ["field", "name"].map(|key| fields.read(key, Field::string));
    Some(Join { parent: fields.optional("parent", Field::template)?, field: field?, name: name? })
}

fn patches(field: &Field) -> Option<Patches> {
    let fields = field.section(&PATCHES)?;
    let attribute = fields.read("attribute", Field::string);
    Some(Patches { keep: fields.count("keep")?, attribute: attribute? })
}
