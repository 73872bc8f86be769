//! Which namespaces monstache follows, reads and relates.

use regex::Regex;

use super::{
    notes::Notes,
    settings::{Relate, Script, Settings, given},
};

pub struct Selection<'s> {
    pub settings: &'s Settings,
    /// `""`, `db` or `db.collection`.
    pub streams: Vec<&'s str>,
    /// The relations that do not form a cycle.
    pub relations: Vec<&'s Relate>,
}

impl<'s> Selection<'s> {
    pub fn of(settings: &'s Settings, notes: &mut Notes) -> Self {
        let mut streams: Vec<_> = settings.change_stream_namespaces.iter().map(String::as_str).collect();
        if streams.is_empty() || streams.contains(&"") {
            streams = vec![""];
        }
        let mut relations = Vec::new();
        for relate in &settings.relate {
            if leads(&relations, &relate.with_namespace, &relate.namespace) {
                let key = format!("relate from {} to {}", relate.namespace, relate.with_namespace);
                notes.undecided(&format!("{key}: it closes a cycle, which Opgate refuses, so it is left out"));
            } else if !settings.disable_change_events {
                relations.push(relate);
            }
        }
        Self { settings, streams, relations }
    }

    /// Every collection that some key names, once, in the order of the keys' importance.
    pub fn named(&self) -> Vec<&'s str> {
        let settings = self.settings;
        let lists = [&settings.direct_read_namespaces, &settings.patch_namespaces, &settings.routing_namespaces];
        let scripts = [&settings.script, &settings.filter, &settings.pipeline].into_iter().flatten();
        let names = (lists.into_iter().flatten())
            .chain(settings.mapping.iter().map(|mapping| &mapping.namespace))
            .chain(scripts.map(|script| &script.namespace))
            .chain(settings.relate.iter().flat_map(|relate| [&relate.namespace, &relate.with_namespace]));
        let mut seen = std::collections::HashSet::new();
        let names = self.streams.iter().copied().chain(names.map(String::as_str));
        names.filter(|name| name.contains('.') && seen.insert(*name)).collect()
    }

    /// Whether monstache watches a collection's changes.
    pub fn is_watched(&self, namespace: &str) -> bool {
        let covers = |stream: &&str| ["", database(namespace), namespace].contains(stream);
        !self.settings.disable_change_events && self.streams.iter().any(covers) && self.passes_regexes(namespace)
    }

    pub fn is_read(&self, namespace: &str) -> bool {
        let Settings { direct_read_dynamic_include_regex: include, direct_read_dynamic_exclude_regex: exclude, .. } =
            self.settings;
        self.settings.direct_read_namespaces.iter().any(|listed| listed == namespace)
            || (self.reads_all() && passes(include, exclude, namespace) && self.passes_regexes(namespace))
    }

    pub fn reads_all(&self) -> bool {
        self.settings.direct_read_namespaces.iter().any(String::is_empty)
    }

    pub fn is_related_to(&self, namespace: &str) -> bool {
        self.relations.iter().any(|relate| relate.with_namespace == namespace)
    }

    /// Whether a collection's changes only trigger relations, and are not indexed themselves.
    pub fn is_only_a_trigger(&self, namespace: &str) -> bool {
        let mut own = self.relations.iter().filter(|relate| relate.namespace == namespace).peekable();
        own.peek().is_some() && own.all(|relate| !relate.keep_src)
    }

    /// The pipeline for a collection or a database. A global pipeline overrides all others.
    pub fn pipeline(&self, namespace: &str) -> Option<&'s Script> {
        let named = |name: &str| self.settings.pipeline.iter().find(|pipeline| pipeline.namespace == name);
        let of_database =
            || named(database(namespace)).filter(|found| self.streams.contains(&found.namespace.as_str()));
        named("").or_else(|| named(namespace)).or_else(of_database)
    }

    pub fn reads_oplog(&self) -> bool {
        self.settings.enable_oplog && self.settings.change_stream_namespaces.is_empty()
    }

    fn passes_regexes(&self, namespace: &str) -> bool {
        passes(&self.settings.namespace_regex, &self.settings.namespace_exclude_regex, namespace)
    }
}

/// An empty pattern is one that is not set.
pub fn passes(include: &str, exclude: &str, namespace: &str) -> bool {
    let matches = |pattern| Regex::new(pattern).is_ok_and(|regex| regex.is_match(namespace));
    given(include).is_none_or(matches) && !given(exclude).is_some_and(matches)
}

fn database(namespace: &str) -> &str {
    namespace.split('.').next().unwrap_or_default()
}

fn leads(relations: &[&Relate], from: &str, to: &str) -> bool {
    let mut reached = vec![from];
    for at in 0.. {
        let Some(&namespace) = reached.get(at) else { break };
        for relate in relations.iter().filter(|relate| relate.namespace == namespace) {
            if !reached.contains(&relate.with_namespace.as_str()) {
                reached.push(&relate.with_namespace);
            }
        }
    }
    reached.contains(&to)
}
