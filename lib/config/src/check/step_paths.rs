//! Warns of a path in a step or a sink that can find nothing. Such a path sends a private field, or empties an index, with no error.
//!
//! Each path is traced back through the earlier steps. If it leads to the stored document, a sample can check it.

use bson::rawdoc;
use opgate_event::{Part, Template};

use super::Field;
use crate::{
    Route, Step,
    characters::shown,
    grammar::route::{SINK, STEP},
    warning::Assumption,
};

/// The message and the help of a warning.
type Mistake = (String, String);

/// `list` is the route's list of steps, all of which are valid.
pub fn check(list: &Field, route: &Route) -> Option<()> {
    for (at, (item, step)) in list.items()?.iter().zip(&route.steps).enumerate() {
        for (key, value) in item.kind(&STEP)?.0.entries()?.into_iter().filter(|(_, value)| !value.node.is_null()) {
            let each_path = |field: &Field| field.path().map(|path| trace(field, route, at, &path));
            match (step, key.key.as_str()) {
                (Step::PrivateFields(_), "exclude" | "include" | "hash") => _ = value.one_or_more(each_path),
                (Step::PrivateFields(_), "namespace") => _ = value.one_or_more(|field| check_namespace(field, route)),
                (Step::PrivateFields(fields), "key") if fields.key.as_ref()?.written().is_empty() => {
                    value.report("`key` is empty", "give it a long random secret, as in `${HASH_KEY}`");
                }
                (Step::JoinStep(_), "local_field") | (Step::Unwind(_), "path") | (Step::Timer(_), "at") => {
                    _ = each_path(&value)
                }
                (Step::Embed(embed), "text") => paths(&embed.text).for_each(|path| trace(&value, route, at, path)),
                _ => {}
            }
        }
    }
    Some(())
}

/// Lets a sample check the fields that sinks read, since a missing one is no error. All sinks in `list` are valid.
pub fn check_sinks(list: &Field, route: &Route) -> Option<()> {
    let read = |field: &Field, path: &str| {
        if !route.steps.iter().any(|step| step.unwinds() || step.may_set(path)) {
            assume(field, route, path.to_owned());
        }
    };
    for (item, sink) in list.items()?.iter().zip(&route.sinks) {
        let options = item.kind(&SINK)?.0;
        if options.node.text().is_some() {
            continue;
        }
        for (key, value) in options.entries()?.into_iter().filter(|(_, value)| !value.node.is_null()) {
            match key.key.as_str() {
                "order_by" => {
                    let template = Template::parse(&value.string()?).ok()?;
                    paths(&template).for_each(|path| read(&value, path));
                }
                key if !sink.kind.path_keys().contains(&key) => {}
                _ if value.node.text().is_some() => read(&value, &value.path()?),
                _ => {
                    for (_, field) in value.entries()? {
                        read(&field, &field.path()?);
                    }
                }
            }
        }
    }
    Some(())
}

fn paths(template: &Template) -> impl Iterator<Item = &str> {
    template.parts().filter_map(|part| match part {
        Part::Placeholder { root: "document", path } => path,
        Part::Placeholder { .. } | Part::Literal(_) => None,
    })
}

fn check_namespace(field: &Field, route: &Route) -> Option<()> {
    let pattern = field.namespace()?;
    if !route.matcher.bounds().iter().any(|own| own.may_overlap(&pattern)) {
        let message = format!("the route matches nothing in `{pattern}`, so nothing is hidden there");
        field.warn(message, "write `db.collection`, or remove `namespace`");
    }
    Some(())
}

/// `at` is the index of the step that has the path.
fn trace(field: &Field, route: &Route, at: usize, path: &str) {
    let (earlier, own) = route.steps.split_at(at);
    let misspelling = own[0].hides_fields().then(|| misspelling(path, own)).flatten();
    match misspelling.map_or_else(|| stored_path(path, earlier, &own[0]), Err) {
        Err((message, help)) => field.warn(message, help),
        Ok(None) => {}
        Ok(Some(path)) => assume(field, route, path),
    }
}

fn assume(field: &Field, route: &Route, path: String) {
    field.checker.assumptions.borrow_mut().push(Assumption {
        route: route.name.clone(),
        position: field.problem("", ""),
        path,
        value: None,
        written: None,
        warning: None,
        is_guess: false,
    });
}

/// For a path of a `fields` step. `later` begins with that step.
fn misspelling(path: &str, later: &[Step]) -> Option<Mistake> {
    let name = shown(path);
    if path.contains(',') {
        return Some((format!("`{name}` is one path"), format!("write a list, as in `[{name}]`")));
    }
    if let Some(rest) = path.strip_prefix("document.") {
        return Some(("these paths begin inside the document".to_owned(), format!("write `{}`", shown(rest))));
    }
    later.iter().find_map(|step| {
        let Step::Unwind(unwind) = step else { return None };
        let rest = within(path, &unwind.into).filter(|_| within(path, &unwind.path).is_none())?;
        let help = format!("write `{}{}`", shown(&unwind.path), shown(rest));
        Some((format!("`{name}` exists only after `unwind`"), help))
    })
}

/// Where the stored document has the value that `reader` finds at this path. None if an earlier step may make it.
fn stored_path(path: &str, earlier: &[Step], reader: &Step) -> Result<Option<String>, Mistake> {
    let mut path = path.to_owned();
    for step in earlier.iter().rev() {
        match step {
            Step::Unwind(unwind) => {
                if let Some(rest) = within(&path, &unwind.into) {
                    path = format!("{}{rest}", unwind.path);
                } else if let Some(rest) = within(&path, &unwind.path) {
                    let help = format!("write `{}{}`", shown(&unwind.into), shown(rest));
                    return Err((format!("`{}` is gone after `unwind`", shown(&path)), help));
                } else if unwind.parent_id.iter().chain([&unwind.into]).any(|made| is_related(made, &path)) {
                    return Ok(None);
                }
            }
            Step::PrivateFields(fields) if !reader.hides_fields() => {
                let removal = fields.mask().changes(&rawdoc! {"removed": [path.as_str()]}, &|_| String::new());
                if removal.value().get("removed").is_some_and(|paths| paths.items().next().is_none()) {
                    let message = format!("an earlier `fields` step removes `{}`", shown(&path));
                    return Err((message, format!("put `fields` after `{}`", reader.name())));
                }
            }
            _ if step.may_set(&path) => return Ok(None),
            _ => {}
        }
    }
    Ok(Some(path))
}

/// What follows `outer` in the path, which is nothing or begins with a dot.
fn within<'p>(path: &'p str, outer: &str) -> Option<&'p str> {
    path.strip_prefix(outer).filter(|rest| rest.is_empty() || rest.starts_with('.'))
}

fn is_related(one: &str, other: &str) -> bool {
    within(one, other).or(within(other, one)).is_some()
}
