//! A real Prometheus that scrapes one service and evaluates the project's alert rules, and `promtool`.

use std::path::PathBuf;
use std::process::Command;

use serde_json::{Value, json};
use tempfile::TempDir;
use url::Url;

use crate::{Process, free_port, http, programs, repository};

pub struct Prometheus {
    _process: Process,
    address: String,
    _directory: TempDir,
}

impl Prometheus {
    pub fn install() {
        program("prometheus");
        program("promtool");
    }

    pub fn promtool(arguments: &[&str]) -> Command {
        let mut command = Command::new(program("promtool"));
        command.args(arguments);
        command
    }

    /// A file beside the alert rules.
    pub fn file(name: &str) -> PathBuf {
        repository().join("deploy/helm/opgate/monitoring").join(name)
    }

    /// Scrapes `target` under the job `opgate`, and adds the label `namespace` as it would on Kubernetes.
    pub async fn scraping(target: &str) -> Self {
        let (directory, address) = (TempDir::new().unwrap(), format!("127.0.0.1:{}", free_port()));
        let config = json!({
            "global": {"scrape_interval": "1s", "evaluation_interval": "1s"},
            "rule_files": [Self::file("alerts.yaml")],
            "scrape_configs": [
                {"job_name": "opgate", "static_configs": [{"targets": [target], "labels": {"namespace": "store"}}]},
            ],
        });
        std::fs::write(directory.path().join("prometheus.yml"), config.to_string()).unwrap();
        let mut command = Command::new(program("prometheus"));
        command.current_dir(&directory).args(["--config.file=prometheus.yml", "--storage.tsdb.path=data"]);
        command.args(["--web.listen-address", &address, "--scrape.discovery-reload-interval=100ms"]);
        let (process, ready) = (Process::spawn("prometheus", command), format!("http://{address}/-/ready"));
        let is_ready = async || http().get(&ready).send().await.is_ok_and(|reply| reply.status() == 200);
        process.until("readiness", is_ready).await;
        Self { _process: process, address, _directory: directory }
    }

    /// The labels of each series that a query gives now. Fails if the query is not valid.
    pub async fn query(&self, query: &str) -> Vec<Value> {
        let url = Url::parse_with_params(&format!("http://{}/api/v1/query", self.address), [("query", query)]).unwrap();
        let reply: Value = http().get(url).send().await.unwrap().json().await.unwrap();
        let series = reply["data"]["result"].as_array().unwrap_or_else(|| panic!("{query}: {reply}"));
        series.iter().map(|series| series["metric"].clone()).collect()
    }
}

fn program(name: &str) -> PathBuf {
    programs::debian_suite(name, "trixie").join("usr/bin").join(name)
}
