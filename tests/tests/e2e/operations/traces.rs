//! Spans, as an OTLP receiver gets them.

use opentelemetry_proto::tonic::{
    collector::trace::v1::ExportTraceServiceRequest,
    common::v1::{KeyValue, any_value::Value},
    trace::v1::Span,
};
use opgate_tests::{Opgate, Webhook, eventually};
use prost::Message;

use super::{IDENTITY, Shop};

fn attribute(attributes: &[KeyValue], key: &str) -> Option<String> {
    match attributes.iter().find(|attribute| attribute.key == key)?.value.clone()?.value? {
        Value::StringValue(text) => Some(text),
        _ => None,
    }
}

/// Each with its service.
fn spans(collector: &Webhook) -> Vec<(String, Span)> {
    let exports = collector.accepted().into_iter().map(|sent| ExportTraceServiceRequest::decode(sent.body).unwrap());
    let of_services = exports.flat_map(|export| export.resource_spans).flat_map(|sent| {
        let service = attribute(&sent.resource.unwrap().attributes, "service.name").unwrap();
        sent.scope_spans.into_iter().flat_map(|scope| scope.spans).map(move |span| (service.clone(), span))
    });
    of_services.collect()
}

fn hex(bytes: &[u8]) -> String {
    bytes.iter().map(|byte| format!("{byte:02x}")).collect()
}

#[tokio::test]
async fn one_trace_runs_from_the_tailer_to_the_receiver_and_a_dead_collector_stops_nothing() {
    let (shop, collector) = (Shop::open().await, Webhook::start().await);
    let opgate = Opgate::new(&shop.config(&[("orders", IDENTITY)]))
        .env("OTEL_EXPORTER_OTLP_ENDPOINT", &collector.url())
        .env("OTEL_BSP_SCHEDULE_DELAY", "100")
        .env("OPGATE_LOG_FORMAT", "json")
        .start()
        .await;
    shop.insert([42]).await;
    let request = shop.hook.wait_accepted(1).await.remove(0);
    let trace = eventually("four spans", async || {
        let mut found = spans(&collector);
        found.retain(|(_, span)| attribute(&span.attributes, "opgate.document.id").as_deref() == Some("42"));
        (found.len() == 4).then_some(found)
    });
    let (trace, id, mut parent) = (trace.await, request.json()["id"].as_str().unwrap().to_owned(), String::new());
    for service in ["opgate-tailer", "opgate-router", "opgate-processor", "opgate-publisher-rest"] {
        let (_, span) = trace.iter().find(|(name, _)| name == service).unwrap();
        assert_eq!((hex(&span.trace_id), hex(&span.parent_span_id)), (id.clone(), parent), "{service}");
        parent = hex(&span.span_id);
    }
    assert_eq!(request.header("traceparent").unwrap(), format!("00-{id}-{parent}-01"));

    collector.hold();
    shop.insert(100..400).await;
    shop.hook.wait_events(301).await;
    for line in opgate.stderr().lines() {
        assert!(serde_json::from_str::<serde_json::Value>(line).unwrap()["level"].is_string(), "{line}");
    }
}
