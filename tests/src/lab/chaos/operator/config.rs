//! The config that the operator keeps editing. Whatever its names and settings, it always feeds the same four sinks.

use fastrand::Rng;

/// The webhooks that the ledger judges. A route's name, and its URL's path, begin with its webhook's.
pub const WEBHOOKS: [&str; 2] = ["first", "second"];
pub const INDEX: &str = "mirror";
/// Every variable holds the same URI, so a source that changes its variable is not recognised by it.
pub const URI_VARIABLES: [&str; 2] = ["MONGO_URI", "SAME_URI"];

#[derive(Clone)]
pub struct Config {
    sources: [Source; 2],
    /// The two webhooks, the index and the count.
    routes: [Route; 4],
    /// Whether each source has a route for drops and renames, which widens what it reads.
    watches_drops: bool,
    can_read_oplog: bool,
    /// Makes each new name, and each file, differ from all before it.
    serial: u32,
}

#[derive(Clone, Default)]
struct Source {
    name: u32,
    variable: usize,
    reads_oplog: bool,
}

#[derive(Clone, Default)]
struct Route {
    name: u32,
    sink_name: u32,
    source: usize,
    has_steps: bool,
    has_query: bool,
    /// The end of a webhook's path.
    url: u32,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Edit {
    RenameRoute,
    RenameSink,
    RenameSource,
    /// A new name and a new variable together.
    ReplaceSource,
    /// A new name and a new URL together.
    ReplaceRoute,
    MoveRoute,
    Steps,
    Query,
    Url,
    Reader,
    WatchDrops,
}

impl Edit {
    pub const ALL: [Self; 11] = {
        use Edit::*;
        [
            RenameRoute,
            RenameSink,
            RenameSource,
            ReplaceSource,
            ReplaceRoute,
            MoveRoute,
            Steps,
            Query,
            Url,
            Reader,
            WatchDrops,
        ]
    };
}

impl Config {
    pub fn new(can_read_oplog: bool) -> Self {
        let sources = [Source::default(), Source { reads_oplog: can_read_oplog, ..Source::default() }];
        let routes = [0, 1, 0, 1].map(|source| Route { source, has_steps: source == 0, ..Route::default() });
        Self { sources, routes, watches_drops: true, can_read_oplog, serial: 0 }
    }

    pub fn edit(&mut self, edit: Edit, random: &mut Rng) {
        self.serial += 1;
        let (serial, source) = (self.serial, &mut self.sources[random.usize(..2)]);
        let among = if matches!(edit, Edit::ReplaceRoute | Edit::Url) { WEBHOOKS.len() } else { self.routes.len() };
        let route = &mut self.routes[random.usize(..among)];
        match edit {
            Edit::RenameRoute => route.name = serial,
            Edit::RenameSink => route.sink_name = serial,
            Edit::RenameSource => source.name = serial,
            Edit::ReplaceSource => (source.name, source.variable) = (serial, 1 - source.variable),
            Edit::ReplaceRoute => (route.name, route.url) = (serial, serial),
            Edit::MoveRoute => route.source = 1 - route.source,
            Edit::Steps => route.has_steps = !route.has_steps,
            Edit::Query => route.has_query = !route.has_query,
            Edit::Url => route.url = serial,
            Edit::Reader => source.reads_oplog = self.can_read_oplog && !source.reads_oplog,
            Edit::WatchDrops => self.watches_drops = !self.watches_drops,
        }
    }

    pub fn replace_first_route(&mut self) {
        self.serial += 1;
        (self.routes[0].name, self.routes[0].url) = (self.serial, self.serial);
    }

    pub fn source_of_first_route(&self) -> String {
        self.source_name(self.routes[0].source)
    }

    /// Goes back to an earlier config, but never to its serial number.
    pub fn return_to(&mut self, earlier: &Self) {
        *self = Self { serial: self.serial, ..earlier.clone() };
    }

    pub fn source_name(&self, source: usize) -> String {
        format!("source{source}-{}", self.sources[source].name)
    }

    pub fn route_name(&self, route: usize) -> String {
        format!("{}-{}", [WEBHOOKS[0], WEBHOOKS[1], INDEX, "count"][route], self.routes[route].name)
    }

    pub fn text(&self) -> String {
        let mut text = format!("# {}\nstate: {{uri: '${{MONGO_URI}}'}}\nsources:\n", self.serial);
        for (at, source) in self.sources.iter().enumerate() {
            let (uri, read) =
                (URI_VARIABLES[source.variable], if source.reads_oplog { "oplog" } else { "change_stream" });
            text += &format!("  {}: {{uri: '${{{uri}}}', read: {read}}}\n", self.source_name(at));
        }
        text += "routes:\n";
        text.extend((0..self.routes.len()).map(|at| self.route(at)));
        for source in (0..2).filter(|_| self.watches_drops) {
            let (name, rest) = (self.source_name(source), "match: {namespace: 'shop.*', ops: [drop, rename]}");
            let sink = format!("{{rest: {{url: '${{WEBHOOK_URL}}/drops/{source}'}}}}");
            text += &format!("  - {{name: drops{source}, source: {name}, {rest}, sinks: [{sink}]}}\n");
        }
        text
    }

    fn route(&self, at: usize) -> String {
        let route = &self.routes[at];
        let (kind, options) = match WEBHOOKS.get(at) {
            // Few and small requests, so that a slow endpoint soon leaves a backlog.
            Some(webhook) => {
                let url = format!("${{WEBHOOK_URL}}/{webhook}/{}", route.url);
                ("rest", format!("url: '{url}', concurrency: 2, batch: {{max_events: 5}}"))
            }
            None if at == 2 => ("elastic", format!("url: '${{SEARCH_URL}}', index: '{INDEX}-${{ROUND}}'")),
            None => ("stats", "sizes: [1d]".to_owned()),
        };
        // Both let every change through. A count with a new name and a new query would start again, so it has none.
        let query = if route.has_query && at < 3 { ", query: {_id: {$gte: 0}}" } else { "" };
        let steps = if route.has_steps { "{filter: {script: 'doc => true'}}" } else { "" };
        let ops = if at == 2 { "" } else { ", ops: [insert, update, replace, delete]" };
        format!(
            "  - name: {}\n    source: {}\n    match: {{namespace: shop.orders{ops}{query}}}\n    steps: [{steps}]\n    \
             sinks: [{{{kind}: {{name: sink{}, {options}}}}}]\n",
            self.route_name(at),
            self.source_name(route.source),
            route.sink_name,
        )
    }
}
