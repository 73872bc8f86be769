//! The promise of a route that merges or delays changes: each document's last event shows its newest state.

use std::collections::HashMap;

use serde_json::Value;

use super::{Ledger, Op};
use crate::eventually_eq;

pub(super) struct LastWords {
    /// The route takes the documents whose id is a multiple of this.
    every: usize,
    gets_deletes: bool,
    /// The number of the change that each document's last event showed.
    last: HashMap<usize, usize>,
    /// The document of each event id.
    event_ids: HashMap<String, usize>,
    broken: Vec<String>,
}

impl Ledger {
    /// From now on, expects this sink to end on the newest state of every document whose id is a multiple of `every`.
    pub fn open_for_last_words(&self, sink: &str, every: usize, gets_deletes: bool) {
        let words =
            LastWords { every, gets_deletes, last: HashMap::new(), event_ids: HashMap::new(), broken: Vec::new() };
        self.books().last_words.insert(sink.to_owned(), words);
    }

    /// Once the writer has finished.
    pub async fn last_words_arrived(&self) {
        eventually_eq("the debounced events and the timers", Vec::<String>::new(), async || {
            let books = self.books();
            let lines = books.last_words.iter().flat_map(|(sink, words)| {
                words.shortfall(&books.written).take(3).map(move |line| format!("{sink}: {line}"))
            });
            lines.collect()
        })
        .await;
    }
}

impl LastWords {
    pub(super) fn receive(&mut self, written: &[Vec<Op>], event: &Value, may_be_late: bool) {
        if let Err(how) = self.judge(written, event, may_be_late)
            && self.broken.len() < 3
        {
            self.broken.push(format!("{how}: {:.400}", event.to_string()));
        }
    }

    fn judge(&mut self, written: &[Vec<Op>], event: &Value, may_be_late: bool) -> Result<(), &'static str> {
        let never = "an event that was never written";
        let document = event["key"]["_id"].as_u64().ok_or(never)? as usize;
        let ops = written.get(document).ok_or(never)?;
        let change = match event["op"].as_str() {
            Some("delete") if self.gets_deletes && ops.last() == Some(&Op::Delete) => Some(ops.len() as u64 - 1),
            Some("update") if self.gets_deletes => event["changes"]["updated"]["n"].as_u64(),
            Some("insert" | "replace") if self.gets_deletes => event["document"]["n"].as_u64(),
            Some("read") if !self.gets_deletes => event["document"]["n"].as_u64(),
            _ => None,
        };
        let change = change.map(|change| change as usize).filter(|change| *change < ops.len()).ok_or(never)?;
        if *self.event_ids.entry(event["id"].to_string()).or_insert(document) != document {
            return Err("two documents share an event id");
        }
        let last = self.last.entry(document).or_default();
        *last = if may_be_late { change.max(*last) } else { change };
        Ok(())
    }

    fn shortfall<'w>(&'w self, written: &'w [Vec<Op>]) -> impl Iterator<Item = String> + 'w {
        let expected = written.iter().enumerate().step_by(self.every);
        let behind = expected.filter(|(id, ops)| {
            (self.gets_deletes || ops.last() != Some(&Op::Delete)) && self.last.get(id) != Some(&(ops.len() - 1))
        });
        let line = |(id, ops): (usize, &Vec<Op>)| {
            format!("document {id} ends on {:?} of {} changes", self.last.get(&id), ops.len())
        };
        self.broken.iter().cloned().chain(behind.map(line))
    }
}
