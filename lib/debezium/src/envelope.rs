//! The change event's envelope, and its schema.

use opgate_event::{Doc, Event, Op, Payload, Value};

use crate::{
    embedded::{self, Dialect},
    java::Append,
};

/// Up to its name, which is the last field.
pub const SCHEMA: &str = concat!(
    r#"{"type":"struct","fields":["#,
    r#"{"type":"string","optional":true,"name":"io.debezium.data.Json","version":1,"field":"before"},"#,
    r#"{"type":"string","optional":true,"name":"io.debezium.data.Json","version":1,"field":"after"},"#,
    r#"{"type":"struct","fields":["#,
    r#"{"type":"array","items":{"type":"string","optional":false},"optional":true,"field":"removedFields"},"#,
    r#"{"type":"string","optional":true,"name":"io.debezium.data.Json","version":1,"field":"updatedFields"},"#,
    r#"{"type":"array","items":{"type":"struct","fields":["#,
    r#"{"type":"string","optional":false,"field":"field"},{"type":"int32","optional":false,"field":"size"}],"#,
    r#""optional":false,"name":"io.debezium.connector.mongodb.changestream.truncatedarray","version":1},"#,
    r#""optional":true,"field":"truncatedArrays"}],"optional":true,"#,
    r#""name":"io.debezium.connector.mongodb.changestream.updatedescription","version":1,"field":"updateDescription"},"#,
    r#"{"type":"struct","fields":["#,
    r#"{"type":"string","optional":false,"field":"version"},"#,
    r#"{"type":"string","optional":false,"field":"connector"},"#,
    r#"{"type":"string","optional":false,"field":"name"},"#,
    r#"{"type":"int64","optional":false,"field":"ts_ms"},"#,
    r#"{"type":"string","optional":true,"name":"io.debezium.data.Enum","version":1,"parameters":"#,
    r#"{"allowed":"true,first,first_in_data_collection,last_in_data_collection,last,false,incremental"},"#,
    r#""default":"false","field":"snapshot"},"#,
    r#"{"type":"string","optional":false,"field":"db"},"#,
    r#"{"type":"string","optional":true,"field":"sequence"},"#,
    r#"{"type":"int64","optional":true,"field":"ts_us"},"#,
    r#"{"type":"int64","optional":true,"field":"ts_ns"},"#,
    r#"{"type":"string","optional":false,"field":"collection"},"#,
    r#"{"type":"int32","optional":false,"field":"ord"},"#,
    r#"{"type":"string","optional":true,"field":"lsid"},"#,
    r#"{"type":"int64","optional":true,"field":"txnNumber"},"#,
    r#"{"type":"int64","optional":true,"field":"wallTime"}],"#,
    r#""optional":false,"name":"io.debezium.connector.mongo.Source","version":1,"field":"source"},"#,
    r#"{"type":"string","optional":true,"field":"op"},"#,
    r#"{"type":"int64","optional":true,"field":"ts_ms"},"#,
    r#"{"type":"struct","fields":["#,
    r#"{"type":"string","optional":false,"field":"id"},"#,
    r#"{"type":"int64","optional":false,"field":"total_order"},"#,
    r#"{"type":"int64","optional":false,"field":"data_collection_order"}],"#,
    r#""optional":true,"name":"event.block","version":1,"field":"transaction"}],"optional":false,"name":""#,
);

const SOURCE: &str =
    concat!(r#","source":{"version":"opgate-"#, env!("CARGO_PKG_VERSION"), r#"","connector":"mongodb","name":"#);

/// `now` is in epoch milliseconds.
pub fn write(out: &mut Vec<u8>, event: &Event, name: &str, now: i64) {
    embedded::write(out.raw("{\"before\":"), event.before.as_ref().map(Doc::value), Dialect::Document);
    embedded::write(out.raw(",\"after\":"), after(event), Dialect::Document);
    out.raw(",\"updateDescription\":");
    match &event.changes {
        Some(changes) => update_description(out, changes.value()),
        None => out.extend_from_slice(b"null"),
    }
    source(out, event, name);
    let op = match event.op {
        Op::Insert => "c",
        Op::Delete => "d",
        Op::Read => "r",
        _ => "u",
    };
    out.raw(",\"op\":\"").raw(op).raw("\",\"ts_ms\":").integer(now).raw(",\"transaction\":null}");
}

/// What a `transform` made, or else the document.
pub fn after(event: &Event) -> Option<Value<'_>> {
    let payload = event.payload.as_ref().map(Payload::get);
    payload.or(event.document.as_ref().map(Doc::value)).filter(|_| event.op != Op::Delete)
}

fn update_description(out: &mut Vec<u8>, changes: Value<'_>) {
    list(out.raw("{\"removedFields\":"), changes.get("removed"), |out, path| {
        out.string(path.string_bytes());
    });
    embedded::write(out.raw(",\"updatedFields\":"), changes.get("updated"), Dialect::Update);
    list(out.raw(",\"truncatedArrays\":"), changes.get("truncated"), |out, array| {
        out.raw("{\"field\":").string(array.get("field").map_or(&[], Value::string_bytes));
        out.raw(",\"size\":").integer(array.get("newSize").and_then(Value::as_i64).unwrap_or(0)).raw("}");
    });
    out.push(b'}');
}

/// An empty list is null.
fn list(out: &mut Vec<u8>, items: Option<Value<'_>>, write: impl Fn(&mut Vec<u8>, Value<'_>)) {
    let start = out.len();
    for item in items.into_iter().flat_map(Value::items) {
        out.push(if out.len() == start { b'[' } else { b',' });
        write(out, item);
    }
    out.raw(if out.len() == start { "null" } else { "]" });
}

fn source(out: &mut Vec<u8>, event: &Event, name: &str) {
    let (is_read, provenance) = (event.op == Op::Read, event.provenance());
    let known = |name: &str| provenance?.get(name);
    let snapshot = match is_read {
        true if known("last").is_some() => "last",
        true => "true",
        false => "false",
    };
    out.raw(SOURCE).string(name.as_bytes()).raw(",\"ts_ms\":").integer(event.time);
    out.raw(",\"snapshot\":\"").raw(snapshot).raw("\",\"db\":").string(event.namespace.db.as_bytes());
    out.raw(",\"sequence\":null,\"ts_us\":").integer(event.time.saturating_mul(1000));
    out.raw(",\"ts_ns\":").integer(event.time.saturating_mul(1_000_000));
    out.raw(",\"collection\":").string(event.namespace.collection.as_bytes());
    out.raw(",\"ord\":").integer(if is_read { -1 } else { (event.version as i32).into() });
    embedded::write(out.raw(",\"lsid\":"), known("lsid"), Dialect::Document);
    out.raw(",\"txnNumber\":").integer_or_null(known("txnNumber").and_then(Value::as_i64));
    out.raw(",\"wallTime\":").integer_or_null((!is_read).then_some(event.time)).raw("}");
}
