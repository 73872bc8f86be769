//! Choosing documents by a query and by id, for routes and for tails.

use bson::{Bson, RawDocumentBuf, oid::ObjectId};

use crate::{
    Answer, Event, Op, Query, Undecided, Value, apply_changes, changes::edits_an_array, compare, query::Operand, shows,
    touches,
};

/// A query, a list of ids, both or neither. With both, either is enough.
pub struct Selection {
    query: Option<Query>,
    /// Sorted.
    ids: Vec<Operand>,
    follow: bool,
    reads_changes: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Verdict {
    Selected,
    /// A delete or a collection event that has no document to match. It is delivered, whatever the query says.
    NoDocument,
    Excluded,
    /// The query has no answer for this event.
    Undecided(Undecided),
}

impl Selection {
    /// An id of 24 hex digits matches the ObjectId too. With `follow`, the caller decides which deletes to deliver.
    pub fn new(query: Option<Query>, ids: &[Bson], follow: bool) -> Self {
        let object_ids = ids.iter().filter_map(|id| ObjectId::parse_str(id.as_str()?).ok()).map(Bson::from);
        let holders = ids.iter().cloned().chain(object_ids).map(|id| RawDocumentBuf::try_from(bson::doc! {"v": id}));
        // An id that BSON cannot hold matches no document, but the list of ids must not become empty.
        let operand = |holder: RawDocumentBuf| Operand::new(Value::from(&*holder).get("v").unwrap_or(Value::NULL));
        let impossible = || bson::rawdoc! {"v": bson::RawBson::Undefined};
        let mut ids: Vec<_> = holders.map(|holder| operand(holder.unwrap_or_else(|_| impossible()))).collect();
        ids.sort_by(|a, b| compare(a.value(), b.value()));
        Self { query, ids, follow, reads_changes: true }
    }

    /// Matches an update against its document alone. This is for a query on fields that a pipeline computes, since the
    /// update's changes hold the values from before the pipeline.
    pub fn without_changes(self) -> Self {
        Self { reads_changes: false, ..self }
    }

    pub fn reads_changes(&self) -> bool {
        self.reads_changes
    }

    /// Whether the event is an update that wrote no field that the query reads. Its document then matches just as it did
    /// before, whatever a later look-up has found.
    pub fn is_unaffected_by(&self, event: &Event) -> bool {
        let Some(changes) = event.changes.as_ref().filter(|_| event.op == Op::Update && self.reads_changes) else {
            return false;
        };
        // A query's position may also be a field's name in each element, so compare only the names before it.
        let is_touched = |path: &[String]| {
            let names = 1 + path.iter().skip(1).take_while(|name| name.parse::<usize>().is_err()).count();
            touches(changes, &path[..names.min(path.len())].join("."))
        };
        !self.query.iter().flat_map(Query::paths).any(is_touched)
    }

    /// Whether the verdict on an update depends on its document, which another look-up may find in a newer state.
    pub fn needs_document(&self, event: &Event) -> bool {
        let is_answered = |query: &Query| {
            let changes = event.changes.as_ref().filter(|_| self.reads_changes && !query.may_be_slow());
            changes.is_some_and(|changes| query.matches_update(changes, event.key.as_deref(), |_| None).is_ok())
        };
        event.op == Op::Update && !self.query.as_ref().is_none_or(is_answered)
    }

