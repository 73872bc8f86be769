//! Hints about the keys of a query, and about the paths of `changed`.

use opgate_event::Op;

use super::hint::{Hint, Scope, is_operators};
use crate::{
    characters::{is_blank, pasted, quoted, shown},
    shell,
    tree::Node,
};

/// The prefixes of a document's fields in MongoDB's change event, and in Opgate's event.
const DOCUMENT: [&str; 5] =
    ["fullDocument.", "changeEvent.fullDocument.", "document.", "event.document.", "e.document."];
const CHANGES: [&str; 3] = ["updateDescription.updatedFields.", "updatedFields.", "changes.updated."];
const CHANGE_EVENT_FIELDS: [&str; 19] = [
    "_id",
    "operationType",
    "fullDocument",
    "fullDocumentBeforeChange",
    "updateDescription",
    "documentKey",
    "ns",
    "nsType",
    "to",
    "clusterTime",
    "commitTimestamp",
    "wallTime",
    "txnNumber",
    "lsid",
    "collectionUUID",
    "operationDescription",
    "stateBeforeChange",
    "splitEvent",
    "reshardingUUID",
];
const OPERATORS: [&str; 11] = ["eq", "ne", "gt", "gte", "lt", "lte", "in", "nin", "exists", "regex", "elemMatch"];

/// Stray characters in any key.
pub fn of_key(key: &Node) -> Option<Hint> {
    let name = key.text()?;
    if let Some((what, cleaned)) = pasted(name, key.is_plain()) {
        return Some(Hint::new(format!("`{}` has {what}", shown(name)), format!("write `{}`", shown(&cleaned))));
    }
    if let Some(operator) = name.strip_prefix('\\').filter(|rest| rest.starts_with('$')) {
        let message = format!("`{}` is read as a field's name, because of its backslash", shown(name));
        return Some(Hint::new(message, format!("write `{}`", shown(operator))));
    }
    is_comment(name).then(|| comment(name))
}

fn is_comment(name: &str) -> bool {
    name.starts_with("//") || name.starts_with("/*")
}

fn comment(name: &str) -> Hint {
    Hint::new(format!("`{}` is read as a field's name", shown(name)), "in YAML, begin a comment with `#`")
}

/// The hint for a key with no value, which the query reads as null. `source` is the file from the key on.
pub fn without_value(key: &Node, source: Option<&str>) -> Hint {
    let text = key.text().unwrap_or_default();
    if is_comment(text) {
        return comment(text);
    }
    let Some((name, value)) = text.split_once([':', '=', '：']).filter(|(_, value)| !value.is_empty()) else {
        let after = source.and_then(|source| source.strip_prefix(text)?.strip_prefix(':'));
        let comment = after.map(|after| after.trim_start_matches(' ')).filter(|after| after.starts_with('#'));
        let name = shown(text);
        return match comment.and_then(|comment| comment.split_whitespace().next()).filter(|word| word.len() > 1) {
            Some(word) => Hint::new(
                format!("`{name}` has no value, because ` #` begins a comment"),
                format!("write `{name}: {}`", quoted(word)),
            ),
            None => Hint::new(
                format!("`{name}` has no value, so it asks for null"),
                format!("write `{name}: null` or `{name}: {{$exists: true}}`, or quote a value that holds a comma"),
            ),
        };
    };
    let name = pasted(name, true).map_or_else(|| name.to_owned(), |(_, cleaned)| cleaned);
    let value = value.trim_start_matches('=').trim_matches(is_blank);
    let parsed = shell::leading_value(value, key).ok().filter(|(_, taken)| taken.len() == value.len());
    let value = parsed.map_or_else(|| quoted(value), |(node, _)| shell::spelling(&node));
    let fixed = match name.trim().split_at_checked(name.trim().len().saturating_sub(1)) {
        Some((name, "!")) => format!("{}: {{$ne: {value}}}", shown(name.trim())),
        Some((name, ">")) => format!("{}: {{$gte: {value}}}", shown(name.trim())),
        Some((name, "<")) => format!("{}: {{$lte: {value}}}", shown(name.trim())),
        _ => format!("{}: {value}", shown(name.trim())),
    };
    let message =
        format!("`{}` is read as one name, because YAML needs a colon and a plain space after a key", shown(text));
    Hint::new(message, format!("write `{fixed}`"))
}

/// A path that is written as in JavaScript, in an update or in an export.
pub fn of_path(path: &str) -> Option<Hint> {
    let is_step = |part: &&str| !matches!(*part, "" | "*" | "$" | "$oid" | "$date") && !part.starts_with("$number");
    let parts = path.trim().split(['.', '[', ']']).map(|part| part.trim_end_matches('?'));
    let dotted = parts.filter(is_step).collect::<Vec<_>>().join(".");
    let message = format!("`{}` is not a path as MongoDB's queries write one", shown(path));
    (dotted != path && !dotted.is_empty()).then(|| Hint::guess(message, format!("write `{}`", shown(&dotted))))
}

/// `or: […]` without its `$`.
pub fn of_logic(name: &str, value: &Node) -> Option<Hint> {
    let operator = name.to_lowercase();
    let has_branches = value.items().first().is_some_and(|item| !item.entries().is_empty());
    (has_branches && ["and", "or", "nor"].contains(&&*operator))
        .then(|| Hint::guess(format!("`{name}` is read as a field's name"), format!("write `${operator}`")))
}

