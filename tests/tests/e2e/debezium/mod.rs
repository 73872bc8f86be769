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
    // They follow the documents, which are too long to search in a debug build.
    let split = (value.len().saturating_sub(1000)..).find(|at| value.is_char_boundary(*at)).unwrap();
    let end = OWN.replace_all(&value[split..], "…");
    let end = if end.contains(r#""op":"r""#) { TIMES.replace_all(&end, "…").into_owned() } else { end.into_owned() };
    value[..split].to_owned() + &end
}
