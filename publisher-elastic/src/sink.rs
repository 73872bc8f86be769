//! One `elastic` sink, with its connections.

use std::{
    collections::{BTreeSet, HashMap},
    sync::{Arc, Mutex, atomic::AtomicU64},
    time::Instant,
};

use opgate_bus::{Bus, Fault, Queue};
use opgate_config::{Deletes, Documents, Elastic, EnvString, EnvTemplate, Plan, Route, SinkKind, SinkType};
use opgate_event::{Event, Namespace};
use opgate_mongo::state::Table;
use opgate_proto::bus::IndexClaim;
use xxhash_rust::xxh3::xxh3_64;

use crate::{cluster::Cluster, index_state::Watched, layout::Layout, locations};

pub struct Sink {
    pub bus: Bus,
    pub plan: Arc<Plan>,
    pub route: Route,
    pub name: String,
    pub id: String,
    /// `route/sink`, by ids.
    pub address: String,
    /// `route/sink`, for the log.
    pub label: String,
    pub layout: Layout,
    pub cluster: Cluster,
    /// Where each document's copies are. Only with `deletes: stateful`.
    pub locations: Option<Table>,
    /// The source looks documents up, so an update lacks its document only if a delete follows.
    pub looks_up: bool,
    pub prepared: Prepared,
    pub watched: Watched,
    /// The highest version that this replica has written.
    pub newest: AtomicU64,
}

/// When each index was last made ready for a collection, and at which epoch of the jobs.
#[derive(Default)]
pub struct Prepared(pub Mutex<HashMap<IndexFor, (u64, Instant)>>);

type IndexFor = (String, Arc<Namespace>);

impl Sink {
    pub async fn open(bus: &Bus, plan: &Arc<Plan>, queue: &Queue) -> Result<Self, Fault> {
        let configured = || {
            let (route, sink) = queue.sink_in(plan)?;
            let SinkKind::Elastic(options) = &sink.kind else { return None };
            Some((plan.source(&route.source)?, route, sink, options))
        };
        let (source, route, sink, options) = configured().ok_or_else(|| Fault::new("the config has no such sink"))?;
        let mut locations = None;
        if options.deletes == Deletes::Stateful {
            locations = Some(locations::table(plan, route, &sink.id).await?);
        }
        Ok(Self {
            bus: bus.clone(),
            plan: plan.clone(),
            route: route.clone(),
            name: sink.name.clone(),
            id: sink.id.clone(),
            address: route.address(sink),
            label: format!("{}/{}", route.name, sink.name),
            layout: Layout::new(route, options)?,
            cluster: Cluster::new(options)?,
            locations,
            looks_up: source.documents == Documents::Lookup,
            prepared: Prepared::default(),
            watched: Watched::default(),
            newest: AtomicU64::new(0),
        })
    }

    pub fn options(&self) -> &Elastic {
        &self.layout.options
    }

    pub fn namespace(&self, db: &str, collection: &str) -> Namespace {
        Namespace { source: self.route.source.clone(), db: db.to_owned(), collection: collection.to_owned() }
    }

    pub fn made(&self, claim: &IndexClaim) -> bool {
        claim.route == self.route.id && claim.sink == self.id
    }

    /// A hash of the options that decide where documents go. A scan is not trusted if this changed while it ran.
    pub fn fingerprint(&self) -> u64 {
        fingerprint(&self.route.source_id, self.options())
    }

    pub fn scan_key(&self) -> u64 {
        self.plan.sink_at(&self.address).map_or(0, |(route, sink)| self.plan.scan_key(route, sink).combined())
    }