/// A mapping that is compared as a whole, though it looks like conditions.
pub fn of_subdocument(path: &str, node: &Node) -> Option<Hint> {
    let message = format!("`{}` is compared with this whole subdocument, in which no operator works", shown(path));
    node.entries().iter().find_map(|(key, value)| {
        let (name, spelt) = (key.text()?, shell::spelling(value));
        if is_operators(value) {
            Some(Hint::new(&message, format!("write `{}: {spelt}`", quoted(&format!("{path}.{name}")))))
        } else if node.entries().iter().all(|(key, _)| OPERATORS.contains(&key.text().unwrap_or_default())) {
            Some(Hint::guess(
                format!("`{name}` is read as a field of `{}`", shown(path)),
                format!("write `${name}: {spelt}`"),
            ))
        } else {
            None
        }
    })
}

/// The hint for an event's field in a query on the document, or a document's field in a query on the event.
pub fn of_event_field(path: &str, value: &Node, scope: Scope) -> Option<Hint> {
    let (name, root) = (shown(path), path.split('.').next()?);
    match scope {
        Scope::Stage => None,
        Scope::ChangeStream => (!CHANGE_EVENT_FIELDS.contains(&root)).then(|| {
            let message = format!("`{name}` is not a field of the change event, which is what a `stream` stage sees");
            Hint::new(message, format!("write `fullDocument.{name}`, or select with a route's `query`"))
        }),
        Scope::Route(_) | Scope::Tail => {
            let help = in_place_of_event_field(path, value, scope == Scope::Tail)?;
            Some(Hint::guess(format!("`{name}` is a field of the event, but a query sees only the document"), help))
        }
    }
}

fn in_place_of_event_field(path: &str, value: &Node, in_tail: bool) -> Option<String> {
    let first_key = value.entries().first().and_then(|(key, _)| key.text()).filter(|key| !key.starts_with('$'));
    // `fullDocument: {status: …}` is read as `fullDocument.status`.
    let path = shown(&first_key.map_or_else(|| path.to_owned(), |key| format!("{path}.{key}")));
    let after = |prefixes: &[&str]| prefixes.iter().find_map(|prefix| path.strip_prefix(prefix));
    if let Some(field) = after(&DOCUMENT).or(after(&["documentKey."])).or((path == "key._id").then_some("_id")) {
        return Some(format!("write `{field}`"));
    }
    if let Some(field) = after(&CHANGES) {
        let changed = if in_tail { String::new() } else { format!(", and add `changed: [{field}]` beside `query`") };
        return Some(format!("write `{field}`{changed}"));
    }
    Some(match (path.split('.').next()?, in_tail) {
        ("operationType" | "op", _) => match ops(value)? {
            ops if in_tail => format!("remove it, and give `--ops {}`", ops.join(",")),
            ops => format!("remove it, and write `ops: [{}]` beside `query`", ops.join(", ")),
        },
        ("ns", true) if path == "ns.db" || path == "ns.coll" => "remove it, and tail `db.collection`".to_owned(),
        ("ns", false) if path == "ns.db" || path == "ns.coll" => {
            "remove it, and write `namespace: db.collection`".to_owned()
        }
        ("fullDocument" | "documentKey", _) => "name the document's own fields, as in `{status: paid}`".to_owned(),
        ("updateDescription" | "fullDocumentBeforeChange", true) => "remove it, or use a route's `script`".to_owned(),
        ("updateDescription", false) => "remove it, and list the fields in `changed: […]` beside `query`".to_owned(),
        ("fullDocumentBeforeChange", false) => {
            let field = after(&["fullDocumentBeforeChange."]).unwrap_or("status");
            format!("give the source `before: true`, and write `script: \"e => e.before?.{field} == …\"`")
        }
        _ => return None,
    })
}

/// The ops that a condition on `operationType` allows. None if a value is not an op: the field may be the user's own.
fn ops(condition: &Node) -> Option<Vec<&'static str>> {
    let (operator, operand) =
        condition.entries().first().map_or(("", condition), |(key, operand)| (key.text().unwrap_or_default(), operand));
    let listed = if operand.text().is_some() { std::slice::from_ref(operand) } else { operand.items() };
    let named = |item: &Node| {
        Op::public().find(|op| item.text().is_some_and(|text| op.name().replace('_', "").eq_ignore_ascii_case(text)))
    };
    let named = listed.iter().map(named).collect::<Option<Vec<_>>>()?;
    let others =
        [Op::Insert, Op::Update, Op::Replace, Op::Delete].into_iter().filter(|op| !named.contains(op)).collect();
    let allowed = if matches!(operator, "$ne" | "$nin") { others } else { named };
    Some(allowed.into_iter().map(Op::name).collect())
}

pub fn of_changed(path: &str) -> Option<Hint> {
    let Some(field) = DOCUMENT.iter().chain(&CHANGES).find_map(|prefix| path.strip_prefix(prefix)) else {
        return several(path).or_else(|| of_path(path));
    };
    let message = format!("`{}` is a field of the event, but `changed` names fields of the document", shown(path));
    Some(Hint::guess(message, format!("write `{}`", shown(field))))
}

/// A list that lacks its brackets.
pub fn several(text: &str) -> Option<Hint> {
    let items: Vec<_> = text.split(',').map(str::trim).filter(|item| !item.is_empty()).map(quoted).collect();
    let message = format!("`{}` is read as one name, with its comma", shown(text));
    text.contains(',').then(|| Hint::guess(message, format!("write `[{}]`", items.join(", "))))
}
