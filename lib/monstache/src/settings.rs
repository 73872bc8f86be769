//! monstache's TOML: the keys that have a counterpart, with monstache's defaults, and the rest by name.

use std::path::Path;

use opgate_config::{Problem, read_text};
use regex::Regex;
use serde::Deserialize;
use toml::Table;

use super::{
    aws::AwsConnect,
    notes::Notes,
    template::{self, VARIABLE, WHOLE},
};

/// The year 2001, as a MongoDB timestamp.
const OLDEST_PACKED_TIME: i64 = 1_000_000_000 << 32;

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "kebab-case")]
pub struct Settings {
    pub mongo_url: String,
    pub mongo_config_url: String,
    pub config_database_name: String,
    pub change_stream_namespaces: Vec<String>,
    pub disable_change_events: bool,
    pub enable_oplog: bool,
    pub namespace_regex: String,
    pub namespace_exclude_regex: String,
    pub namespace_drop_regex: String,
    pub namespace_drop_exclude_regex: String,
    pub resume_from_timestamp: i64,
    pub resume_from_earliest_timestamp: bool,
    pub replay: bool,
    pub direct_read_namespaces: Vec<String>,
    pub direct_read_dynamic_include_regex: String,
    pub direct_read_dynamic_exclude_regex: String,
    pub elasticsearch_urls: Vec<String>,
    pub elasticsearch_user: String,
    pub elasticsearch_password: String,
    pub elasticsearch_api_key: String,
    pub elasticsearch_pem_file: String,
    pub elasticsearch_validate_pem_file: Option<bool>,
    pub index_as_update: bool,
    pub exit_after_direct_reads: bool,
    pub elasticsearch_pki_auth: Pki,
    pub aws_connect: Option<AwsConnect>,
    pub elasticsearch_client_timeout: u32,
    pub routing_namespaces: Vec<String>,
    pub delete_strategy: DeleteStrategy,
    pub delete_index_pattern: String,
    pub disable_delete_protection: bool,
    pub dropped_collections: Option<bool>,
    pub dropped_databases: Option<bool>,
    pub enable_patches: bool,
    pub patch_namespaces: Vec<String>,
    pub merge_patch_attribute: String,
    pub mapping: Vec<Mapping>,
    pub script: Vec<Script>,
    pub filter: Vec<Script>,
    pub pipeline: Vec<Script>,
    pub relate: Vec<Relate>,
    #[serde(flatten)]
    pub others: Table,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "kebab-case")]
pub struct Pki {
    pub cert_file: String,
    pub key_file: String,
    #[serde(flatten)]
    pub others: Table,
}

#[derive(Clone, Copy, Default, Deserialize, PartialEq)]
#[serde(try_from = "i64")]
pub enum DeleteStrategy {
    #[default]
    Stateless,
    Stateful,
    Ignore,
}

#[derive(Deserialize)]
pub struct Mapping {
    pub namespace: String,
    #[serde(default)]
    pub index: String,
    #[serde(default)]
    pub pipeline: String,
    #[serde(flatten)]
    pub others: Table,
}

/// A `[[script]]`, a `[[filter]]` or a `[[pipeline]]`.
#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Script {
    /// Empty for all.
    pub namespace: String,
    /// The script's source. If `path` is given, it is loaded from that file.
    pub script: String,
    path: String,
    pub routing: bool,
    #[serde(flatten)]
    pub others: Table,
}

#[derive(Deserialize)]
#[serde(rename_all = "kebab-case")]
pub struct Relate {
    pub namespace: String,
    pub with_namespace: String,
    #[serde(default)]
    pub src_field: String,
    #[serde(default)]
    pub match_field: String,
    #[serde(default)]
    pub match_field_type: String,
    #[serde(default)]
    pub keep_src: bool,
    #[serde(flatten)]
    pub others: Table,
}

