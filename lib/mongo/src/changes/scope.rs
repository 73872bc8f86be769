//! The narrowest change stream that covers a watch, and the filters that keep other changes on the server.

use bson::{RawArrayBuf, RawBson, RawDocumentBuf, Regex, raw::cstr, rawdoc};
use opgate_config::{Documents, Read};
use opgate_event::Op;

use super::{Watch, watch::DOCUMENT_OPS};
use crate::Deployment;

#[derive(Debug, PartialEq)]
pub(super) enum Scope<'w> {
    Collection(&'w str, &'w str),
    Database(&'w str),
    Deployment,
}

impl<'w> Scope<'w> {
    pub(super) fn of(watch: &'w Watch) -> Self {
        match (watch.only_collection(), watch.only_database()) {
            // A collection's stream does not report that its database was dropped.
            (Some((db, collection)), _) if !watch.ops.contains(&Op::DropDatabase) => Self::Collection(db, collection),
            (_, Some(db)) => Self::Database(db),
            _ => Self::Deployment,
        }
    }

    /// Where the command runs.
    pub(super) fn db(&self) -> &'w str {
        match self {
            Self::Collection(db, _) | Self::Database(db) => db,
            Self::Deployment => "admin",
        }
    }

    pub(super) fn privilege(&self) -> String {
        match self {
            Self::Deployment => "the role `readAnyDatabase`, or give each database a source of its own".to_owned(),
            _ => format!("the role `read` on `{}`", self.db()),
        }
    }
}

/// Whether the changes come from a stream on one collection.
pub(super) fn is_on_collection(watch: &Watch) -> bool {
    watch.read == Read::ChangeStream && matches!(Scope::of(watch), Scope::Collection(..))
}

/// The `aggregate` command that opens the stream. `start` is the option that sets its starting point. With `split`,
/// events over 16 MB come in fragments.
pub(super) fn command(
    watch: &Watch,
    deployment: &Deployment,
    start: RawDocumentBuf,
    size: u32,
    split: bool,
) -> RawDocumentBuf {
    let scope = Scope::of(watch);
    let mut options = start;
    if scope == Scope::Deployment {
        options.append(cstr!("allChangesForCluster"), true);
    }
    if deployment.has_images() {
        options.append(cstr!("showExpandedEvents"), true);
    }
    match watch.documents {
        Documents::Exact => options.append(cstr!("fullDocument"), "whenAvailable"),
        Documents::Lookup if !watch.stages.is_empty() => options.append(cstr!("fullDocument"), "updateLookup"),
        Documents::Lookup if watch.post_images => options.append(cstr!("fullDocument"), "whenAvailable"),
        Documents::Lookup | Documents::None => {}
    }
    if watch.before {
        options.append(cstr!("fullDocumentBeforeChange"), "whenAvailable");
    }
    let mut pipeline = RawArrayBuf::new();
    pipeline.push(rawdoc! {"$changeStream": options});
    let filter = filter(watch, &scope);
    if !filter.is_empty() {
        pipeline.push(rawdoc! {"$match": filter});
    }
    if !watch.keys.is_empty() {
        let ids: RawArrayBuf = watch.ids().map(|id| id.to_raw_bson()).collect();
        pipeline.push(rawdoc! {"$match": {"$or": [{"documentKey._id": {"$in": ids}}, {"documentKey": null}]}});
    }
    for stage in &watch.stages {
        pipeline.push(match stage.get_document("$match") {
            Ok(query) => rawdoc! {"$match": {"$or": [{"operationType": "invalidate"}, query.to_owned()]}},
            Err(_) => stage.clone(),
        });
    }
    if split {
        pipeline.push(rawdoc! {"$changeStreamSplitLargeEvent": {}});
    }
    let target = match scope {
        Scope::Collection(_, collection) => RawBson::from(collection),
        _ => RawBson::Int32(1),
    };
    rawdoc! {"aggregate": target, "pipeline": pipeline, "cursor": {"batchSize": i64::from(size)}}
}

/// The stream's `$match`, which may pass more than is watched. Empty if possible, since MongoDB runs it on every event.
fn filter(watch: &Watch, scope: &Scope<'_>) -> RawDocumentBuf {
    let mut filter = RawDocumentBuf::new();
    let unwanted: RawArrayBuf = DOCUMENT_OPS.iter().filter(|op| !watch.ops.contains(op)).map(|op| op.name()).collect();
    if !unwanted.is_empty() {
        filter.append(cstr!("operationType"), rawdoc! {"$nin": unwanted});
    }
    let whole_scope = match scope {
        Scope::Collection(..) => true,
        Scope::Database(_) => watch.namespaces.iter().any(|pattern| pattern.parts().1 == "*"),
        Scope::Deployment => false,
    };
    if whole_scope {
        return filter;
    }
    // A rename counts if its target is watched.
    let mut any =
        RawArrayBuf::from_iter([rawdoc! {"operationType": {"$in": ["rename", "dropDatabase", "invalidate"]}}]);
    for same_db in watch.namespaces.chunk_by(|a, b| a.parts().0 == b.parts().0) {
        let mut clause = RawDocumentBuf::new();
        match same_db[0].parts().0 {
            _ if *scope != Scope::Deployment => {}
            "*" => clause.append(cstr!("ns.db"), rawdoc! {"$ne": watch.state_database.as_str()}),
            db => clause.append(cstr!("ns.db"), name_filter(db)),
        }
        if same_db.iter().all(|pattern| pattern.parts().1 != "*") {
            let names: RawArrayBuf = same_db.iter().map(|pattern| name_filter(pattern.parts().1)).collect();
            clause.append(cstr!("ns.coll"), rawdoc! {"$in": names});
        }
        any.push(clause);
    }
    filter.append(cstr!("$or"), any);
    filter
}

/// A name, or for one with `*` a regex in which everything else is literal.
pub(super) fn name_filter(pattern: &str) -> RawBson {
    if !pattern.contains('*') {
        return pattern.into();
    }
    let mut regex = String::from("^");
    for character in pattern.chars() {
        match character {
            '*' => regex.push('.'),
            _ if character.is_ascii_punctuation() => regex.push('\\'),
            _ => {}
        }
        regex.push(character);
    }
    regex.push('$');
    let pattern = regex.try_into().expect("a namespace holds no NUL");
    RawBson::RegularExpression(Regex { pattern, options: cstr!("s").into() })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn watch(namespaces: &[&str]) -> Watch {
        Watch { ops: DOCUMENT_OPS.into(), ..Watch::new("s", namespaces.iter().map(|n| n.parse().unwrap()).collect()) }
    }

    #[test]
    fn the_scope_is_the_narrowest_that_covers() {
        assert_eq!(Scope::of(&watch(&["a.b"])), Scope::Collection("a", "b"));
        assert_eq!(Scope::of(&watch(&["a.b", "a.c"])), Scope::Database("a"));
        assert_eq!(Scope::of(&watch(&["a.b*"])), Scope::Database("a"));
        assert_eq!(Scope::of(&watch(&["a.b", "c.b"])), Scope::Deployment);
        assert_eq!(Scope::of(&watch(&["a*.b"])), Scope::Deployment);
    }

    #[test]
    fn only_the_star_is_special_in_a_name() {
        let RawBson::RegularExpression(regex) = name_filter("a.(b)|*é") else { panic!("not a regex") };
        assert_eq!(regex.pattern.as_str(), r"^a\.\(b\)\|.*é$");
    }
}
