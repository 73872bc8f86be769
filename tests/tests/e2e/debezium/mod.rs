//! `format: debezium` against the real connector, and moving from it to Opgate.

mod import;
mod oracle;
mod switch;
mod workload;

use std::sync::LazyLock;

use regex::Regex;

/// The value without the connector's version and clock. A snapshot's `source` has its clock too.
fn comparable(value: &str) -> String {
    static OWN: LazyLock<Regex> =
        LazyLock::new(|| Regex::new(r#""source":\{"version":"[^"]*"|"ts_ms":\d+,"transaction""#).unwrap());
    static TIMES: LazyLock<Regex> = LazyLock::new(|| Regex::new(r#""ts_[mun]s":\d+"#).unwrap());
    let value = OWN.replace_all(value, "…");
    if value.contains(r#""op":"r""#) { TIMES.replace_all(&value, "…").into() } else { value.into() }
}
