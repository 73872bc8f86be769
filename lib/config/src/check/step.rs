//! Reads a route's steps.

use super::{Field, Fields, literal::Variables, request, source};
use crate::{CallOnce, EnvString, Lookup, Plugin, Step, grammar::route as grammar};

pub fn step(item: &Field) -> Option<Step> {
    let (options, _) = item.kind(&grammar::STEP)?;
    let scripted = |section| {
        let fields = options.section(section)?;
        let namespaces = fields.several("namespace", Field::namespace);
        fields.script().zip(namespaces)
    };
    match options.key.as_str() {
        "transform" => {
            let fields = options.section(&grammar::TRANSFORM)?;
            let ignore_null = fields.read("ignore_null", Field::flag);
            Some(Step::Transform { script: fields.script()?, ignore_null: ignore_null? })
        }
        "map" => scripted(&grammar::MAP).map(|(script, namespaces)| Step::Map { script, namespaces }),
        "filter" => scripted(&grammar::FILTER).map(|(script, namespaces)| Step::Filter { script, namespaces }),
        "full_document" => options.section(&grammar::FULL_DOCUMENT).map(|_| Step::FullDocument),
        "lookup" => lookup(&options.section(&grammar::LOOKUP)?).map(Step::Lookup),
        "call_once" => call_once(&options.section(&grammar::CALL_ONCE)?).map(Step::CallOnce),
        "plugin" => plugin(&options.section(&grammar::PLUGIN)?).map(Step::Plugin),
        other => unreachable!("the grammar has a step `{other}` that nothing reads"),
    }
}

fn lookup(fields: &Fields) -> Option<Lookup> {
    let from = fields.read("from", |field| match field.string()? {
        name if name.contains('.') => source::collection(field).map(|from| (Some(from.db), from.collection)),
        name if name.contains(['$', '\0']) => field.invalid("a valid collection", "write its name, or `db.collection`"),
        name => Some((None, name)),
    });
    let [local_field, foreign_field, into] =
        ["local_field", "foreign_field", "as"].map(|key| fields.read(key, Field::path));
    let many = fields.read("many", Field::flag);
    let (db, collection) = from?;
    Some(Lookup { db, collection, local_field: local_field?, foreign_field: foreign_field?, into: into?, many: many? })
}

fn call_once(fields: &Fields) -> Option<CallOnce> {
    let url = fields.read("url", request::url);
    let method = fields.read("method", request::method);
    let is_json = fields.given("body").is_some_and(|body| body.node.text().is_none());
    let body = fields.optional("body", |body| match is_json {
        true => body.usable(EnvString::new(body.json(Variables::Kept)?.to_string())),
        false => body.text(),
    });
    let content_type =
        fields.optional("content_type", |field| request::header_value(field).and_then(|_| field.string()));
    let (headers, tls) = (request::headers(fields), request::tls(fields));
    let content_type = content_type?.or_else(|| is_json.then(|| "application/json".to_owned()));
    Some(CallOnce { url: url?, method: method?, content_type, body: body?, headers: headers?, tls: tls? })
}

fn plugin(fields: &Fields) -> Option<Plugin> {
    let (url, timeout) = (fields.read("url", request::url), fields.read("timeout", Field::duration));
    Some(Plugin { tls: request::tls(fields)?, url: url?, timeout: timeout? })
}
