//! Reads a route's `match`.

use opgate_event::{Op, Query};

use super::{Field, Fields, literal::Variables};
use crate::{Matcher, Pattern, grammar::route::OPS};

pub fn ops(fields: &Fields) -> Option<Vec<Op>> {
    let named = fields.several("ops", |item| item.choice(OPS).map(|position| OPS[position]))?;
    Some(Op::public().filter(|op| named.contains(&"all") || named.contains(&op.name())).collect())
}

pub fn matcher(fields: &Fields, ops: Option<Vec<Op>>) -> Option<Matcher> {
    let namespaces = match fields.has("namespace") || fields.has("namespace_regex") {
        true => fields.several("namespace", Field::namespace),
        false => fields.lacks("namespace", "namespace_regex"),
    };
    let namespace_regex = fields.optional("namespace_regex", pattern);
    let exclude_regex = fields.optional("exclude_regex", pattern);
    let query = fields.optional("query", query);
    let ids = fields.several("ids", |item| item.bson(Variables::Resolved));
    let follow = fields.read("follow", Field::flag);
    let changed = fields.several("changed", Field::path);
    let script = fields.optional_script();
    Some(Matcher {
        namespaces: namespaces?,
        namespace_regex: namespace_regex?,
        exclude_regex: exclude_regex?,
        added: Vec::new(),
        ops: ops?,
        query: query?,
        ids: ids?,
        follow: follow?,
        changed: changed?,
        script: script?,
    })
}

fn pattern(field: &Field) -> Option<Pattern> {
    Pattern::new(&field.string()?).map_or_else(
        |error| {
            // The lines above the last repeat the pattern, with its variables resolved.
            let error = error.to_string();
            let cause = error.lines().last().unwrap_or_default().trim_start_matches("error: ");
            let help = r"write it in single quotes, as in '^shop\.orders_\d+$'; there is no look-around";
            field.fail(format!("`{}` is not a valid regular expression: {cause}", field.key), help)
        },
        Some,
    )
}

fn query(field: &Field) -> Option<Query> {
    let help = "write a MongoDB query such as `{total: {$gt: 100}}`; `script` can do what a query cannot";
    let compiled = Query::from_document(&field.document(Variables::Resolved)?);
    compiled.map_or_else(|error| field.fail(format!("invalid `query`: {error}"), help), Some)
}
