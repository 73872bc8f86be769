//! The notes of an import: each key that was not carried over, and each difference in behaviour.

use std::ops::{Deref, DerefMut};

use super::{
    scripts,
    settings::{DeleteStrategy, Settings, spelt},
};

/// Space-separated monstache keys, and why Opgate has no equivalent.
const REASONS: &[(&str, &str)] = &[
    (
        "resume resume-name resume-strategy resume-write-unsafe",
        "Opgate always resumes, from a position of its own; start it before you stop monstache",
    ),
    ("cluster-name worker workers", "start more replicas on one NATS; they share the work and take over by themselves"),
    ("mongo-oplog-database-name mongo-oplog-collection-name", "the oplog is always `local.oplog.rs`"),
    ("direct-read-stateful", "a backfill always resumes, and runs once; `opgate backfill ROUTE` repeats it"),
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
    ("gzip", "requests are not compressed"),
    ("pipe-allow-disk", "`pipe()` follows the server's `allowDiskUseByDefault`"),
    ("prune-invalid-json", "NaN and infinities always become null, and dates are clamped to the years 0 to 9999"),
    ("verbose debug logs log-rotate graylog-addr", "logs go to standard error; see `opgate run --help`"),
    ("stats stats-duration index-stats stats-index-format pprof", "see `/metrics` and `opgate status`"),
    ("enable-http-server http-server-addr", "health, metrics and the console are always served; see `--listen`"),
    ("print-config env-delimiter", "it concerns monstache's command line"),
    (
        "mongo-pem-file mongo-validate-pem-file mongo-dial-settings mongo-session-settings mongo-x509-settings",
        "it is from monstache 4 or earlier; put the option in the connection string",
    ),
    (
        "oplog-ts-field-name oplog-date-field-name oplog-date-field-format time-machine-index-prefix \
         time-machine-index-suffix time-machine-direct-reads file-namespaces max-file-size file-downloaders \
         file-highlighting disable-file-pipeline-put",
        "it belongs to a feature that Opgate lacks",
    ),
    (
        "aws-connect.watch-credentials aws-connect.credentials-watch-dir aws-connect.force-expire",
        "credentials are read again before they expire, and when they are refused",
    ),
    ("mapping.type", "indexes have had no types since Elasticsearch 7"),
    ("relate.dot-notation", "a dotted field is always a path"),
    ("relate.max-depth", "relations chain to their end"),
];

/// The keys without which the index would be another. Unless one is off, the user has to decide.
const DECISIONS: &[(&str, &str)] = &[
    (
        "mapper-plugin-path",
        "a Go plugin cannot be loaded, so documents would be indexed as they are stored; put its logic in a `map` or \
         `plugin` step",
    ),
    (
        "index-oplog-time",
        "add the time yourself, with a `transform` such as \"e => ({...e.document, oplog_date: e.time})\"",
    ),
    (
        "time-machine-namespaces",
        "for a log of versions, add an `elastic` sink with `id: \"{id}\"` and `deletes: ignore`",
    ),
    ("index-files", "the contents of GridFS files are not indexed, only their metadata"),
];

const ALWAYS: &[&str] = &[
    "Opgate does not read monstache's saved position. Start it before you stop monstache, or give the source a `start`.",
    "Options that monstache took from flags or MONSTACHE_* variables are not in the file, so not in this config.",
    "An `_id` that is a document or a date has another text as an index id, and Timestamp, regex and similar values \
     become Extended JSON.",
];

const WITH_SCRIPTS: &[&str] = &[
    "Underscore is not preloaded: `_` has only its common functions, such as `pick`, `omit` and `extend`.",
    "A script or filter that throws makes a dead letter, and so does a helper's query that MongoDB refuses.",
    "Scripts see a date as a JavaScript Date, and have 1s and 128MiB a call unless the step says otherwise.",
];

pub struct Notes(opgate_import::Notes);

impl Default for Notes {
    fn default() -> Self {
        Self(opgate_import::Notes::new(spelt))
    }
}

impl Deref for Notes {
    type Target = opgate_import::Notes;

    fn deref(&self) -> &Self::Target {
        &self.0
    }
}

impl DerefMut for Notes {
    fn deref_mut(&mut self) -> &mut Self::Target {
        &mut self.0
    }
}

impl Notes {
    /// Adds the notes that follow from the settings alone.
    pub fn add_for(&mut self, settings: &Settings) {
        self.other_keys(settings);
        self.unused_keys(settings);
        self.differences(settings);
        settings.aws_connect.iter().for_each(|aws| aws.add_notes(self));
    }

