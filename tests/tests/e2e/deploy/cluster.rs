//! Stands in for Kubernetes: turns a rendered pod into a process on this machine.
//!
//! The command, the variables and the mounted files are the chart's. Only what a container would have for itself is
//! replaced: each mount path by a directory, and each declared port and pod name by a free port on loopback.

use std::collections::{BTreeMap, HashMap};
use std::path::{Path, PathBuf};
use std::process::Command;

use opgate_tests::{Chart, Output, Process, free_port, output, programs, unique};
use regex::{Captures, Regex};
use serde_json::Value;
use tempfile::TempDir;

use super::{find, items, name, pod::Pod, selects, text};

pub struct Cluster {
    pub objects: Vec<Value>,
    /// The text of each key, by the name of its Secret.
    secrets: Value,
    /// By the pod's name and its own port.
    ports: HashMap<(String, String), u16>,
    disk: TempDir,
}

impl Cluster {
    pub fn with_secrets(secrets: Value) -> Self {
        Self { objects: Vec::new(), secrets, ports: HashMap::new(), disk: TempDir::new().unwrap() }
    }

    /// Runs the chart's hook. The objects are replaced only if it passes. No pod is started or stopped.
    pub async fn upgrade(&mut self, chart: &Chart) -> Output {
        let former = std::mem::replace(&mut self.objects, chart.objects().await);
        let job = find(&self.objects, "Job", "shop-opgate-config-check").clone();
        let check = output(self.command(&job, &unique("check"))).await;
        if check.code != 0 {
            self.objects = former;
        }
        check
    }

    /// Starts one more pod of a Deployment.
    pub fn start(&mut self, deployment: &str) -> Pod {
        let workload = find(&self.objects, "Deployment", deployment).clone();
        self.spawn(workload, &unique(deployment))
    }

    pub fn start_member(&mut self, stateful_set: &str, ordinal: u64) -> Pod {
        let workload = find(&self.objects, "StatefulSet", stateful_set).clone();
        self.spawn(workload, &format!("{stateful_set}-{ordinal}"))
    }

    /// The URL of each pod that a Service leads to.
    pub fn endpoints(&self, service: &str, pods: &[Pod]) -> Vec<String> {
        let service = &find(&self.objects, "Service", service)["spec"];
        let (scheme, port) = (text(&service["ports"][0]["name"]), text(&service["ports"][0]["targetPort"]));
        let selected = pods.iter().filter(|pod| selects(&service["selector"], &pod.workload));
        selected.map(|pod| format!("{scheme}://127.0.0.1:{}", pod.ports[port])).collect()
    }

    fn spawn(&mut self, workload: Value, pod: &str) -> Pod {
        assert!(selects(&workload["spec"]["selector"]["matchLabels"], &workload));
        let process = Process::spawn(pod, self.command(&workload, pod));
        let declared = items(&workload["spec"]["template"]["spec"]["containers"][0]["ports"]).iter();
        let ports = declared.map(|it| (text(&it["name"]).to_owned(), self.port(pod, &it["containerPort"].to_string())));
        Pod { process, ports: ports.collect(), workload }
    }

    fn port(&mut self, pod: &str, own: &str) -> u16 {
        *self.ports.entry((pod.to_owned(), own.to_owned())).or_insert_with(free_port)
    }

    fn command(&mut self, workload: &Value, pod: &str) -> Command {
        let (container, home) =
            (&workload["spec"]["template"]["spec"]["containers"][0], self.directory(&unique("pod")));
        let (mut mounts, mut files) = (BTreeMap::new(), Vec::new());
        for mount in items(&container["volumeMounts"]) {
            let (directory, content) = self.volume(workload, pod, text(&mount["name"]));
            files.extend(content.into_iter().map(|(path, text)| (directory.join(path), text)));
            mounts.insert(text(&mount["mountPath"]), directory);
        }
        let variables = self.variables(container, pod);
        let mut localize = |text: &str| self.replace_addresses(&replace_paths(text, &mounts), pod);
        for (file, text) in files {
            std::fs::create_dir_all(file.parent().unwrap()).unwrap();
            std::fs::write(file, localize(&text)).unwrap();
        }
        let words: Vec<_> =
            items(&container["command"]).iter().map(|it| localize(&expand(text(it), &variables))).collect();
        let is_nats = text(&container["image"]).starts_with("nats:");
        let mut command = Command::new(if is_nats { programs::cluster_nats() } else { programs::binary(&words[0]) });
        command.args(&words[1..]).current_dir(home).env_clear();
        command.env("PATH", std::env::var_os("PATH").unwrap()).env("AWS_EC2_METADATA_DISABLED", "true");
        command.envs(variables.iter().map(|(name, value)| (name, localize(value))));
        command
    }

