//! The Helm chart, the alert rules and the dashboard.

mod chart;
mod cluster;
mod monitoring;
mod pod;
mod shapes;

use serde_json::Value;

/// The items of a list that may be absent.
fn items(list: &Value) -> &[Value] {
    list.as_array().map_or(&[], Vec::as_slice)
}

#[track_caller]
fn text(value: &Value) -> &str {
    value.as_str().unwrap_or_else(|| panic!("expected text, and got {value}"))
}

fn name(object: &Value) -> &str {
    text(&object["metadata"]["name"])
}

#[track_caller]
fn find<'o>(objects: &'o [Value], kind: &str, wanted: &str) -> &'o Value {
    let found = objects.iter().find(|object| object["kind"] == kind && name(object) == wanted);
    found.unwrap_or_else(|| panic!("the chart has no {kind} named {wanted}"))
}

/// Whether a workload's pods have all of these labels.
fn selects(labels: &Value, workload: &Value) -> bool {
    let own = &workload["spec"]["template"]["metadata"]["labels"];
    labels.as_object().unwrap().iter().all(|(label, value)| own[label] == *value)
}
