//! Choosing documents by a query and by id, for routes and for tails.

use bson::{Bson, RawDocumentBuf, oid::ObjectId};

use crate::{Event, Op, Query, Undecided, Value, compare, query::Operand};

/// A query, a list of ids, both or neither. With both, either is enough.
pub struct Selection {
    query: Option<Query>,
    /// Sorted.
    ids: Vec<Operand>,
    follow: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Verdict {
    Selected,
    /// There is no document to judge, so the event passes.
    Unjudged,
    TurnedAway,
    /// The query has no answer for this event.
    Undecided(Undecided),
}

impl Selection {
    /// An id of 24 hex digits stands for the ObjectId too. With `follow`, the caller knows which deletes it wants.
    pub fn new(query: Option<Query>, ids: &[Bson], follow: bool) -> Self {
        let object_ids = ids.iter().filter_map(|id| ObjectId::parse_str(id.as_str()?).ok()).map(Bson::from);
        let holders = ids.iter().cloned().chain(object_ids).map(|id| RawDocumentBuf::try_from(bson::doc! {"v": id}));
        // An id that BSON cannot hold is no document's, but it still makes this a selection by id.
        let operand = |holder: RawDocumentBuf| Operand::new(Value::from(&*holder).get("v").unwrap_or(Value::NULL));
        let impossible = || bson::rawdoc! {"v": bson::RawBson::Undefined};
        let mut ids: Vec<_> = holders.map(|holder| operand(holder.unwrap_or_else(|_| impossible()))).collect();
        ids.sort_by(|a, b| compare(a.value(), b.value()));
        Self { query, ids, follow }
    }

    pub fn judge(&self, event: &Event) -> Verdict {
        if self.query.is_none() && self.ids.is_empty() {
            return Verdict::Selected;
        }
        if !event.op.is_document() {
            return Verdict::Unjudged;
        }
        let is_listed = |id| self.ids.binary_search_by(|listed| compare(listed.value(), id)).is_ok();
        if !self.ids.is_empty() && event.document_id().is_some_and(is_listed) {
            return Verdict::Selected;
        }
        let is_delete = event.op == Op::Delete;
        match (&self.query, if is_delete { &event.before } else { &event.document }) {
            (Some(query), Some(document)) => match query.matches(document) {
                Ok(true) => Verdict::Selected,
                Ok(false) => Verdict::TurnedAway,
                Err(reason) => Verdict::Undecided(reason),
            },
            (Some(_), None) if is_delete && !self.follow => Verdict::Unjudged,
            _ => Verdict::TurnedAway,
        }
    }
}
