//! Keeps `lsid` in the events of a stream that has the user's stages. Without it a route would not know its own writes,
//! and they would trigger it without end. No I/O.

use bson::{Bson, Document, RawDocumentBuf, doc};

use crate::Result;

const SESSION: &str = "lsid";

/// The same stages, except that none removes the session.
pub(super) fn keep(stages: &[RawDocumentBuf]) -> Result<Vec<RawDocumentBuf>> {
    let mut kept = Vec::with_capacity(stages.len());
    for stage in stages {
        let mut stage = Document::try_from(&**stage)?;
        if stage.iter_mut().all(|(name, body)| spare(name, body)) {
            kept.push(RawDocumentBuf::try_from(stage)?);
        }
    }
    Ok(kept)
}

/// Edits a stage's body. False if the stage then has nothing left to do.
fn spare(stage: &str, body: &mut Bson) -> bool {
    let is_session = |path: &str| path.split('.').next() == Some(SESSION);
    match (stage, body) {
        ("$unset", Bson::String(path)) => !is_session(path),
        ("$unset", Bson::Array(paths)) => {
            paths.retain(|path| !path.as_str().is_some_and(is_session));
            !paths.is_empty()
        }
        ("$project" | "$set" | "$addFields", Bson::Document(fields)) => {
            let lists_what_stays =
                stage == "$project" && !fields.iter().all(|(path, it)| path == "_id" || excludes(it));
            *fields = std::mem::take(fields).into_iter().filter(|(path, _)| !is_session(path)).collect();
            if lists_what_stays {
                fields.insert(SESSION, 1);
            }
            fields.keys().any(|path| path != "_id")
        }
        ("$replaceRoot", Bson::Document(fields)) => {
            fields.get_mut("newRoot").is_none_or(|root| spare("$replaceWith", root))
        }
        ("$replaceWith", root) => {
            *root = doc! {"$mergeObjects": [std::mem::take(root), {"lsid": "$lsid"}]}.into();
            true
        }
        _ => true,
    }
}

/// Whether a field of `$project` names something to remove.
fn excludes(value: &Bson) -> bool {
    match value {
        Bson::Document(fields) => fields.iter().all(|(name, inner)| !name.starts_with('$') && excludes(inner)),
        Bson::Double(number) => *number == 0.0,
        other => matches!(other, Bson::Boolean(false) | Bson::Int32(0) | Bson::Int64(0)),
    }
}
