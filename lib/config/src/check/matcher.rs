//! Reads a route's `match`.

use opgate_event::{Op, Transition};

use super::{Field, Fields, query::Scope};
use crate::{Matcher, Pattern, grammar::route::OPS};

pub fn ops(fields: &Fields) -> Option<Vec<Op>> {
    let named = fields.several("ops", |item| item.choice(OPS).map(|position| OPS[position]))?;
    Some(Op::public().filter(|op| named.contains(&"all") || named.contains(&op.name())).collect())
}

pub fn matcher(fields: &Fields, route: &str, ops: Option<Vec<Op>>) -> Option<Matcher> {
    let namespaces = match fields.has("namespace") || fields.has("namespace_regex") {
        true => fields.several("namespace", Field::namespace),
        false => fields.lacks("namespace", "namespace_regex"),
    };
    let namespace_regex = fields.optional("namespace_regex", pattern);
    let exclude_regex = fields.optional("exclude_regex", pattern);
    let query = fields.optional("query", |field| field.query(Scope::Route(route)));
    let ids = fields.several("ids", |item| item.id(route));
    let follow = fields.read("follow", Field::flag);
    let when = fields.several("when", |item| item.choice(&Transition::NAMES).map(|at| Transition::PUBLIC[at]));
    if let Some(when) = fields.given("when").filter(|_| follow == Some(true)) {
        let help = "remove `follow`: with `leave`, the route also gets the change or the delete that ends a match";
        when.report("`when` cannot be given together with `follow`", help);
    }
    let when = when.map(|named| Transition::PUBLIC.into_iter().filter(|it| named.contains(it)).collect());
    let changed = fields.several("changed", |item| item.changed_path(route));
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
        when: when?,
        changed: changed?,
        script: script?,
    })
}

pub(crate) fn pattern(field: &Field) -> Option<Pattern> {
    field.lint_pattern();
    Pattern::new(&field.string()?).map_or_else(
        |error| {
            // Show only the error's last line: the others repeat the pattern, with its variables resolved.
            let error = error.to_string();
            let cause = error.lines().last().unwrap_or_default().trim_start_matches("error: ");
            let help = r"write it in single quotes, as in '^shop\.orders_\d+$'; there is no look-around";
            field.fail(format!("`{}` is not a valid regular expression: {cause}", field.key), help)
        },
        Some,
    )
}
