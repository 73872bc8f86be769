//! The Helm chart in deploy/helm, rendered by the real `helm`.

use std::path::PathBuf;
use std::process::Command;

use serde_json::Value;

use crate::{Output, fixture, output, programs, repository};

const HELM_VERSION: &str = "4.2";

/// The release `shop` in the namespace `store`, with the values of `fixtures/kubernetes/base.yaml`.
#[derive(Clone)]
pub struct Chart {
    /// The text of each values file. A later one overrides an earlier one.
    values: Vec<String>,
}

impl Chart {
    pub const NAMESPACE: &str = "store";

    pub fn install() -> PathBuf {
        programs::conda("kubernetes-helm", HELM_VERSION).join("bin/helm")
    }

    pub fn shape(shape: &str) -> Self {
        Self { values: vec![format!("shape: {shape}")] }.with_fixture("base.yaml")
    }

    /// Adds values, as YAML or JSON.
    pub fn with(mut self, values: impl ToString) -> Self {
        self.values.push(values.to_string());
        self
    }

    pub fn with_fixture(self, name: &str) -> Self {
        self.with(std::fs::read_to_string(fixture("kubernetes").join(name)).unwrap())
    }

    pub async fn lint(&self) -> Output {
        self.helm(&["lint", "--strict"]).await
    }

    pub async fn template(&self) -> Output {
        self.helm(&["template", "shop"]).await
    }

    /// Every object that the chart renders, hooks included.
    pub async fn objects(&self) -> Vec<Value> {
        serde_saphyr::from_multiple(&self.template().await.success().stdout).unwrap()
    }

    async fn helm(&self, arguments: &[&str]) -> Output {
        let (directory, mut helm) = (tempfile::tempdir().unwrap(), Command::new(Self::install()));
        helm.args(arguments).arg(repository().join("deploy/helm/opgate")).args(["--namespace", Self::NAMESPACE]);
        for (index, values) in self.values.iter().enumerate() {
            let file = directory.path().join(format!("values-{index}.yaml"));
            std::fs::write(&file, values).unwrap();
            helm.arg("--values").arg(file);
        }
        // Without the user's settings, it knows of no cluster.
        helm.env_clear().env("HOME", directory.path());
        output(helm).await
    }
}