    pub fn judge(&self, event: &Event) -> Verdict {
        if self.query.is_none() && self.ids.is_empty() {
            return Verdict::Selected;
        }
        if !event.op.is_document() {
            return Verdict::NoDocument;
        }
        let is_listed = |id| self.ids.binary_search_by(|listed| compare(listed.value(), id)).is_ok();
        if !self.ids.is_empty() && event.document_id().is_some_and(is_listed) {
            return Verdict::Selected;
        }
        let Some(query) = &self.query else { return Verdict::Excluded };
        let answer = match (event.op, &event.document, &event.before) {
            (Op::Delete, _, Some(before)) => query.matches(before),
            (Op::Delete, _, None) if !self.follow => return Verdict::NoDocument,
            (Op::Update, ..) => judge_update(query, event, self.reads_changes),
            (Op::Delete, ..) | (_, None, _) => Ok(false),
            (_, Some(document), _) => query.matches(document),
        };
        match answer {
            Ok(true) => Verdict::Selected,
            Ok(false) => Verdict::Excluded,
            Err(reason) => Verdict::Undecided(reason),
        }
    }
}

/// An update's document may be missing, or newer than the update. Its own changes then decide where they can.
fn judge_update(query: &Query, event: &Event, reads_changes: bool) -> Answer {
    let Some(changes) = event.changes.as_ref().filter(|_| reads_changes) else {
        return event.document.as_ref().map_or(Err(Undecided::UnknownField), |document| query.matches(document));
    };
    let key = event.key.as_deref();
    let Some(document) = &event.document else {
        return match &event.before {
            Some(before) => query.matches(&apply_changes(before, changes)),
            None => query.matches_update(changes, key, |_| None),
        };
    };
    let stored = query.matches(document);
    if shows(document, changes) {
        return stored;
    }
    // A source's `pipeline` may also make the document differ from the changes, so a match on the document counts.
    if stored == Ok(true) && !edits_an_array(changes) {
        return stored;
    }
    query.matches_update(changes, key, |_| Some(document))
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use bson::{Document, doc, rawdoc};

    use super::*;
    use crate::EventId;

    const UNKNOWN: Verdict = Verdict::Undecided(Undecided::UnknownField);

    fn update(changes: RawDocumentBuf) -> Event {
        let key = Some(rawdoc! {"shop.region": "eu", "_id": 7}.into());
        Event { key, changes: Some(changes.into()), ..Event::new(EventId(0), Op::Update, Arc::default()) }
    }

    #[track_caller]
    fn check(event: &Event, cases: &[(Document, Verdict)]) {
        for (query, expected) in cases {
            assert_eq!(Selection::new(Query::from_document(query).ok(), &[], false).judge(event), *expected, "{query}");
        }
    }

    #[test]
    fn without_a_document_the_changes_and_the_key_decide() {
        let changes = rawdoc! {
            "updated": {"status": "paid", "box": {"open": true}, "tags.2": "gift", "lines.1.qty": 5},
            "removed": ["note"],
            "truncated": [{"field": "steps", "newSize": 2}],
        };
        let cases = [
            (
                doc! {"status": "paid", "box.open": true, "box.size": null, "note": {"$exists": false}},
                Verdict::Selected,
            ),
            (doc! {"tags": "gift", "lines.qty": {"$gt": 4}, "steps": {"$size": 2}}, Verdict::Selected),
            (doc! {"_id": 7, "shop.region": "eu"}, Verdict::Selected),
            (doc! {"$or": [{"total": 1}, {"status": "paid"}]}, Verdict::Selected),
            (doc! {"total": 1, "status": "new"}, Verdict::Excluded),
            (doc! {"tags": {"$ne": "gift"}}, Verdict::Excluded),
            (doc! {"lines.1.qty": 6}, Verdict::Excluded),
            (doc! {"total": 1, "status": "paid"}, UNKNOWN),
            (doc! {"total": {"$exists": false}}, UNKNOWN),
            (doc! {"tags": "urgent"}, UNKNOWN),
            (doc! {"lines.qty": 6}, UNKNOWN),
        ];
        check(&update(changes), &cases);
        check(&update(rawdoc! {"updated": {"shop.region": "us"}}), &[(doc! {"shop.region": "eu"}, Verdict::Excluded)]);
    }

    #[test]
    fn a_pre_image_decides_the_rest() {
        let before = Some(rawdoc! {"status": "new", "total": 1}.into());
        let event = Event { before, ..update(rawdoc! {"updated": {"status": "paid"}}) };
        check(
            &event,
            &[(doc! {"total": 1, "status": "paid"}, Verdict::Selected), (doc! {"total": 2}, Verdict::Excluded)],
        );
    }

    #[test]
    fn an_edit_to_an_array_counts_though_the_stored_array_has_lost_it() {
        let document = Some(rawdoc! {"tags": [], "total": 1}.into());
        let event = Event { document, ..update(rawdoc! {"updated": {"tags.3": "gift"}}) };
        let cases = [
            (doc! {"tags": "gift", "total": 1}, Verdict::Selected),
            (doc! {"tags": "gift", "total": 2}, Verdict::Excluded),
            (doc! {"tags": {"$ne": "gift"}}, Verdict::Excluded),
        ];
        check(&event, &cases);
    }
}
