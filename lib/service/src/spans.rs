//! OTLP export, set up by the standard `OTEL_*` variables. Spans go through a bounded queue to a thread of their own,
//! so a dead collector costs spans and nothing else.

use std::{
    collections::BTreeMap,
    env,
    sync::{Arc, Mutex, PoisonError},
    time::{Duration, Instant, SystemTime},
};

use opentelemetry::{
    InstrumentationScope, KeyValue,
    trace::{SpanContext, SpanKind, Status, TraceFlags, TraceState},
};
use opentelemetry_sdk::{
    Resource,
    trace::{BatchSpanProcessor, SpanData, SpanProcessor},
};

/// Sends the spans of one service.
#[derive(Clone)]
pub struct Exporter(Arc<BatchSpanProcessor>);

pub struct Span {
    pub trace: u128,
    pub id: u64,
    /// 0 for a trace's first span.
    pub parent: u64,
    pub name: String,
    pub start: SystemTime,
    pub attributes: Vec<(&'static str, String)>,
    pub failed: bool,
}

static EXPORTERS: Mutex<BTreeMap<&'static str, Option<Exporter>>> = Mutex::new(BTreeMap::new());

impl Exporter {
    /// None unless an endpoint is set. Each stage has its own exporter, so that stages in one process are told apart.
    pub fn of(service: &'static str) -> Option<Self> {
        let mut exporters = EXPORTERS.lock().unwrap_or_else(PoisonError::into_inner);
        exporters.entry(service).or_insert_with(|| Self::new(service)).clone()
    }

    fn new(service: &'static str) -> Option<Self> {
        setting("OTEL_EXPORTER_OTLP_TRACES_ENDPOINT").or(setting("OTEL_EXPORTER_OTLP_ENDPOINT"))?;
        let is = |name, value: &str| setting(name).is_some_and(|set| set.eq_ignore_ascii_case(value));
        if is("OTEL_SDK_DISABLED", "true") || is("OTEL_TRACES_EXPORTER", "none") {
            return None;
        }
        let exporter = opentelemetry_otlp::SpanExporter::builder().build();
        let exporter = exporter.inspect_err(|_| tracing::warn!("tracing is off: check OTEL_EXPORTER_OTLP_*")).ok()?;
        let mut processor = BatchSpanProcessor::builder(exporter).build();
        let name = setting("OTEL_SERVICE_NAME").unwrap_or_else(|| service.to_owned());
        processor.set_resource(&Resource::builder().with_service_name(name).build());
        Some(Self(Arc::new(processor)))
    }

    /// Ends the span now.
    pub fn send(&self, span: Span) {
        let context = SpanContext::new(span.trace.into(), span.id.into(), TraceFlags::SAMPLED, false, TraceState::NONE);
        self.0.on_end(SpanData {
            span_context: context,
            parent_span_id: span.parent.into(),
            parent_span_is_remote: span.parent != 0,
            span_kind: if span.parent == 0 { SpanKind::Producer } else { SpanKind::Consumer },
            name: span.name.into(),
            start_time: span.start,
            end_time: SystemTime::now(),
            attributes: span.attributes.into_iter().map(|(key, value)| KeyValue::new(key, value)).collect(),
            dropped_attributes_count: 0,
            events: Default::default(),
            links: Default::default(),
            status: if span.failed { Status::error("") } else { Status::Unset },
            instrumentation_scope: InstrumentationScope::builder("opgate").build(),
        });
    }
}

/// Waits up to a second for the last spans to be exported.
pub(crate) fn flush() {
    let deadline = Instant::now() + Duration::from_secs(1);
    for exporter in EXPORTERS.lock().unwrap_or_else(PoisonError::into_inner).values().flatten() {
        drop(exporter.0.shutdown_with_timeout(deadline.saturating_duration_since(Instant::now())));
    }
}

/// Chooses the changes to trace.
pub enum Sampler {
    Ratio(f64),
    /// The default: every change of a quiet source, and a fixed cost on a busy one.
    Budget {
        left: f64,
        refilled: Instant,
    },
}

const TRACES_PER_SECOND: f64 = 100.0;

impl Sampler {
    pub fn from_env() -> Self {
        let ratio = setting("OTEL_TRACES_SAMPLER_ARG").and_then(|ratio| ratio.parse().ok());
        match setting("OTEL_TRACES_SAMPLER").as_deref().map(|name| name.trim_start_matches("parentbased_")) {
            Some("always_on") => Self::Ratio(1.0),
            Some("always_off") => Self::Ratio(0.0),
            Some("traceidratio") => Self::Ratio(ratio.unwrap_or(1.0)),
            _ => Self::Budget { left: TRACES_PER_SECOND, refilled: Instant::now() },
        }
    }

    pub fn takes(&mut self, trace: u128, now: Instant) -> bool {
        match self {
            Self::Ratio(ratio) => ((trace as u32) as f64) < *ratio * 2f64.powi(32),
            Self::Budget { left, refilled } => {
                let earned = now.saturating_duration_since(*refilled).as_secs_f64() * TRACES_PER_SECOND;
                (*left, *refilled) = ((*left + earned).min(TRACES_PER_SECOND), now);
                let takes = *left >= 1.0;
                *left -= f64::from(takes);
                takes
            }
        }
    }
}

fn setting(name: &str) -> Option<String> {
    env::var(name).ok().filter(|value| !value.is_empty())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_busy_source_is_traced_at_the_budget() {
        let start = Instant::now();
        let mut sampler = Sampler::Budget { left: 0.0, refilled: start };
        let taken = (1..=200_000).filter(|n| sampler.takes(0, start + Duration::from_micros(n * 10))).count();
        assert!((199..=200).contains(&taken), "{taken}");
    }
}