impl Settings {
    pub fn read(path: &Path, notes: &mut Notes) -> Result<Self, Problem> {
        let problem = |message: String, help: &str| Problem::of_file(&path.display().to_string(), message, help);
        let text = read_text(path)
            .map_err(|cause| problem(format!("cannot read it: {cause}"), "name monstache's TOML file"))?;
        let text = template::render(&text, notes).map_err(|offset| {
            let help = "variables, `or` and `if` are understood; write out what the template gives here";
            let (line, last) = text[..offset].split('\n').enumerate().last().unwrap_or_default();
            let problem = problem("this part of the template cannot be imported".to_owned(), help);
            Problem { line: line + 1, column: last.chars().count() + 1, ..problem }
        })?;
        let mut settings: Self = toml::from_str(&text).map_err(|error| {
            let before = error.span().and_then(|span| text.get(..span.start)).unwrap_or_default();
            let (line, last) = before.split('\n').enumerate().last().unwrap_or_default();
            // Where a value is of the wrong type the message quotes it, and it may be a password.
            let message =
                error.message().split_once(", expected").filter(|(found, _)| found.starts_with("invalid type"));
            let message = message.map_or(error.message().to_owned(), |(_, wanted)| format!("expected{wanted}"));
            let problem =
                problem(format!("not a monstache config: {message}"), "correct it as monstache would need it");
            let unseen = Problem::of_no_break_space(&problem.file, &text).filter(|space| space.line == line + 1);
            unseen.unwrap_or(Problem { line: line + 1, column: last.chars().count() + 1, ..problem })
        })?;

        for entry in [&mut settings.script, &mut settings.filter, &mut settings.pipeline].into_iter().flatten() {
            if entry.script.is_empty() == entry.path.is_empty() {
                let message = "a script, filter or pipeline needs either `script` or `path`".to_owned();
                return Err(problem(message, "give each exactly one of the two"));
            }
            if entry.script.is_empty() {
                let (given, beside) = (Path::new(&entry.path), path.with_file_name(&entry.path));
                entry.script = read_text(if given.exists() { given } else { &beside }).map_err(|cause| {
                    let help = "run the import in monstache's working directory, or put the script beside the TOML";
                    problem(format!("cannot read the script {}: {cause}", entry.path), help)
                })?;
                if entry.script.trim().is_empty() {
                    return Err(problem(
                        format!("the script {} is empty", entry.path),
                        "restore it, or remove its entry",
                    ));
                }
            }
            entry.script = entry.script.replace("\r\n", "\n").replace(VARIABLE, "${").trim().to_owned() + "\n";
        }
        if (1 << 31..OLDEST_PACKED_TIME).contains(&settings.resume_from_timestamp) {
            let message = "`resume-from-timestamp` would mean a time long before MongoDB; it may be in milliseconds";
            return Err(problem(message.to_owned(), "give seconds since 1970, or `seconds << 32 | increment`"));
        }
        let pattern_of = [
            ("namespace-regex", &settings.namespace_regex),
            ("namespace-exclude-regex", &settings.namespace_exclude_regex),
            ("namespace-drop-regex", &settings.namespace_drop_regex),
            ("namespace-drop-exclude-regex", &settings.namespace_drop_exclude_regex),
            ("direct-read-dynamic-include-regex", &settings.direct_read_dynamic_include_regex),
            ("direct-read-dynamic-exclude-regex", &settings.direct_read_dynamic_exclude_regex),
        ];
        match pattern_of.iter().find(|(_, pattern)| Regex::new(pattern).is_err()) {
            Some((key, _)) => Err(problem(format!("`{key}` is not a valid regular expression"), "correct it")),
            None => Ok(settings),
        }
    }
}

impl TryFrom<i64> for DeleteStrategy {
    type Error = &'static str;

    fn try_from(number: i64) -> Result<Self, Self::Error> {
        match number {
            0 => Ok(Self::Stateless),
            1 => Ok(Self::Stateful),
            2 => Ok(Self::Ignore),
            _ => Err("`delete-strategy` is 0, 1 or 2"),
        }
    }
}

/// Escapes a value so that it means the same in Opgate's config.
pub fn spelt(value: &str) -> String {
    value.replace("${", "$${").replace(VARIABLE, "${").replace(WHOLE, "")
}

/// In monstache an empty value is one that is not set.
pub fn given(value: &str) -> Option<&str> {
    Some(value).filter(|value| !value.is_empty())
}
