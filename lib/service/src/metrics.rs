//! The process's Prometheus metrics. Every name gets the prefix `opgate_`, and a counter's the suffix `_total`.

use std::{
    collections::HashMap,
    sync::{LazyLock, Mutex, MutexGuard, PoisonError, atomic::AtomicU64},
};

pub use prometheus_client::metrics::counter::Counter;
use prometheus_client::{metrics::family::Family, registry::Registry};

pub type Gauge = prometheus_client::metrics::gauge::Gauge<f64, AtomicU64>;

/// Values are written as they are, so they must be checked identifiers, never users' text.
pub type Labels = Vec<(&'static str, String)>;

struct Metrics {
    registry: Registry,
    counters: HashMap<&'static str, Family<Labels, Counter>>,
    gauges: HashMap<&'static str, Family<Labels, Gauge>>,
}

fn metrics() -> MutexGuard<'static, Metrics> {
    static METRICS: LazyLock<Mutex<Metrics>> = LazyLock::new(|| {
        let registry = Registry::with_prefix("opgate");
        Mutex::new(Metrics { registry, counters: HashMap::new(), gauges: HashMap::new() })
    });
    METRICS.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Takes a lock: keep the counter, and do not look it up for each event.
pub fn counter(name: &'static str, help: &str, labels: &Labels) -> Counter {
    let Metrics { registry, counters, .. } = &mut *metrics();
    counters.entry(name).or_insert_with(|| registered(registry, name, help)).get_or_create_owned(labels)
}

pub fn gauge(name: &'static str, help: &str, labels: &Labels) -> Gauge {
    let Metrics { registry, gauges, .. } = &mut *metrics();
    gauges.entry(name).or_insert_with(|| registered(registry, name, help)).get_or_create_owned(labels)
}

/// Drops the gauges with these labels, which would otherwise go on showing their last value.
pub fn forget_gauges(labels: &Labels) {
    for family in metrics().gauges.values() {
        family.remove(labels);
    }
}

fn registered<M: prometheus_client::registry::Metric + Clone + Default>(
    to: &mut Registry,
    name: &str,
    help: &str,
) -> M {
    let family = M::default();
    to.register(name, help, family.clone());
    family
}

pub(crate) fn render() -> String {
    let mut text = String::new();
    prometheus_client::encoding::text::encode(&mut text, &metrics().registry).expect("a String takes any write");
    text
}
