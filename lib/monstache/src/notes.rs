//! The notes of an import: each key that was not carried over, and each difference in behaviour.

use std::{collections::BTreeSet, fmt};

use opgate_script::{Limits, Script};
use regex::Regex;

use super::settings::{DeleteStrategy, Settings};

/// Space-separated monstache keys, and why Opgate has no equivalent.
const REASONS: &[(&str, &str)] = &[
    (
        "resume resume-name resume-strategy resume-write-unsafe",
        "Opgate always resumes, from a position of its own; start it before you stop monstache",
    ),
    ("cluster-name worker workers", "start more replicas on one NATS; they share the work and take over by themselves"),
    ("mongo-oplog-database-name mongo-oplog-collection-name", "the oplog is always `local.oplog.rs`"),
    ("direct-read-stateful", "a backfill always resumes, and runs once; `opgate backfill ROUTE` repeats it"),
    ("exit-after-direct-reads", "Opgate keeps running; `opgate status` shows when a backfill is done"),
    (
        "gtm-settings direct-read-split-max direct-read-concur direct-read-no-timeout direct-read-bounded \
         elasticsearch-max-conns elasticsearch-max-bytes elasticsearch-max-docs elasticsearch-max-seconds \
         post-processors relate-threads relate-buffer enable-easy-json",
        "Opgate sizes its own batches and workers",
    ),
    (
        "elasticsearch-retry fail-fast elasticsearch-healthcheck-timeout elasticsearch-healthcheck-timeout-startup",
        "an outage is always waited out, and a rejected document becomes a dead letter",
    ),
    ("elasticsearch-version", "the same requests serve Elasticsearch 7 to 9 and OpenSearch"),
    ("elasticsearch-validate-pem-file", "certificates are always verified; name a private authority in `tls.ca_file`"),
    ("aws-connect", "requests are not signed with SigV4; use a user and password, or a signing proxy"),
    ("gzip", "requests are not compressed"),
    ("mapper-plugin-path", "a Go plugin cannot be loaded; serve its logic over gRPC and add a `plugin` step"),
    ("pipe-allow-disk", "`pipe()` follows the server's `allowDiskUseByDefault`"),
    ("index-as-update", "a write replaces the whole document, so fields that others wrote to the index are lost"),
    ("prune-invalid-json", "NaN and infinities always become null, and dates are clamped to the years 0 to 9999"),
    (
        "index-oplog-time oplog-ts-field-name oplog-date-field-name oplog-date-field-format",
        "add the time yourself, with a `transform` such as \"e => ({...e.document, oplog_date: e.time})\"",
    ),
    (
        "time-machine-namespaces time-machine-index-prefix time-machine-index-suffix time-machine-direct-reads",
        "for a log of versions, add an `elastic` sink with `id: \"{id}\"` and `deletes: ignore`",
    ),
    (
        "index-files file-namespaces max-file-size file-downloaders file-highlighting disable-file-pipeline-put",
        "the contents of GridFS files are not indexed, only their metadata",
    ),
    ("verbose debug logs log-rotate graylog-addr", "logs go to standard error; see `opgate run --help`"),
    ("stats stats-duration index-stats stats-index-format pprof", "see `/metrics` and `opgate status`"),
    ("enable-http-server http-server-addr", "health, metrics and the console are always served; see `--listen`"),
    ("print-config env-delimiter", "it concerns monstache's command line"),
    (
        "mongo-pem-file mongo-validate-pem-file mongo-dial-settings mongo-session-settings mongo-x509-settings",
        "it is from monstache 4 or earlier; put the option in the connection string",
    ),
    ("mapping.type", "indexes have had no types since Elasticsearch 7"),
    ("relate.match-field-type", "the two fields are compared as they are stored, so they must have the same type"),
    ("relate.dot-notation", "a dotted field is always a path"),
    ("relate.max-depth", "relations chain to their end"),
];

const ALWAYS: &[&str] = &[
    "Opgate does not read monstache's saved position. Start it before you stop monstache, or give the source a `start`.",
    "Options that monstache took from flags or MONSTACHE_* variables are not in the file, so not in this config.",
    "An `_id` that is a document or a date has another text as an index id, and Timestamp, regex and similar values \
     become Extended JSON.",
];

const WITH_SCRIPTS: &[&str] = &[
    "Underscore is not preloaded: `_` has only its common functions, such as `pick`, `omit` and `extend`.",
    "A script or filter that returns nothing (undefined) or throws makes a dead letter. monstache skipped the \
     document or deleted it; return false for that.",
    "A script returns an object, true, false or null; anything else makes a dead letter. `_meta_monstache.skip` \
     skips only if it is true, and a helper's query that MongoDB refuses throws.",
    "Scripts see a date as a JavaScript Date, and have 1s and 128MiB a call unless the step says otherwise.",
];

#[derive(Default)]
pub struct Notes {
    left_out: Vec<String>,
    differences: Vec<String>,
}

impl Notes {
    /// The notes that follow from the settings alone.
    pub fn of(settings: &Settings) -> Self {
        let mut notes = Self::default();
        notes.other_keys(settings);
        notes.unused_keys(settings);
        notes.differences(settings);
        notes
    }

    pub fn left_out(&mut self, key: &str, reason: &str) {
        add(&mut self.left_out, &format!("{key}: {reason}"));
    }

    pub fn differs(&mut self, difference: &str) {
        add(&mut self.differences, difference);
    }

