//! docker-compose.yml as a project of its own, on free ports. Dropping it removes its containers and volumes.

use std::process::Command;

use anyhow::{Result, ensure};
use opgate_tests::{STAGES, eventually, free_port, opgate, output, programs, repository, unique};
use serde_json::Value;

const COMPOSE_VERSION: &str = "2.40";

pub struct Stack {
    project: String,
    variables: Vec<(&'static str, String)>,
}

impl Stack {
    pub fn new(mut variables: Vec<(&'static str, String)>) -> Self {
        let project = unique("opgate");
        let ports = ["CONTROL_PORT", "MONGO_PORT", "SEARCH_PORT", "JAEGER_PORT"];
        variables.extend(ports.map(|name| (name, free_port().to_string())));
        variables.extend([("OPGATE_IMAGE", format!("{project}:local")), ("OPGATE_TOKEN", unique("token"))]);
        // The quick compiler alone halves the start.
        variables.push(("SEARCH_JAVA_OPTS", "-Xms768m -Xmx768m -XX:TieredStopAtLevel=1".into()));
        Self { project, variables }
    }

    pub fn variable(&self, name: &str) -> &str {
        &self.variables.iter().find(|variable| variable.0 == name).expect("a variable of the stack").1
    }

    pub fn address(&self, port: &str) -> String {
        format!("127.0.0.1:{}", self.variable(port))
    }

    pub fn network(&self) -> String {
        format!("{}_default", self.project)
    }

    pub fn compose(&self, arguments: &[&str]) -> Command {
        let mut command = Command::new(programs::conda("docker-compose", COMPOSE_VERSION).join("bin/docker-compose"));
        command.args(["--project-name", &self.project, "--env-file=/dev/null", "--progress=quiet"]).args(arguments);
        // Set for a user's own servers, these would send the test's writes and deliveries there.
        command.env_remove("MONGO_URI").env_remove("SEARCH_URL").env_remove("WEBHOOK_URL");
        // The classic builder never asks a registry about an image that it has.
        command.env("DOCKER_BUILDKIT", "0").env("COMPOSE_BAKE", "false");
        command.current_dir(repository()).envs(self.variables.iter().cloned());
        command
    }

    /// The build stage is left behind without a name, and only its label finds it.
    fn remove_images(&self) {
        let images = ["OPGATE_IMAGE", "RUST_IMAGE"].map(|image| self.variable(image));
        Command::new("docker").args(["image", "rm"]).args(images).output().ok();
        Command::new("docker").args(["image", "prune", "--force", "--filter=label=opgate-stand-in"]).output().ok();
    }

    /// Brings it up with this many replicas of each stage, and waits for every health check.
    pub async fn up(&self, replicas: usize) -> Result<()> {
        let mut up = self.compose(&["up", "--detach", "--wait", "--wait-timeout=300"]);
        up.args(STAGES.map(|stage| format!("--scale={stage}={replicas}")));
        let status = tokio::process::Command::from(up).kill_on_drop(true).status().await?;
        ensure!(status.success(), "`docker compose up` failed:\n{}", self.run(&["logs", "--tail=8"]).await);
        let expected = Some(replicas * STAGES.len());
        let joined = async || Some(self.status().await?["replicas"].as_array()?.len());
        opgate_tests::eventually_eq("the replicas in `status`", expected, joined).await;
        Ok(())
    }

    pub async fn run(&self, arguments: &[&str]) -> String {
        output(self.compose(arguments)).await.success().stdout
    }

    /// The id of a service's one container.
    pub async fn container(&self, service: &str) -> String {
        self.run(&["ps", "--quiet", service]).await.trim().to_owned()
    }

    /// The id of the container that owns what is at this JSON pointer in `status`.
    pub async fn owner(&self, activity: &str) -> String {
        eventually(&format!("an owner of {activity}"), async || {
            // An owner is named `host-pid-random`, and a container's host name is its id.
            Some(self.status().await?.pointer(activity)?["owner"].as_str()?.split_once('-')?.0.to_owned())
        })
        .await
    }

    async fn status(&self) -> Option<Value> {
        let mut status = opgate(&["status", "--json", "--server", &self.address("CONTROL_PORT")]);
        status.env("OPGATE_TOKEN", self.variable("OPGATE_TOKEN"));
        serde_json::from_str(&output(status).await.stdout).ok()
    }
}

impl Drop for Stack {
    fn drop(&mut self) {
        if std::thread::panicking() {
            self.compose(&["logs", "--tail=15", "control"]).args(STAGES).status().ok();
        }
        self.compose(&["down", "--volumes", "--timeout=0"]).status().ok();
        self.remove_images();
    }
}
