//! What the chart renders, and which values it refuses.

use std::process::Command;

use opgate_tests::{Chart, Output, Prometheus, STAGES, output, programs};
use serde_json::{Value, json};

use super::{find, items, name, selects, text};

/// The oldest that Chart.yaml allows, and the newest that the validator knows.
const KUBERNETES_VERSIONS: [&str; 2] = ["1.27", "1.37"];

async fn validate(manifests: &str, version: &str) -> Output {
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, manifests).unwrap();
    let python = programs::python("tests/fixtures/kubernetes/requirements.txt");
    let mut validator = Command::new(python.with_file_name("kubernetes-validate"));
    validator.args(["--strict", "--quiet", "--kubernetes-version", version]).arg(file.path());
    output(validator).await
}

#[tokio::test]
async fn both_shapes_fit_the_schemas_of_kubernetes() {
    let mut manifests = String::new();
    for plain in ["single", "stages"].map(Chart::shape) {
        let full = plain.clone().with_fixture("everything.yaml");
        full.lint().await.success();
        manifests += &plain.template().await.success().stdout;
        manifests += &full.template().await.success().stdout;
    }
    for version in KUBERNETES_VERSIONS {
        // An unknown kind is only a warning, and the validator lacks those of the Prometheus Operator.
        let said = validate(&manifests, version).await.success().stdout;
        assert!(said.lines().all(|line| line.contains("monitoring.coreos.com/v1")), "{said}");
    }
    let misspelt = Chart::shape("single").with("securityContext: {readOnlyRootFileSystem: true}").template().await;
    let refusal = validate(&misspelt.success().stdout, KUBERNETES_VERSIONS[1]).await;
    assert!(refusal.code == 1 && refusal.stdout.contains("readOnlyRootFileSystem"), "{refusal:?}");
}

#[tokio::test]
async fn every_stage_has_a_budget_and_is_scraped_under_the_job_of_the_rules() {
    let chart = Chart::shape("stages").with_fixture("everything.yaml");
    let objects = chart.with("stages: {publisher-mongo: {replicas: 1}}").objects().await;
    let monitor = &find(&objects, "PodMonitor", "shop-opgate")["spec"];
    for service in STAGES.iter().chain(&["control"]) {
        let deployment = find(&objects, "Deployment", &format!("shop-opgate-{service}"));
        let budget = &find(&objects, "PodDisruptionBudget", name(deployment))["spec"];
        let covered: Vec<_> = objects.iter().filter(|it| selects(&budget["selector"]["matchLabels"], it)).collect();
        assert_eq!(covered, [deployment]);

        assert!(selects(&monitor["selector"]["matchLabels"], deployment));
        let container = &deployment["spec"]["template"]["spec"]["containers"][0];
        let mut endpoints = items(&monitor["podMetricsEndpoints"]).iter();
        let endpoint = endpoints.find(|endpoint| endpoint["port"] == container["ports"][0]["name"]).unwrap();
        assert_eq!(endpoint["scheme"] == "https", *service == "control");
        assert_eq!(endpoint["relabelings"][0]["replacement"], "store/shop-opgate");
    }

    let (rules, file) =
        (&find(&objects, "PrometheusRule", "shop-opgate")["spec"], tempfile::NamedTempFile::new().unwrap());
    std::fs::write(&file, rules.to_string()).unwrap();
    output(Prometheus::promtool(&["check", "rules", "--lint-fatal", file.path().to_str().unwrap()])).await.success();
    for rule in items(&rules["groups"][0]["rules"]) {
        let query = text(&rule["expr"]);
        assert_eq!(query.matches('{').count(), query.matches(r#"{namespace="store", job="store/shop-opgate""#).count());
        assert_ne!(rule["alert"], "OpgateOplogShort", "it is disabled");
    }
    let dashboard = text(&find(&objects, "ConfigMap", "shop-opgate-dashboard")["data"]["opgate.json"]);
    assert_eq!(dashboard.trim(), std::fs::read_to_string(Prometheus::file("dashboard.json")).unwrap().trim());
}

#[tokio::test]
async fn a_new_script_restarts_only_control() {
    let render = async |script| Chart::shape("stages").with(json!({"scripts": {"a.js": script}})).objects().await;
    let (old, new) = (render("a => a").await, render("b => b").await);
    let is_workload = |object: &&Value| object["kind"] == "Deployment" || object["kind"] == "StatefulSet";
    let changed: Vec<_> = new.iter().filter(is_workload).filter(|it| !old.contains(it)).map(name).collect();
    assert_eq!(changed, ["shop-opgate-control"]);
}

#[tokio::test]
async fn bad_values_are_refused_with_their_fix() {
    for (values, expected) in [
        ("image: {repository: ''}", "--set image.repository="),
        ("config: ''", "--set-file config="),
        ("secret: ''", "--set secret="),
        ("config: 'routes: []'", "bus: {replicas: 3}"),
        ("nats: {image: {tag: 2.10.26-alpine}}", "2.10.27 or later"),
        ("nats: {image: {tag: 2.9-alpine}}", "2.10.27 or later"),
        ("env: {OPGATE_NATS: 'nats://bus:4222'}", "nats.enabled=false"),
        ("stages: {procesor: {replicas: 3}}", "procesor"),
        ("monitoring: {rules: {enabled: true, disabled: [OpgateLag]}}", "names OpgateLag,"),
    ] {
        let refusal = Chart::shape("stages").with(values).template().await;
        assert!(refusal.code == 1 && refusal.stderr.contains(expected), "{values}: {refusal:?}");
    }
}
