//! The promises, checked for one sink: nothing invented, first arrivals in order, repeats with the same id.

use std::collections::HashSet;
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::ops::Range;
use std::time::Instant;

use serde_json::Value;

use super::Op;

#[derive(Default)]
pub(super) struct Audit {
    documents: Vec<Seen>,
    event_ids: HashSet<u64>,
    pub first_arrivals: u64,
    pub repeats: u64,
    pub late: u64,
    /// The first few broken promises.
    pub broken: Vec<String>,
    /// Kept only while a takeover is timed.
    pub pauses: Option<Pauses>,
    /// The documents and numbers of the changes that a later one arrived before. None if that breaks a promise.
    pub overtaken: Option<Vec<(usize, usize)>>,
}

/// The times between first arrivals.
pub(super) struct Pauses {
    newest: Instant,
    pub longest: Range<Instant>,
}

impl Pauses {
    pub fn since(start: Instant) -> Self {
        Self { newest: start, longest: start..start }
    }

    fn end(&mut self, now: Instant) {
        let start = std::mem::replace(&mut self.newest, now);
        if now - start > self.longest.end - self.longest.start {
            self.longest = start..now;
        }
    }
}

#[derive(Clone, Default)]
struct Seen {
    /// A hash of the event id of each change so far.
    event_ids: Vec<u64>,
    /// The change that arrived last.
    last: usize,
}

impl Audit {
    pub fn receive(&mut self, written: &[Vec<Op>], event: &Value, may_be_late: bool) {
        if let Err(how) = self.judge(written, event, may_be_late)
            && self.broken.len() < 3
        {
            self.broken.push(format!("{how}: {:.400}", event.to_string()));
        }
    }

    fn judge(&mut self, written: &[Vec<Op>], event: &Value, may_be_late: bool) -> Result<(), String> {
        let (document, change) = identify(written, event).ok_or("an event that was never written")?;
        let event_id = event["id"].as_str().ok_or("an event without an id")?;
        let event_id = BuildHasherDefault::<DefaultHasher>::new().hash_one(event_id);
        self.documents.resize(written.len(), Seen::default());
        let seen = &mut self.documents[document];
        if let Some(overtaken) = &mut self.overtaken {
            let holes = seen.event_ids.len()..change;
            self.first_arrivals += holes.len() as u64;
            seen.event_ids.extend(holes.clone().map(|_| 0));
            overtaken.extend(holes.map(|hole| (document, hole)));
        }
        match seen.event_ids.get(change) {
            Some(&first) if first != event_id && self.overtaken.is_none() => {
                return Err("a repeat with another id".into());
            }
            Some(_) => self.repeats += 1,
            None if change > seen.event_ids.len() => {
                return Err(format!("change {change} arrived before change {}", seen.event_ids.len()));
            }
            None if !self.event_ids.insert(event_id) => return Err("two changes share an id".into()),
            None => {
                seen.event_ids.push(event_id);
                self.first_arrivals += 1;
                self.pauses.iter_mut().for_each(|pauses| pauses.end(Instant::now()));
            }
        }
        self.late += u64::from(may_be_late && change < seen.last);
        seen.last = if may_be_late { seen.last.max(change) } else { change };
        Ok(())
    }

    /// The changes that were overtaken, or that come after the one that their document ends on.
    pub fn missed(&self, written: &[Vec<Op>]) -> Vec<((usize, usize), &'static str)> {
        let unseen = written.iter().enumerate().flat_map(|(id, ops)| {
            let seen = self.documents.get(id).filter(|seen| !seen.event_ids.is_empty());
            let (next, arrived) = seen.map_or((0, 0), |seen| (seen.last + 1, seen.event_ids.len()));
            let how = move |change| if change < arrived { "an older change came after it" } else { "it never came" };
            (next..ops.len()).map(move |change| ((id, change), how(change)))
        });
        self.overtaken.iter().flatten().map(|change| (*change, "a later change came first")).chain(unseen).collect()
    }

    pub fn has(&self, document: usize) -> bool {
        self.documents.get(document).is_some_and(|seen| !seen.event_ids.is_empty())
    }

    /// Describes a document that lacks a change or does not end on its newest.
    pub fn unfinished(&self, written: &[Vec<Op>]) -> Option<String> {
        written.iter().enumerate().find_map(|(id, ops)| {
            let (arrived, last) = self.documents.get(id).map_or((0, 0), |seen| (seen.event_ids.len(), seen.last));
            (arrived < ops.len() || last + 1 < ops.len())
                .then(|| format!("Document {id} had {arrived} of its {} changes, and ends on number {last}", ops.len()))
        })
    }
}

/// The document and the number of the change that an event reports, if that was written.
pub(super) fn identify(written: &[Vec<Op>], event: &Value) -> Option<(usize, usize)> {
    let document = event["key"]["_id"].as_u64()? as usize;
    let ops = written.get(document)?;
    let (op, change) = match event["op"].as_str()? {
        "insert" => (Op::Insert, event["document"]["n"].as_u64()? as usize),
        "replace" => (Op::Replace, event["document"]["n"].as_u64()? as usize),
        "update" => (Op::Update, event["changes"]["updated"]["n"].as_u64()? as usize),
        "delete" => (Op::Delete, ops.len() - 1),
        _ => return None,
    };
    (ops.get(change) == Some(&op)).then_some((document, change))
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    /// Judges these (event id, op, n) against one document that was inserted, updated and deleted.
    fn check(events: &[(&str, &str, u32)], expected: &str) {
        let written = [vec![Op::Insert, Op::Update, Op::Delete]];
        let mut audit = Audit::default();
        for (id, op, n) in events {
            let event =
                json!({"id": id, "op": op, "key": {"_id": 0}, "document": {"n": n}, "changes": {"updated": {"n": n}}});
            audit.receive(&written, &event, false);
        }
        let verdict = audit.broken.first().cloned().or(audit.unfinished(&written)).unwrap_or("sound".into());
        assert!(verdict.contains(expected), "{verdict}");
    }

    #[test]
    fn the_judge_notices_each_broken_promise() {
        let (insert, update, delete) = (("a", "insert", 0), ("b", "update", 1), ("c", "delete", 0));
        check(&[insert, update, insert, update, delete], "sound");
        check(&[insert, update], "had 2 of its 3");
        check(&[insert, delete], "arrived before");
        check(&[insert, update, delete, update], "ends on number 1");
        check(&[insert, ("x", "insert", 0)], "another id");
        check(&[insert, ("a", "update", 1)], "share an id");
        check(&[insert, ("b", "replace", 1)], "never written");
    }
}