    fn other_keys(&mut self, settings: &Settings) {
        let mut tables =
            vec![("", &settings.others), ("elasticsearch-pki-auth.", &settings.elasticsearch_pki_auth.others)];
        tables.extend(settings.aws_connect.iter().map(|aws| ("aws-connect.", &aws.others)));
        tables.extend(settings.mapping.iter().map(|mapping| ("mapping.", &mapping.others)));
        tables.extend(settings.relate.iter().map(|relate| ("relate.", &relate.others)));
        for (prefix, scripts) in
            [("script.", &settings.script), ("filter.", &settings.filter), ("pipeline.", &settings.pipeline)]
        {
            tables.extend(scripts.iter().map(|script| (prefix, &script.others)));
        }
        for (prefix, table) in tables {
            for (name, value) in table {
                let key = format!("{prefix}{name}");
                let is_off = value.as_bool() == Some(false)
                    || value.as_str().is_some_and(str::is_empty)
                    || value.as_array().is_some_and(Vec::is_empty);
                match DECISIONS.iter().find(|(known, _)| *known == key) {
                    Some(_) if is_off => {}
                    Some((_, decision)) => self.undecided(&format!("{key}: {decision}")),
                    None => self.left_out(&key, reason_for(&key).unwrap_or("monstache 6 has no such option here")),
                }
            }
        }
    }

    /// Notes the keys that have an equivalent, but not with these values or together with these other keys.
    fn unused_keys(&mut self, settings: &Settings) {
        let signs = settings.aws_connect.as_ref().is_some_and(|aws| aws.auth().is_some());
        let has_api_key = !settings.elasticsearch_api_key.is_empty();
        for (key, applies, reason) in [
            ("mongo-config-url", !settings.mongo_config_url.is_empty(), "a sharded cluster is read through mongos"),
            (
                "config-database-name",
                !settings.config_database_name.is_empty(),
                "it is not indexed; Opgate's own is `state.database`",
            ),
            ("elasticsearch-api-key", signs && has_api_key, "requests are signed for AWS"),
            ("elasticsearch-user", signs && !settings.elasticsearch_user.is_empty(), "requests are signed for AWS"),
            (
                "elasticsearch-user",
                !signs && has_api_key && !settings.elasticsearch_user.is_empty(),
                "the API key is used",
            ),
            (
                "dropped-databases",
                settings.dropped_databases == Some(false) && settings.dropped_collections != Some(false),
                "MongoDB reports each collection of a dropped database as dropped",
            ),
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
        if [&settings.script, &settings.filter, &settings.pipeline].iter().any(|scripts| !scripts.is_empty()) {
            WITH_SCRIPTS.iter().for_each(|difference| self.differs(difference));
        }
        let drops = settings.dropped_collections.unwrap_or(true);
        for (applies, difference) in [
            (
                settings.filter.iter().any(|filter| !scripts::reads_update(&filter.script)),
                "A document that stops passing a filter leaves the index. monstache kept it.",
            ),
            (
                !settings.direct_read_namespaces.is_empty(),
                "Direct reads are a backfill, which runs once, not at every start, and ends by removing from the \
                 index what the route no longer selects.",
            ),
            (
                settings.delete_strategy == DeleteStrategy::Stateless
                    && settings.script.iter().any(|script| scripts::has_meta(&script.script)),
                "Where a script sets `_meta_monstache` and `deletes` is `stateless`, a backfill removes only what a step \
                 turns away, and a document that moves leaves its old copy. `deletes: stateful` removes both kinds.",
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
            (settings.exit_after_direct_reads, "For `exit-after-direct-reads`, start it with `opgate run --once`."),
            (
                settings.index_as_update,
                "With `write: update`, a field that is removed in MongoDB leaves the index. The database `opgate` lists \
                 the fields that were written, so MongoDB's user must be able to write there.",
            ),
        ] {
            if applies {
                self.differs(difference);
            }
        }
    }
}

fn reason_for(key: &str) -> Option<&'static str> {
    REASONS.iter().find(|(keys, _)| keys.split(' ').any(|known| known == key)).map(|(_, reason)| *reason)
}

/// Whether the value of a key or a table makes no difference to the imported config.
pub fn is_harmless(key: &str) -> bool {
    reason_for(key).is_some()
}
