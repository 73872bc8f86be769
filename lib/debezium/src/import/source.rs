//! The connection, and what is captured.

use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
use serde_json::{Value, json};

use super::settings::Settings;

const CAPTURE_MODES: &[&str] = &[
    "change_streams_update_full",
    "change_streams",
    "change_streams_with_pre_image",
    "change_streams_update_full_with_pre_image",
];

/// None if the settings name no server.
pub fn source(settings: &mut Settings) -> Option<Value> {
    let mut source = json!({"uri": uri(settings)?});
    let mode = settings.choice("capture.mode", CAPTURE_MODES);
    let full_update = settings.choice("capture.mode.full.update.type", &["lookup", "post_image"]);
    if !mode.contains("update_full") {
        source["documents"] = json!("none");
    } else if full_update == "post_image" {
        source["documents"] = json!("exact");
    } else {
        settings
            .notes
            .differs("An update's `after` shows what the update wrote, even if the field has changed again since.");
    }
    if mode.ends_with("pre_image") {
        source["before"] = json!(true);
    }
    Some(source)
}

pub fn ops_and_backfill(settings: &mut Settings) -> (Vec<&'static str>, bool) {
    let mode = settings.choice("snapshot.mode", &["initial", "no_data", "never", "initial_only", "when_needed"]);
    let mut ops = vec!["insert", "update", "replace", "delete", "read"];
    for skipped in settings.list("skipped.operations") {
        let names: &[&str] = match skipped.as_str() {
            "c" => &["insert"],
            "u" => &["update", "replace"],
            "d" => &["delete"],
            "t" | "none" => &[],
            _ => {
                settings.notes.undecided("skipped.operations: only `c`, `u`, `d`, `t` and `none` are known");
                &[]
            }
        };
        ops.retain(|op| !names.contains(op));
    }
    match mode {
        "initial_only" => ops = vec!["read"],
        "when_needed" => settings.notes.undecided(
            "snapshot.mode: if the oplog runs out, Opgate stops and says so; `opgate seek` and `opgate backfill` then \
             do what `when_needed` did",
        ),
        _ => {}
    }
    (ops, !matches!(mode, "no_data" | "never"))
}

fn uri(settings: &mut Settings) -> Option<String> {
    let hosts = settings.text("mongodb.hosts").map(|hosts| match hosts.split_once('/') {
        Some((set, members)) => format!("mongodb://{members}/?replicaSet={set}"),
        None => format!("mongodb://{hosts}"),
    });
    let mut uri = settings.text("mongodb.connection.string").or(hosts)?;
    let mut options = Vec::new();
    let (login, database) = (login(settings), settings.text("mongodb.authsource"));
    if login.is_some() {
        options.push(("authSource", database.unwrap_or_else(|| "admin".to_owned())));
    }
    if settings.flag("mongodb.ssl.enabled", false) {
        options.push(("tls", "true".to_owned()));
    }
    let Some((scheme, rest)) = uri.split_once("://") else {
        if !options.is_empty() {
            settings.notes.undecided("the connection string is a variable; put the user, the password and TLS into it");
        }
        return Some(uri);
    };
    // As in Debezium, what the connection string says comes first.
    let has_login = rest.split(['/', '?']).next().is_some_and(|authority| authority.contains('@'));
    if has_login {
        options.retain(|(name, _)| *name != "authSource");
    } else if let Some(login) = login {
        uri = format!("{scheme}://{login}@{rest}");
    }
    for (name, value) in options {
        let given = uri.to_lowercase().replace("ssl=", "tls=");
        if given.contains(&format!("{}=", name.to_lowercase())) {
            continue;
        }
        let has_path = uri.matches('/').count() > 2;
        let separator = if uri.contains('?') {
            "&"
        } else if has_path {
            "?"
        } else {
            "/?"
        };
        uri += &format!("{separator}{name}={value}");
    }
    Some(uri)
}

fn login(settings: &mut Settings) -> Option<String> {
    let mut encoded = |key: &str| {
        let value = settings.take(key)?;
        if value.contains("${") {
            settings.notes.differs(&format!("`{key}` is now part of a URI, so percent-encode its variable's value."));
        }
        Some(settings.with_variables(key, &value, |text| utf8_percent_encode(text, NON_ALPHANUMERIC).to_string()))
    };
    let user = encoded("mongodb.user")?;
    Some(match encoded("mongodb.password") {
        Some(password) => format!("{user}:{password}"),
        None => user,
    })
}
