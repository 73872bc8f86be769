//! A private NATS with JetStream: one node, or a cluster of three.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::{Duration, Instant};

use serde_json::Value;
use tempfile::TempDir;

use crate::{Process, free_port, http, programs, until};

pub struct Nats {
    nodes: Vec<Node>,
    _store: TempDir,
}

struct Node {
    process: Process,
    url: String,
    monitor: String,
}

impl Nats {
    pub async fn start() -> Self {
        Self::with_arguments(&[]).await
    }

    /// One node with further `nats-server` arguments, for credentials or TLS.
    pub async fn with_arguments(arguments: &[&str]) -> Self {
        Self::launch(&installed(), vec![arguments.iter().map(|&argument| argument.to_owned()).collect()]).await
    }

    /// Three nodes of a version that is safe in a cluster.
    pub async fn cluster() -> Self {
        Self::cluster_of(&programs::cluster_nats()).await
    }

    /// Three nodes of the version on PATH, which may be 2.9.
    pub async fn installed_cluster() -> Self {
        Self::cluster_of(&installed()).await
    }

    async fn cluster_of(program: &Path) -> Self {
        let routes = [(); 3].map(|()| format!("nats://127.0.0.1:{}", free_port()));
        let arguments = |route| {
            vec!["--cluster_name=test".into(), format!("--cluster={route}"), format!("--routes={}", routes.join(","))]
        };
        Self::launch(program, routes.iter().map(arguments).collect()).await
    }

    async fn launch(program: &Path, arguments: Vec<Vec<String>>) -> Self {
        let store = tempfile::Builder::new().prefix("opgate-nats-").tempdir().unwrap();
        let node = |(index, arguments)| {
            let (name, port, monitor) = (format!("nats{index}"), free_port(), free_port());
            let mut command = Command::new(program);
            command.args([
                "--jetstream",
                "--addr=127.0.0.1",
                &format!("--port={port}"),
                &format!("--http_port={monitor}"),
            ]);
            command
                .args(["--name", &name, "--store_dir"])
                .arg(store.path().join(&name))
                .args::<Vec<String>, _>(arguments);
            let (url, monitor) = (format!("nats://127.0.0.1:{port}"), format!("http://127.0.0.1:{monitor}"));
            Node { process: Process::spawn(&name, command), url, monitor }
        };
        let nats = Self { nodes: arguments.into_iter().enumerate().map(node).collect(), _store: store };
        if nats.nodes.len() > 1 {
            let monitored = nats.nodes.iter().map(|node| (&node.process, node.monitor.clone()));
            Self::restart_until_all_have_joined(&Vec::from_iter(monitored)).await;
        }
        for index in 0..nats.nodes.len() {
            nats.ready(index).await;
        }
        nats
    }

    /// A new cluster sometimes leaves one node out until that is restarted. Takes each node and its monitoring URL.
    pub async fn restart_until_all_have_joined(nodes: &[(&Process, String)]) {
        let leads_two = async |monitor: &str| {
            let page: Value = http().get(format!("{monitor}/jsz")).send().await.ok()?.json().await.ok()?;
            let group = &page["meta_cluster"];
            Some(group["cluster_size"] == 3 && group["replicas"].as_array()?.len() == 2)
        };
        let (mut turn, mut restarted) = (0, Instant::now());
        until("three members of the NATS cluster", async || {
            for (_, monitor) in nodes {
                if leads_two(monitor).await == Some(true) {
                    return true;
                }
            }
            if restarted.elapsed() > Duration::from_secs(12) {
                let node = nodes[turn % nodes.len()].0;
                node.stop().await;
                node.restart();
                (turn, restarted) = (turn + 1, Instant::now());
            }
            false
        })
        .await;
    }

    /// Every node's URL, separated by commas.
    pub fn url(&self) -> String {
        self.nodes.iter().map(|node| node.url.as_str()).collect::<Vec<_>>().join(",")
    }

    /// A node, to kill or freeze.
    pub fn node(&self, index: usize) -> &Process {
        &self.nodes[index].process
    }

    /// `kill -9` if it runs, then starts it on the same store and waits for it.
    pub async fn restart(&self, index: usize) {
        self.node(index).restart();
        self.ready(index).await;
    }

    /// Waits until JetStream on this node has a leader.
    pub async fn ready(&self, index: usize) {
        let clustered = self.nodes.len() > 1;
        let led = |state: Value| match clustered {
            true => state["meta_cluster"]["leader"].as_str().is_some_and(|leader| !leader.is_empty()),
            false => state["status"] == "ok",
        };
        let path = if clustered { "/jsz" } else { "/healthz" };
        self.node(index).until("JetStream", async || self.monitor(index, path).await.is_some_and(led)).await;
    }

    /// Waits until this node has caught up on every stream, so that the cluster can spare another.
    pub async fn current(&self, index: usize) {
        // A node that brought a deleted consumer back lacks the live one until that is next replaced.
        let will_do = |health: Value| health["status"] == "ok" || health["error"].to_string().contains("consumer");
        let healthy = async || self.monitor(index, "/healthz").await.is_some_and(will_do);
        self.node(index).until("its streams to catch up", healthy).await;
    }

    /// A page of the node's monitoring port, such as `/jsz?streams=true`.
    pub async fn monitor(&self, index: usize, path: &str) -> Option<Value> {
        http().get(format!("{}{path}", self.nodes[index].monitor)).send().await.ok()?.json().await.ok()
    }
}

fn installed() -> PathBuf {
    programs::on_path("nats-server").unwrap_or("nats-server".into())
}
