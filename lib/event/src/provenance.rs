//! Where a document's event came from: its transaction, or the end of a scan.
//!
//! Few sinks need this, so it is recorded only on their sources. It is kept in `details`, which a document's event has
//! no other use for, so that no other event grows. Users do not see it there.

use crate::{Doc, DocBuilder, Event, Value};

const KEY: &str = "$provenance";

/// The `details` of a change in a transaction. `holder` is its change event, or the oplog entry that commits it.
pub fn of_transaction(holder: Value<'_>) -> Option<Doc> {
    let (session, number) = (holder.get("lsid")?, holder.get("txnNumber")?);
    let mut details = DocBuilder::with_capacity(session.bytes().len() + 64);
    details.document(KEY, |provenance| {
        provenance.push("lsid", session);
        provenance.push("txnNumber", number);
    });
    Some(details.finish().into())
}

/// The `details` of the last document of a scan.
pub fn of_last_read() -> Doc {
    bson::rawdoc! {"$provenance": {"last": true}}.into()
}

impl Event {
    /// `{lsid, txnNumber}` or `{last: true}`, if it was recorded.
    pub fn provenance(&self) -> Option<Value<'_>> {
        self.details.as_ref()?.value().get(KEY)
    }

    /// `details` as users see it.
    pub fn shown_details(&self) -> &Option<Doc> {
        if self.provenance().is_some() { &None } else { &self.details }
    }
}
