//! The `kafka` sink: its topic, the form of its records, and its producer.

use regex::Regex;
use serde_json::{Value, json};

use super::{
    settings::{Settings, escaped},
    transforms::{Outbox, Transform},
};

const PRODUCER: &str = "producer.override.";

#[derive(Clone, Copy, PartialEq)]
enum Converter {
    /// The file names none, so the worker's is used, whatever the options beside it say.
    Workers,
    Json {
        schemas: bool,
    },
    String,
    Other,
}

pub fn kafka(settings: &mut Settings, prefix: &str, transform: Transform) -> Value {
    let brokers = settings.text(&format!("{PRODUCER}bootstrap.servers")).unwrap_or_else(|| {
        settings.notes.differs(
            "The brokers are in the worker's config. Set KAFKA_BROKERS, and add `tls` and `sasl` if the worker has them.",
        );
        "${KAFKA_BROKERS}".to_owned()
    });
    let mut sink = json!({"brokers": brokers});
    let converters = ["key.converter", "value.converter"].map(|key| converter(settings, key));
    let tombstones = settings.flag("tombstones.on.delete", true);
    if let Transform::Outbox(outbox) = transform {
        check_outbox(settings, &outbox, converters);
        outbox.templates.into_iter().for_each(|(name, template)| sink[name] = template);
    } else {
        sink["topic"] = json!(format!("{prefix}.{{db}}.{{collection}}"));
        sink["format"] = json!("debezium");
        sink["schemas"] = json!(has_schemas(settings, converters));
        if matches!(transform, Transform::Flatten { .. }) {
            sink["flatten"] = json!(true);
        } else if !tombstones {
            sink["tombstones"] = json!(false);
        }
    }
    producer(settings, &mut sink);
    sink
}

fn converter(settings: &mut Settings, key: &str) -> Converter {
    let schemas = settings.flag(&format!("{key}.schemas.enable"), true);
    let converter =
        match settings.take(key).as_deref().map(|class| class.trim_start_matches("org.apache.kafka.connect.")) {
            None => Converter::Workers,
            Some("json.JsonConverter" | "JsonConverter") => Converter::Json { schemas },
            Some("storage.StringConverter" | "StringConverter") => Converter::String,
            Some(_) => Converter::Other,
        };
    if converter == Converter::Other {
        settings.remaining.retain(|option, _| !option.starts_with(key));
    }
    converter
}

fn has_schemas(settings: &mut Settings, converters: [Converter; 2]) -> bool {
    let decision = match converters {
        [Converter::Json { schemas }, value] if value == (Converter::Json { schemas }) => return schemas,
        [_, Converter::Workers] => {
            "value.converter: the worker chose it, so look at a record; keep `schemas: true` if it begins with {\"schema\""
        }
        [_, Converter::String | Converter::Other] => "value.converter: Opgate writes only what the JSON converter does",
        [Converter::Workers, _] => {
            "key.converter: the worker chose it, so look at a record; unless its key is JSON with the same `schemas` as \
             its value, keys will change and move to other partitions"
        }
        [_, Converter::Json { .. }] => {
            "key.converter: keys will be JSON with the same `schemas` as values, so they will change and move to other \
             partitions"
        }
    };
    settings.notes.undecided(decision);
    converters[1] != Converter::Json { schemas: false }
}

fn check_outbox(settings: &mut Settings, outbox: &Outbox, [key, value]: [Converter; 2]) {
    let is_bare = value == if outbox.expands_json { Converter::Json { schemas: false } } else { Converter::String };
    for (applies, decision) in [
        (
            key != Converter::String,
            "key.converter: keys will be plain text, as from StringConverter; others move to another partition",
        ),
        (!is_bare, "value.converter: the value will be the payload as it is, with no quotes or schema around it"),
    ] {
        if applies {
            settings.notes.undecided(decision);
        }
    }
}

fn producer(settings: &mut Settings, sink: &mut Value) {
    let key = |name: &str| format!("{PRODUCER}{name}");
    if settings.remaining.contains_key(&key("compression.type")) {
        sink["compression"] =
            json!(settings.choice(&key("compression.type"), &["none", "gzip", "snappy", "lz4", "zstd"]));
    }
    if let Some(size) = settings.text(&key("max.request.size")) {
        sink["max_record_size"] = json!(format!("{size}B"));
    }
    let protocol = settings.choice(&key("security.protocol"), &["plaintext", "ssl", "sasl_plaintext", "sasl_ssl"]);
    if protocol.ends_with("ssl") {
        sink["tls"] = json!({});
    }
    if protocol.starts_with("sasl") {
        let mechanism = settings.choice(&key("sasl.mechanism"), &["plain", "scram-sha-256", "scram-sha-512"]);
        let jaas = settings.take(&key("sasl.jaas.config")).unwrap_or_default();
        let [username, password] = ["username", "password"].map(|name| match jaas_option(&jaas, name) {
            Some(value) => settings.with_variables(&key("sasl.jaas.config"), &value, escaped),
            None => format!("${{KAFKA_{}}}", name.to_uppercase()),
        });
        sink["sasl"] = json!({"mechanism": mechanism, "username": username, "password": password});
    }
}

fn jaas_option(jaas: &str, name: &str) -> Option<String> {
    let pattern = Regex::new(&format!(r#"\b{name}\s*=\s*(?:"((?:[^"\\]|\\.)*)"|'([^']*)')"#)).ok()?;
    let (_, [value]) = pattern.captures(jaas)?.extract();
    Some(Regex::new(r"\\(.)").ok()?.replace_all(value, "$1").into_owned())
}
