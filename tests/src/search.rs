//! The search server: the one that the tests share, or an OpenSearch of one test's own.

use std::collections::BTreeMap;
use std::os::unix::fs::PermissionsExt;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::Command;

use reqwest::Method;
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::{Process, free_port, http, programs};

const NOBODY: u32 = 65534;

pub struct Search {
    url: String,
    client: reqwest::Client,
    private: Option<(Process, TempDir)>,
}

impl Search {
    /// The variable that names the shared server: OpenSearch or Elasticsearch, with any credentials in the URL.
    pub const VARIABLE: &str = "OPGATE_TEST_SEARCH_URL";

    pub fn shared() -> Self {
        let url = std::env::var(Self::VARIABLE)
            .unwrap_or_else(|_| panic!("{} is not set: run the tests with `cargo xtask e2e`", Self::VARIABLE));
        Self::at(&url)
    }

    pub fn at(url: &str) -> Self {
        Self { url: url.trim_end_matches('/').to_owned(), client: http(), private: None }
    }

    /// Takes 15 s to start, so only for a test that kills it.
    pub async fn private() -> Self {
        // The quick compiler alone halves the start, and tests end before the other would pay.
        Self::with_java_options("-Xms768m -Xmx768m -XX:TieredStopAtLevel=1").await
    }

    pub async fn with_java_options(java_options: &str) -> Self {
        let home = tempfile::Builder::new().prefix("opgate-search-").tempdir().unwrap();
        let port = free_port();
        let mut command = prepare(home.path());
        command.env("OPENSEARCH_JAVA_OPTS", java_options);
        command.args([format!("-Ehttp.port={port}"), format!("-Etransport.port={}", free_port())]);
        command.args([
            "-Enetwork.host=127.0.0.1",
            "-Ediscovery.type=single-node",
            "-Ecluster.max_shards_per_node=10000",
        ]);
        command.arg("-Ecluster.routing.allocation.disk.threshold_enabled=false");
        let private = Some((Process::spawn("opensearch", command), home));
        let search = Self { private, ..Self::at(&format!("http://127.0.0.1:{port}")) };
        search.ready().await;
        search
    }

    pub fn url(&self) -> &str {
        &self.url
    }

    /// The private server, to kill or freeze.
    pub fn process(&self) -> &Process {
        &self.private.as_ref().expect("a private search server").0
    }

    /// `kill -9` if it runs, then starts it on the same data and waits for it.
    pub async fn restart(&self) {
        self.process().restart();
        self.ready().await;
    }

    async fn ready(&self) {
        let health =
            format!("{}/_cluster/health?wait_for_status=yellow&wait_for_no_initializing_shards=true", self.url);
        let healthy = async || self.client.get(&health).send().await.is_ok_and(|reply| reply.status().is_success());
        self.process().until("a healthy cluster", healthy).await;
    }

    /// Any request; `Value::Null` sends no body. Gives the status and the JSON answer.
    pub async fn request(&self, method: &str, path: &str, body: Value) -> (u16, Value) {
        let url = format!("{}/{}", self.url, path.trim_start_matches('/'));
        let request = self.client.request(Method::from_bytes(method.as_bytes()).unwrap(), url);
        let reply = if body.is_null() { request } else { request.json(&body) }.send().await.unwrap();
        (reply.status().as_u16(), reply.json().await.unwrap_or_default())
    }

    /// Every hit of an index or pattern, after a refresh. None if the index is missing.
    pub async fn hits(&self, index: &str) -> Vec<Value> {
        self.request("POST", &format!("{index}/_refresh"), Value::Null).await;
        let query = json!({"size": 5000, "sort": ["_doc"], "version": true});
        let (_, mut page) = self.request("POST", &format!("{index}/_search?scroll=1m"), query).await;
        let mut hits = Vec::new();
        while let Some(id) = page["_scroll_id"].as_str().map(str::to_owned) {
            match page["hits"]["hits"].take() {
                Value::Array(more) if !more.is_empty() => hits.extend(more),
                _ => {
                    self.request("DELETE", "_search/scroll", json!({"scroll_id": id})).await;
                    break;
                }
            }
            page = self.request("POST", "_search/scroll", json!({"scroll": "1m", "scroll_id": id})).await.1;
        }
        hits
    }

    /// Each document's `_source` by its id. Use [`Self::hits`] to see copies that share an id.
    pub async fn documents(&self, index: &str) -> BTreeMap<String, Value> {
        let entry = |mut hit: Value| (hit["_id"].as_str().unwrap().to_owned(), hit["_source"].take());
        self.hits(index).await.into_iter().map(entry).collect()
    }

    /// After a refresh. 0 if the index is missing.
    pub async fn count(&self, index: &str) -> u64 {
        self.request("POST", &format!("{index}/_refresh"), Value::Null).await;
        self.request("GET", &format!("{index}/_count"), Value::Null).await.1["count"].as_u64().unwrap_or(0)
    }
}

/// Lays out a private installation. OpenSearch refuses to run as root, and nobody else can read root's cache.
fn prepare(directory: &Path) -> Command {
    let installed = programs::conda("opensearch", programs::OPENSEARCH_VERSION);
    let home = directory.join("home");
    programs::link_tree(&installed.join("lib"), &directory.join("lib"));
    programs::link_tree(&installed.join("libexec/opensearch"), &home);
    // Copied, since it is about to change owner.
    std::fs::remove_dir_all(home.join("config")).unwrap();
    programs::run(Command::new("cp").arg("-r").arg(installed.join("libexec/opensearch/config")).arg(&home));
    std::fs::remove_dir_all(home.join("logs")).ok();
    let writable = ["config", "data", "extensions", "logs", "plugins", "tmp"].map(|name| home.join(name));
    writable.iter().for_each(|path| std::fs::create_dir_all(path).unwrap());

    let mut command = Command::new(home.join("bin/opensearch"));
    command.current_dir(&home).env_remove("JAVA_TOOL_OPTIONS");
    command.env("OPENSEARCH_JAVA_HOME", directory.join("lib/jvm")).env("OPENSEARCH_TMPDIR", home.join("tmp"));
    if rustix::process::geteuid().is_root() {
        std::fs::set_permissions(directory, PermissionsExt::from_mode(0o755)).unwrap();
        programs::run(Command::new("chown").args(["-R", &NOBODY.to_string()]).args(&writable));
        command.uid(NOBODY).gid(NOBODY).env("PATH", "/usr/bin:/bin");
    }
    command
}