    /// A volume's directory, and the files to put there. That of a claim outlasts its pod.
    fn volume(&self, workload: &Value, pod: &str, wanted: &str) -> (PathBuf, Vec<(String, String)>) {
        if items(&workload["spec"]["volumeClaimTemplates"]).iter().any(|claim| name(claim) == wanted) {
            return (self.directory(&format!("{wanted}-{pod}")), Vec::new());
        }
        let mut volumes = items(&workload["spec"]["template"]["spec"]["volumes"]).iter();
        let volume = volumes.find(|volume| volume["name"] == wanted).expect("a volume for each mount");
        if let Some(claim) = volume["persistentVolumeClaim"]["claimName"].as_str() {
            return (self.directory(name(find(&self.objects, "PersistentVolumeClaim", claim))), Vec::new());
        }
        let files = if let Some(secret) = volume["secret"]["secretName"].as_str() {
            entries(&self.secrets[secret])
        } else if let Some(config_map) = volume["configMap"]["name"].as_str() {
            let data = &find(&self.objects, "ConfigMap", config_map)["data"];
            let file = |item: &Value| (text(&item["path"]).to_owned(), text(&data[text(&item["key"])]).to_owned());
            volume["configMap"]["items"].as_array().map_or_else(|| entries(data), |all| all.iter().map(file).collect())
        } else {
            assert!(volume["emptyDir"].is_object(), "an unknown kind of volume: {volume}");
            Vec::new()
        };
        (self.directory(&unique(wanted)), files)
    }

    fn variables(&self, container: &Value, pod: &str) -> BTreeMap<String, String> {
        let mut variables = BTreeMap::new();
        for source in items(&container["envFrom"]) {
            variables.extend(entries(&self.secrets[text(&source["secretRef"]["name"])]));
        }
        for variable in items(&container["env"]) {
            let from = &variable["valueFrom"];
            let value = if let Some(key) = from.get("secretKeyRef") {
                text(&self.secrets[text(&key["name"])][text(&key["key"])]).to_owned()
            } else if from["fieldRef"]["fieldPath"] == "metadata.name" {
                pod.to_owned()
            } else {
                expand(text(&variable["value"]), &variables)
            };
            variables.insert(text(&variable["name"]).to_owned(), value);
        }
        variables
    }

    /// Replaces what the pod listens on, and the names that a headless Service gives to the pods of a StatefulSet.
    fn replace_addresses(&mut self, original: &str, pod: &str) -> String {
        let address = Regex::new(r"(?:0\.0\.0\.0|(([\w-]+)-\d)\.([\w-]+)\.([\w-]+)\.svc):(\d+)").unwrap();
        let replace = |found: &Captures| {
            if let Some(stateful_set) = found.get(2) {
                let members = find(&self.objects, "StatefulSet", stateful_set.as_str());
                let service = &find(&self.objects, "Service", &found[3])["spec"];
                assert_eq!((text(&members["spec"]["serviceName"]), &found[4]), (&found[3], Chart::NAMESPACE));
                assert!(service["clusterIP"] == "None" && selects(&service["selector"], members));
            }
            format!("127.0.0.1:{}", self.port(found.get(1).map_or(pod, |member| member.as_str()), &found[5]))
        };
        let local = address.replace_all(original, replace).into_owned();
        assert!(!local.contains(".svc"), "no pod has this address: {local}");
        local
    }

    fn directory(&self, name: &str) -> PathBuf {
        let directory = self.disk.path().join(name);
        std::fs::create_dir_all(&directory).unwrap();
        directory
    }
}

fn entries(map: &Value) -> Vec<(String, String)> {
    let map = map.as_object().expect("a Secret or ConfigMap that exists");
    map.iter().map(|(key, value)| (key.clone(), text(value).to_owned())).collect()
}

/// Kubernetes replaces `$(NAME)` with a variable that is defined earlier.
fn expand(text: &str, variables: &BTreeMap<String, String>) -> String {
    variables.iter().fold(text.to_owned(), |text, (name, value)| text.replace(&format!("$({name})"), value))
}

/// Fails for a path outside the mounts. In a container it would be missing or read-only.
fn replace_paths(text: &str, mounts: &BTreeMap<&str, PathBuf>) -> String {
    let replace = |found: &Captures| {
        let inside = |(mount, directory): (&&str, &PathBuf)| {
            Some(directory.join(Path::new(&found[2]).strip_prefix(mount).ok()?))
        };
        let local = mounts.iter().rev().find_map(inside).unwrap_or_else(|| panic!("{} is not mounted", &found[2]));
        format!("{}{}", &found[1], local.display())
    };
    Regex::new(r#"(^|[ "'])(/[\w./-]+)"#).unwrap().replace_all(text, replace).into_owned()
}
