//! The sources. An Opgate source has one stream and one pipeline, so each monstache pipeline gets its own source.

use serde_json::{Map, Value, json};

use super::{
    routes::{Route, source_name},
    selection::Selection,
    settings::{Script, Settings, given, spelt},
    sink::without_nulls,
};

pub fn sources(selection: &Selection, routes: &[Route]) -> Map<String, Value> {
    let mut sources = Map::new();
    for pipeline in routes.iter().map(|route| route.treatment.pipeline.as_deref()) {
        sources.entry(source_name(pipeline)).or_insert_with(|| source(selection, pipeline));
    }
    if sources.is_empty() {
        sources.insert(source_name(None), source(selection, None));
    }
    sources
}

fn source(selection: &Selection, pipeline: Option<&str>) -> Value {
    let settings = selection.settings;
    let script = pipeline.and_then(|namespace| selection.pipeline(namespace));
    let field = |path: &str| spelt(given(path).unwrap_or("_id"));
    // A related document is read by the source of the route that indexes it.
    let own = selection.relations.iter().filter(|relate| {
        selection.pipeline(&relate.with_namespace).map(|pipeline| pipeline.namespace.as_str()) == pipeline
    });
    let relate = own.map(|relate| {
        without_nulls(json!({
            "from": spelt(&relate.namespace),
            "from_field": field(&relate.src_field),
            "to": spelt(&relate.with_namespace),
            "to_field": field(&relate.match_field),
            // A hex string and an ObjectId find each other anyway.
            "to_type": match relate.match_field_type.as_str() {
                "string" => Some("string"),
                "int" | "long" | "decimal" => Some("number"),
                _ => None,
            },
        }))
    });
    let oplog = selection.reads_oplog() && script.is_none() && settings.mongo_config_url.is_empty();
    without_nulls(json!({
        "uri": given(&settings.mongo_url).map_or("${MONSTACHE_MONGO_URL:-mongodb://localhost:27017}".to_owned(), spelt),
        "read": oplog.then_some("oplog"),
        "start": start(settings),
        "pipeline": script.map(|script| json!({"script": stages(selection, script)})),
        "relate": Some(relate.collect::<Vec<_>>()).filter(|relate| !relate.is_empty()),
    }))
}

fn start(settings: &Settings) -> Option<String> {
    if settings.replay || settings.resume_from_earliest_timestamp {
        return Some("earliest".to_owned());
    }
    let given = Some(settings.resume_from_timestamp).filter(|timestamp| *timestamp > 0)?;
    let seconds = if given > i64::from(i32::MAX) { given >> 32 } else { given };
    jiff::Timestamp::from_second(seconds).ok().map(|time| time.to_string())
}

/// monstache runs a pipeline only on the stream and the direct read with exactly its namespace, and passes it that
/// name. Opgate calls a source's script for every namespace, so the script is wrapped.
fn stages(selection: &Selection, pipeline: &Script) -> String {
    let name = pipeline.namespace.as_str();
    let listed = selection.settings.change_stream_namespaces.iter().any(|stream| stream == name);
    let on_stream = !selection.reads_oplog() && (name.is_empty() || listed);
    let call = |applies: bool, stream: bool| match applies {
        true => format!("original.exports({}, {stream})", json!(name)),
        false => "[]".to_owned(),
    };
    let (stream, read) = (call(on_stream, true), call(name.is_empty() || name.contains('.'), false));
    format!(
        "const original = {{}};\n(function (module) {{\n{}}})(original);\n\
         module.exports = (ns, changeStream) => changeStream ? {stream} : {read};\n",
        pipeline.script
    )
}