    /// Hashes of the options that place documents: as written, and with the values of their variables.
    pub fn placement(&self) -> (u64, u64) {
        let options = self.options();
        let written = [options.placement(), vec![options.location().to_owned()]].concat();
        let value = |text: &EnvString| text.resolve().unwrap_or_default();
        let mut resolved = vec![self.servers().to_string()];
        let parent = options.join.as_ref().and_then(|join| join.parent.as_ref());
        let templates = [Some(&options.index), options.id.as_ref(), options.routing.as_ref(), parent];
        resolved.extend(templates.into_iter().flatten().map(|template| value(template.text())));
        (xxh3_64(written.join("\0").as_bytes()), xxh3_64(resolved.join("\0").as_bytes()))
    }

    /// A hash of the servers in `url`, without their passwords.
    pub fn servers(&self) -> u64 {
        let origin = |url: &EnvString| EnvString::new(url.resolve().unwrap_or_default()).origin();
        let origins: BTreeSet<_> = self.options().urls.iter().map(origin).collect();
        xxh3_64(Vec::from_iter(origins).join("\0").as_bytes())
    }
}

/// Fingerprints are stored with running backfills and reindexes, so the text that is hashed is a stored
/// format: every word in it must stay as it is, whatever the types and fields are called.
fn fingerprint(source_id: &str, options: &Elastic) -> u64 {
    let text = |text: &EnvString| format!("Text(#{:08x})", xxh3_64(text.written().as_bytes()) as u32);
    let template = |template: &EnvTemplate| {
        let (text, depends) = (text(template.text()), template.depends_on_document());
        format!("TemplateText {{ text: {text}, depends_on_document: {depends} }}")
    };
    let optional = |value: Option<String>| value.map_or_else(|| "None".to_owned(), |value| format!("Some({value})"));
    let quoted = |name: &str| {
        String::from_iter(name.chars().map(|c| if c == '\'' { c.to_string() } else { c.escape_debug().to_string() }))
    };
    let urls = Vec::from_iter(options.urls.iter().map(text)).join(", ");
    let index = template(&options.index);
    let [id, routing] = [&options.id, &options.routing].map(|given| optional(given.as_ref().map(template)));
    let join = optional(options.join.as_ref().map(|join| {
        let (field, name, parent) = (quoted(&join.field), quoted(&join.name), join.parent.as_ref().map(template));
        format!(r#"Join {{ field: "{field}", name: "{name}", parent: {} }}"#, optional(parent))
    }));
    let deletes = match options.deletes {
        Deletes::Stateless => "Stateless",
        Deletes::Stateful => "Stateful",
        Deletes::Ignore => "Ignore",
    };
    xxh3_64(format!(r#"("{source_id}", [{urls}], {index}, {id}, {routing}, {join}, {deletes})"#).as_bytes())
}

/// The scan or re-read that an event belongs to; empty for a change.
pub fn job_of(event: &Event) -> &str {
    event.recipients.as_ref().map_or("", |recipients| &recipients.job)
}

#[cfg(test)]
mod tests {
    use opgate_config::ConfigSource;

    use super::*;

    /// If this fails, a backfill that runs during an upgrade would skip its sweep. Do not change the numbers.
    #[test]
    fn the_fingerprint_is_the_one_that_releases_stored() {
        let all = r#"url: ['http://a', '${B}'], index: '{db}-{document.n}', id: '{key._id}', routing: all,
            join: {field: kin, name: "l'élément\"", parent: '{document.p}'}, deletes: stateful"#;
        let fingerprints = ["url: 'http://a'", "url: 'http://a', deletes: ignore", all].map(|options| {
            let route = format!("{{name: r, match: {{namespace: a.b}}, sinks: [elastic: {{{options}}}]}}");
            let config = format!("{{sources: {{shop: {{uri: 'mongodb://db'}}}}, routes: [{route}]}}");
            let plan = Plan::check(&ConfigSource::from_text("test", config)).unwrap();
            let SinkKind::Elastic(options) = &plan.routes[0].sinks[0].kind else { panic!() };
            fingerprint("shop", options)
        });
        assert_eq!(fingerprints, [2938558970920673101, 17595645837998792746, 1636396287923115511]);
    }
}
