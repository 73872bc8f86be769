//! How a route's `query` and `ids` select the events of its source.

use bson::Bson;
use opgate_event::{Op, Query, Selection};

use super::{Pipeline, Plan, Route, Sink};

/// The stages of a change stream that can give a field a new value.
const COMPUTING_STAGES: [&str; 5] = ["$set", "$addFields", "$project", "$replaceRoot", "$replaceWith"];

impl Plan {
    pub fn selection(&self, route: &Route) -> Selection {
        let matcher = &route.matcher;
        let pipeline = self.source(&route.source).and_then(|source| source.pipeline.as_ref());
        let is_computed = pipeline.zip(matcher.query.as_ref()).is_some_and(|(stages, query)| stages.may_compute(query));
        let selection = Selection::new(matcher.query.clone(), &matcher.ids, matcher.follow);
        if is_computed { selection.without_changes() } else { selection }
    }
}

impl Route {
    /// Whether a sink can miss an update that the query cannot decide. A mirror cannot, since it ends on the last state.
    pub fn queries_updates(&self) -> bool {
        self.matcher.query.is_some() && self.matcher.has_op(Op::Update) && !self.sinks.iter().all(Sink::mirrors)
    }

    /// Whether the query on updates reads more than `_id` and the one top-level field that `changed` requires. With
    /// `when` that may be any one field, since an update that leaves it alone is not judged.
    pub fn needs_post_images(&self) -> bool {
        let is_id = |path: &&[String]| path.first().is_some_and(|first| first == "_id");
        let paths = || self.matcher.query.iter().flat_map(Query::paths).filter(|path| !is_id(path));
        let judged = if self.matcher.has_transitions() { paths().next() } else { Some(&self.matcher.changed[..]) };
        self.queries_updates() && !paths().all(|path| path.len() == 1 && Some(path) == judged)
    }
}

impl Pipeline {
    /// Whether the stream stages may compute a field that the query reads. A script's stages are not known until it
    /// runs, so the answer is yes if its source mentions any computing stage.
    fn may_compute(&self, query: &Query) -> bool {
        match self {
            Self::Script(script) => COMPUTING_STAGES.iter().any(|stage| script.source().contains(stage)),
            Self::Stages { stream, .. } => stream.iter().flatten().any(|(stage, body)| {
                query.paths().filter_map(<[String]>::first).any(|field| computes(stage, body, field))
            }),
        }
    }
}

/// Whether one stage computes this top-level field of the document, or a part of it.
fn computes(stage: &str, body: &Bson, field: &str) -> bool {
    let is_written = |path: &str| {
        let mut names = path.split('.');
        names.next() == Some("fullDocument") && names.next().is_none_or(|name| name == field)
    };
    let only_keeps_or_drops = |value: &Bson| {
        stage == "$project" && matches!(value, Bson::Boolean(_) | Bson::Int32(_) | Bson::Int64(_) | Bson::Double(_))
    };
    match (stage, body.as_document()) {
        ("$set" | "$addFields" | "$project", Some(fields)) => {
            fields.iter().any(|(path, value)| is_written(path) && !only_keeps_or_drops(value))
        }
        _ => COMPUTING_STAGES.contains(&stage),
    }
}

#[cfg(test)]
mod tests {
    use bson::doc;

    use super::*;

    #[test]
    fn only_a_stage_that_writes_a_queried_field_computes_it() {
        let query = Query::from_document(&doc! {"order.status": "PAID"}).unwrap();
        for (stage, expected) in [
            (doc! {"$set": {"fullDocument.order.status": {"$toUpper": "$fullDocument.order.status"}}}, true),
            (doc! {"$addFields": {"fullDocument": {"order": 1}}}, true),
            (doc! {"$project": {"fullDocument.order": "$fullDocument.cart"}}, true),
            (doc! {"$replaceWith": "$$ROOT"}, true),
            (doc! {"$set": {"fullDocument.card": "hidden"}}, false),
            (doc! {"$project": {"fullDocument.order": 1}}, false),
            (doc! {"$unset": "fullDocument.order.card"}, false),
            (doc! {"$match": {"fullDocument.order.status": "paid"}}, false),
        ] {
            let pipeline = Pipeline::Stages { stream: vec![stage.clone()], read: Vec::new() };
            assert_eq!(pipeline.may_compute(&query), expected, "{stage}");
        }
    }
}
