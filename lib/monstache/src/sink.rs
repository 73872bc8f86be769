//! The `elastic` sink of a route.

use serde_json::{Value, json};

use super::{
    scripts,
    selection::passes,
    settings::{DeleteStrategy, Settings, given, spelt},
    template::VARIABLE,
};

/// `namespace` is a collection, or the scope of a wildcard route. Without `follows`, the route only backfills.
pub fn elastic(settings: &Settings, namespace: &str, follows: bool) -> Value {
    let text = |value: &str| given(value).map(spelt);
    let url = match &settings.elasticsearch_urls[..] {
        [] => json!("${MONSTACHE_ES_URLS:-http://localhost:9200}"),
        urls => one_or_list(urls),
    };
    let mapping = settings.mapping.iter().rfind(|mapping| mapping.namespace == namespace);
    let scripts = scripts::of(&settings.script, namespace);
    let needs_records = settings.index_as_update || scripts.iter().any(|script| scripts::sets_id(script));
    let deletes = match settings.delete_strategy {
        DeleteStrategy::Stateless if follows && needs_records => "stateful",
        DeleteStrategy::Stateless if follows => "stateless",
        DeleteStrategy::Stateful if follows => "stateful",
        _ => "ignore",
    };
    let is_scripted = scripts.iter().any(|script| scripts::has_meta(script))
        || scripts::of(&settings.filter, namespace).into_iter().any(scripts::reads_update);
    let searches = deletes != "ignore" && (is_scripted || is_routed(settings, namespace));
    let own_index = mapping.and_then(|mapping| given(&mapping.index)).unwrap_or(namespace);
    let pattern =
        text(&settings.delete_index_pattern).filter(|pattern| pattern != "*" && is_routed(settings, namespace));
    let pattern = pattern.or_else(|| written_indexes(own_index, &scripts).filter(|_| namespace.contains('.')));
    let drops = follows && deletes_on_drop(settings, namespace);
    let patches = settings.enable_patches && settings.patch_namespaces.iter().any(|patched| patched == namespace);
    let auth = settings.aws_connect.as_ref().and_then(|aws| aws.auth());
    let api_key = text(&settings.elasticsearch_api_key).filter(|_| auth.is_none());
    let user = text(&settings.elasticsearch_user).filter(|_| api_key.is_none() && auth.is_none());
    let tls = without_nulls(json!({
        "ca_file": text(&settings.elasticsearch_pem_file),
        "cert_file": text(&settings.elasticsearch_pki_auth.cert_file),
        "key_file": text(&settings.elasticsearch_pki_auth.key_file),
        "verify": settings.elasticsearch_validate_pem_file.filter(|verifies| !verifies),
    }));
    without_nulls(json!({
        "url": url,
        "index": mapping.and_then(|mapping| text(&mapping.index)),
        "pipeline": mapping.and_then(|mapping| text(&mapping.pipeline)),
        "write": settings.index_as_update.then_some("update"),
        "deletes": deletes,
        "max_sweep": (deletes != "ignore").then_some("25%"),
        "delete_index_pattern": pattern.filter(|_| searches),
        "delete_protection": (searches && settings.disable_delete_protection).then_some(false),
        "on_drop": if drops { "delete" } else { "keep" },
        "on_rename": drops.then_some("keep"),
        "patches": patches.then(|| json!({"attribute": text(&settings.merge_patch_attribute).unwrap_or("json-merge-patches".to_owned())})),
        "user": user,
        "password": user.as_ref().and_then(|_| text(&settings.elasticsearch_password)),
        "api_key": api_key,
        "auth": auth,
        "timeout": Some(settings.elasticsearch_client_timeout).filter(|seconds| *seconds > 0).map(|seconds| format!("{seconds}s")),
        "tls": Some(tls).filter(|tls| *tls != json!({})),
    }))
}

/// A pattern for the indexes that the route writes. Without one, a delete counts only those that the sink has claimed.
fn written_indexes(own: &str, scripts: &[&str]) -> Option<String> {
    let chosen: Option<Vec<_>> = scripts.iter().map(|script| scripts::indexes(script)).collect();
    let mut patterns = [vec![own.to_lowercase()], chosen?.concat()].concat();
    patterns.dedup();
    (!own.contains(VARIABLE)).then(|| spelt(&patterns.join(",")))
}

/// Whether monstache has to search for a document to delete it.
fn is_routed(settings: &Settings, namespace: &str) -> bool {
    let by_script = settings.script.iter().filter(|script| script.routing).map(|script| &script.namespace);
    by_script.chain(&settings.routing_namespaces).any(|routed| routed.is_empty() || routed == namespace)
}

/// If Opgate's `on_drop` cannot express monstache's four drop settings, the index is kept.
fn deletes_on_drop(settings: &Settings, namespace: &str) -> bool {
    let (include, exclude) = (&settings.namespace_drop_regex, &settings.namespace_drop_exclude_regex);
    let selected = match namespace.contains('.') {
        true => passes(include, exclude, namespace),
        false => include.is_empty() && exclude.is_empty(),
    };
    selected && settings.dropped_collections.unwrap_or(true)
}

pub fn one_or_list(values: &[String]) -> Value {
    match values {
        [one] => spelt(one).into(),
        several => several.iter().map(|value| spelt(value)).collect(),
    }
}

pub fn without_nulls(mut object: Value) -> Value {
    if let Some(fields) = object.as_object_mut() {
        fields.retain(|_, value| !value.is_null());
    }
    object
}
