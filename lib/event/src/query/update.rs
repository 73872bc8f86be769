//! Evaluates a query on an update that has no document, from the update's changes and its key.

use super::{answer::Answer, matcher::Test};
use crate::{
    Value,
    changes::{Edit, Step, edits, steps},
};

/// What one edit says of one field's test.
enum Evidence {
    /// The edit is to another field.
    Unrelated,
    /// The edit changed part of the field, and the rest of the field could decide the test either way.
    Partial,
    Decides(Answer),
}

/// The test's answer just after the update. None if the update does not tell.
pub fn answer(path: &[String], test: &Test, changes: Value<'_>, key: Value<'_>) -> Option<Answer> {
    let mut is_touched = false;
    for (edited, edit) in edits(changes) {
        match evidence(path, test, steps(edited, changes), edit) {
            Evidence::Unrelated => {}
            Evidence::Partial => is_touched = true,
            Evidence::Decides(answer) => return Some(answer),
        }
    }
    // The key is from before the update. A null in it may stand for a missing part of the shard key.
    key.fields().filter(|(_, value)| !is_touched && !value.is_null()).find_map(|(name, value)| {
        let below = name.split(|&byte| byte == b'.').try_fold(path, after)?;
        Some(test.in_field(Some(value), below))
    })
}

fn evidence<'a>(path: &[String], test: &Test, steps: impl Iterator<Item = Step<'a>>, edit: Edit<'_>) -> Evidence {
    let (mut steps, mut rest) = (steps.peekable(), path);
    // `by_position`: the query names the array index. `one_of_many`: it reads every element, and only one was edited.
    let (mut by_position, mut one_of_many) = (false, false);
    let mut in_element = false;
    let answer = loop {
        let Some(step) = steps.next() else { return Evidence::Unrelated };
        let (next, below) = (steps.peek(), after(rest, step.name));
        if rest.is_empty() && matches!(test, Test::Exists) {
            return Evidence::Decides(Ok(true));
        }
        if step.is_position {
            by_position |= below.is_some();
            one_of_many |= below.is_none();
            match (next, edit) {
                // A test of one element does not look inside it, if that element is an array.
                _ if rest.is_empty() && in_element => return Evidence::Partial,
                (None, Edit::Set(item)) => break test.in_item(step.name, item, rest),
                (Some(next), _) if below.is_some() || !(next.is_position || rest.is_empty()) => {}
                _ => return Evidence::Partial,
            }
            rest = below.unwrap_or(rest);
        } else {
            rest = match below {
                Some(below) => below,
                None if rest.is_empty() => return Evidence::Partial,
                None => return Evidence::Unrelated,
            };
            match (next, edit, test) {
                (Some(_), ..) => {}
                (None, Edit::Set(value), _) => break test.in_field(Some(value), rest),
                (None, Edit::Remove, _) => break test.in_field(None, rest),
                (None, Edit::Truncate(size), Test::Size(wanted)) if rest.is_empty() => break Ok(size == *wanted),
                (None, Edit::Truncate(_), Test::Exists) if rest.is_empty() => break Ok(true),
                (None, Edit::Truncate(_), _) => return Evidence::Partial,
            }
        }
        in_element = step.is_position;
    };
    // MongoDB also reads a position as a field's name in each other element, where it is then missing.
    let others_may_pass = one_of_many || (by_position && test.passes_missing() != Ok(false));
    if others_may_pass && answer != Ok(true) { Evidence::Partial } else { Evidence::Decides(answer) }
}

/// The rest of the path, if it begins with this name.
fn after<'p>(path: &'p [String], name: &[u8]) -> Option<&'p [String]> {
    path.split_first().filter(|(first, _)| first.as_bytes() == name).map(|(_, rest)| rest)
}