    fn other_keys(&mut self, settings: &Settings) {
        let mut tables =
            vec![("", &settings.others), ("elasticsearch-pki-auth.", &settings.elasticsearch_pki_auth.others)];
        tables.extend(settings.mapping.iter().map(|mapping| ("mapping.", &mapping.others)));
        tables.extend(settings.relate.iter().map(|relate| ("relate.", &relate.others)));
        for (prefix, scripts) in
            [("script.", &settings.script), ("filter.", &settings.filter), ("pipeline.", &settings.pipeline)]
        {
            tables.extend(scripts.iter().map(|script| (prefix, &script.others)));
        }
        for (prefix, table) in tables {
            for name in table.keys() {
                let key = format!("{prefix}{name}");
                let reason = REASONS.iter().find(|(keys, _)| keys.split(' ').any(|known| known == key));
                self.left_out(&key, reason.map_or("monstache 6 has no such option here", |(_, reason)| reason));
            }
        }
    }

    /// Notes the keys that have an equivalent, but not with these values or together with these other keys.
    fn unused_keys(&mut self, settings: &Settings) {
        let has_api_key = !settings.elasticsearch_api_key.is_empty();
        let (collections, databases) = (settings.dropped_collections, settings.dropped_databases);
        let one_on_drop = "`on_drop` covers collections and databases alike, so it is `keep`";
        let drop_regex = "it was applied to the collections named here; routes with a wildcard have `on_drop: keep`";
        for (key, applies, reason) in [
            ("mongo-config-url", !settings.mongo_config_url.is_empty(), "a sharded cluster is read through mongos"),
            (
                "config-database-name",
                !settings.config_database_name.is_empty(),
                "it is not indexed; Opgate's own is `state.database`",
            ),
            ("elasticsearch-user", has_api_key && !settings.elasticsearch_user.is_empty(), "the API key is used"),
            ("dropped-collections", collections != Some(false) && databases == Some(false), one_on_drop),
            ("dropped-databases", databases != Some(false) && collections == Some(false), one_on_drop),
            ("namespace-drop-regex", !settings.namespace_drop_regex.is_empty(), drop_regex),
            ("namespace-drop-exclude-regex", !settings.namespace_drop_exclude_regex.is_empty(), drop_regex),
            (
                "patch-namespaces",
                !settings.enable_patches && !settings.patch_namespaces.is_empty(),
                "`enable-patches` is off",
            ),
        ] {
            if applies {
                self.left_out(key, reason);
            }
        }
    }

    fn differences(&mut self, settings: &Settings) {
        ALWAYS.iter().for_each(|difference| self.differs(difference));
        for script in [&settings.script, &settings.filter, &settings.pipeline].into_iter().flatten() {
            WITH_SCRIPTS.iter().for_each(|difference| self.differs(difference));
            for lacking in lacking_underscore(&script.script) {
                let whose = if script.namespace.is_empty() { "all namespaces" } else { &script.namespace };
                self.differs(&format!(
                    "A script for {whose} uses Underscore's `{lacking}`, and will fail until it is rewritten."
                ));
            }
        }
        let drops = settings.dropped_collections.unwrap_or(true) && settings.dropped_databases.unwrap_or(true);
        for (applies, difference) in [
            (
                !settings.filter.is_empty(),
                "A document that stops passing a filter leaves the index. monstache kept it.",
            ),
            (
                !settings.direct_read_namespaces.is_empty(),
                "Direct reads are a backfill, which runs once, not at every start, and ends by removing from the \
                 index what the route no longer selects.",
            ),
            (
                settings.change_stream_namespaces.is_empty()
                    && settings.namespace_regex.is_empty()
                    && !settings.disable_change_events,
                "The file limits the changes to no namespace, so every database is indexed, as it was by monstache.",
            ),
            (drops, "A drop deletes an index only if that collection alone feeds it."),
            (
                settings.delete_strategy == DeleteStrategy::Stateful,
                "Locations are stored in the database `opgate`, and monstache's are not read. Backfill once, so that \
                 documents which it indexed can be deleted.",
            ),
            (settings.enable_patches, "A history keeps 100 entries unless `patches.keep` says otherwise."),
            (
                settings.mapping.iter().any(|mapping| !mapping.pipeline.is_empty()),
                "A mapping's `pipeline` is used, so it must exist. monstache 6.7 ignored it.",
            ),
            (
                settings.relate.iter().any(|relate| !["", "_id"].contains(&relate.src_field.as_str())),
                "When a document is deleted, a `src-field` other than `_id` is known only if the source has `before: true`.",
            ),
        ] {
            if applies {
                self.differs(difference);
            }
        }
    }
}

/// The Underscore functions that a script calls and the sandbox lacks.
fn lacking_underscore(script: &str) -> Vec<String> {
    let call = Regex::new(r"(?:^|[^\w$.])_\s*(?:\.\s*(\w+)|\()").expect("a valid regex");
    let exists = |name: &&str| Script::compile(&format!("module.exports = _.{name};"), Limits::default()).is_ok();
    let names: BTreeSet<_> = call.captures_iter(script).map(|found| found.get(1).map(|name| name.as_str())).collect();
    let lacking = names.into_iter().filter(|name| name.filter(exists).is_none());
    lacking.map(|name| name.map_or("_(…)".to_owned(), |name| format!("_.{name}"))).collect()
}

/// Notes become YAML comments, which a line break in a user's key would end.
fn add(notes: &mut Vec<String>, note: &str) {
    let note = note.replace(char::is_control, " ");
    if !notes.contains(&note) {
        notes.push(note);
    }
}

impl fmt::Display for Notes {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for (heading, notes) in [("Not carried over", &self.left_out), ("Differences in behaviour", &self.differences)]
        {
            if !notes.is_empty() {
                writeln!(f, "{heading}:")?;
                notes.iter().try_for_each(|note| writeln!(f, "- {note}"))?;
            }
        }
        Ok(())
    }
}
