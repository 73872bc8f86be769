//! A route's filters and scripts as steps that mean what they did in monstache, and what their text says of the index.

use std::collections::BTreeSet;

use opgate_script::Limits;
use serde_json::{Value, json};

use super::{
    settings::{Script, Settings},
    template::regex,
};

const META: &str = "_meta_monstache";

/// The global entry, and then the namespace's own. `namespace` is a collection, or the scope of a wildcard route.
pub fn of<'s>(scripts: &'s [Script], namespace: &str) -> Vec<&'s str> {
    let global = scripts.iter().filter(|script| script.namespace.is_empty());
    let own = scripts.iter().filter(|script| namespace.contains('.') && script.namespace == namespace);
    global.chain(own).map(|script| script.script.as_str()).collect()
}

pub fn steps(settings: &Settings, namespace: &str) -> Vec<Value> {
    let filters = of(&settings.filter, namespace).into_iter().map(filter);
    filters.chain(of(&settings.script, namespace).into_iter().map(map)).collect()
}

fn filter(source: &str) -> Value {
    let script = wrapped(source, "As in monstache, no result counts as false.", "  return Boolean(result);\n");
    if reads_update(source) {
        return json!({"filter": {"on_reject": "skip", "script": script}});
    }
    json!({"filter": {"script": script}})
}

fn map(source: &str) -> Value {
    let mut body =
        "  if (!result || typeof result !== 'object' || Array.isArray(result)) return Boolean(result);\n".to_owned();
    if source.contains(META) {
        body += &format!("  if (result.{META} && 'skip' in result.{META}) result.{META}.skip = true;\n");
    }
    let about = "As in monstache, no result drops the document, and a truthy one that is no object keeps it.";
    json!({"map": {"script": wrapped(source, about, &(body + "  return result;\n"))}})
}

/// The user's lines stay first, so that an error has the line number that it had in monstache.
fn wrapped(source: &str, about: &str, body: &str) -> String {
    format!(
        "{source}// {about}\n;module.exports = (original => function (...args) {{\n  \
         const result = original.apply(this, args);\n{body}}})(module.exports);\n"
    )
}

/// Whether a filter may judge the update and not the document: it uses a third parameter.
pub fn reads_update(source: &str) -> bool {
    let source = regex(r"(?s)/\*.*?\*/|(?m:^\s*//[^\n]*)").replace_all(source, "");
    let uses = |name: &str| {
        source.split(|c: char| !c.is_alphanumeric() && !"_$".contains(c)).filter(|word| *word == name).count()
    };
    let signature = regex(r"function\s*[\w$]*\s*\(\s*[\w$]+\s*,\s*[\w$]+\s*,\s*([\w$]+)");
    uses("arguments") > 0 || signature.captures_iter(&source).any(|found| uses(&found[1]) > 1)
}

pub fn has_meta(source: &str) -> bool {
    source.contains(META)
}

/// Whether a script may choose the id, which a delete can then get only from a record.
pub fn sets_id(source: &str) -> bool {
    let in_literal = r#"_meta_monstache["'\]]*\s*[:=]\s*\{[^}]*\bid["']?\s*:"#;
    let by_name = r#"(?i:meta)\w*["'\]]*(?:\.id|\[["']id["']\])\s*=[^=]|(?i:meta)\w*\s*=\s*\{[^}]*\bid["']?\s*:"#;
    has_meta(source) && regex(&format!("{in_literal}|{by_name}")).is_match(source)
}

/// The names or `prefix*` patterns of the indexes that a script chooses. None if its text does not show them all.
pub fn indexes(source: &str) -> Option<Vec<String>> {
    let choice = regex(r#"\bindex["'\]]*\s*[:=]\s*(?:["']([\w.-]+)["']\s*([+,;}\n])|[^=])"#);
    let pattern = |found: regex::Captures<'_>| {
        Some(found.get(1)?.as_str().to_lowercase() + if &found[2] == "+" { "*" } else { "" })
    };
    choice.captures_iter(source).filter(|_| has_meta(source)).map(pattern).collect()
}

/// What a script calls that the sandbox lacks: Underscore's rarer functions, and the methods of Go's dates.
pub fn lacking(source: &str) -> BTreeSet<String> {
    let exists =
        |name: &&str| opgate_script::Script::compile(&format!("module.exports = _.{name};"), Limits::default()).is_ok();
    let underscore = regex(r"(?:^|[^\w$.])_\s*(?:\.\s*(\w+)|\()");
    let names: BTreeSet<_> = underscore.captures_iter(source).map(|found| found.get(1).map(|it| it.as_str())).collect();
    let names = names.into_iter().filter(|name| name.filter(exists).is_none());
    let names =
        names.map(|name| name.map_or("Underscore's `_(…)`".to_owned(), |name| format!("Underscore's `_.{name}`")));
    let go = regex(r"(\w*)\.(Unix\w*|Format|Year|Month|Day|Weekday|Hour|Minute|Second|UTC|Local|Hex)\s*\(");
    let methods = go.captures_iter(source).filter(|found| &found[1] != "Date");
    names.chain(methods.map(|found| format!("Go's method `{}`", &found[2]))).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_third_parameter_that_is_used_reads_the_update() {
        assert!(reads_update("module.exports = function(d, ns, u) { return !u.updatedFields }"));
        assert!(!reads_update("module.exports = function(d, ns, u) {\n// u is unused\nreturn d.url }"));
    }

    #[test]
    fn indexes_are_known_only_from_literal_text() {
        let check = |meta: &str| indexes(&format!("doc._meta_monstache = {meta};")).map(|found| found.join(","));
        assert_eq!(check("{routing: doc.a}").as_deref(), Some(""));
        assert_eq!(check("a ? {index: 'A'} : {'index': \"b-\" + doc.b}").as_deref(), Some("a,b-*"));
        assert_eq!(check("{index: doc.kind + '-x'}"), None);
    }
}
