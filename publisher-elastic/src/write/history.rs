//! A document's merge patches, which applied in order rebuild it. No I/O.

use opgate_config::Patches;
use serde::{Deserialize, Serialize};

use crate::{layout::add_field, tree::Tree};

#[derive(Debug, Default)]
pub struct History {
    entries: Vec<Entry>,
    /// The highest version that the entries hold.
    newest: u64,
    /// The events may not have reached `newest` yet, so the next one at that version may be a repeat.
    behind: bool,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
struct Entry {
    v: u64,
    ts: i64,
    p: String,
}

/// When a document got its new state.
#[derive(Clone, Copy)]
pub struct Moment {
    pub version: u64,
    pub seconds: i64,
    /// The event is a read, not a change.
    pub read: bool,
    /// The same event came earlier in its batch, as when a stage before this one has crashed.
    pub again: bool,
}

impl History {
    pub fn stored(source: &str, version: u64, options: &Patches) -> Self {
        let list = Tree::parse(source.as_bytes()).and_then(|mut source| source.remove(&options.attribute));
        let entries = list.and_then(|list| serde_json::from_str(&list.to_string()).ok()).unwrap_or_default();
        Self { entries, newest: version, behind: true }
    }

    /// Clears the history because the document was removed, unless the history is newer than the removal.
    pub fn end(&mut self, version: u64) {
        if self.advance(version) {
            self.entries.clear();
        }
    }

    /// False if the entries are already past this version. `u64::MAX` stands for a version that cannot be compared.
    fn advance(&mut self, version: u64) -> bool {
        self.behind = version < self.newest;
        if version != u64::MAX {
            self.newest = self.newest.max(version);
        }
        !self.behind
    }

    /// Records what `body` changes, and adds the entries to it.
    pub fn extend(&mut self, body: &mut Vec<u8>, moment: Moment, options: &Patches) {
        let may_repeat = moment.version == self.newest && (self.behind || moment.again) && !moment.read;
        if self.advance(moment.version) {
            self.record(body, moment.seconds, may_repeat);
            self.trim(options.keep);
        }
        add_field(body, &options.attribute, &serde_json::json!(self.entries).to_string());
    }

    fn record(&mut self, body: &[u8], ts: i64, may_repeat: bool) {
        let Some(last) = self.entries.last().map(|entry| entry.v) else {
            return self.entries.push(Entry { v: 1, ts, p: String::from_utf8_lossy(body).into_owned() });
        };
        // Applying it drops the null fields, which no patch can express.
        let mut new = Tree::empty();
        new.apply(Tree::parse(body).unwrap_or_else(Tree::empty));
        // The changes of a transaction share a version, so a repeat is detected by a state that was already reached in
        // that second. The later entries are dropped, and come back as the rest of the transaction repeats.
        let this_second = self.entries.iter().rev().take_while(|entry| entry.ts == ts).count();
        let (mut state, mut reached) = (Tree::empty(), None);
        for (position, entry) in self.entries.iter().enumerate() {
            entry.apply_to(&mut state);
            if may_repeat && position + 1 + this_second >= self.entries.len() && state == new {
                reached = Some(position);
            }
        }
        match (reached, state.patch_to(&new)) {
            (Some(position), _) => self.entries.truncate(position + 1),
            (None, Some(patch)) => self.entries.push(Entry { v: last + 1, ts, p: patch.to_string() }),
            (None, None) => {}
        }
    }

    /// Folds the oldest entries into one, so that the first still holds a whole document.
    fn trim(&mut self, keep: usize) {
        let surplus = self.entries.len().saturating_sub(keep.max(1));
        if surplus > 0 {
            let mut whole = Tree::empty();
            self.entries[..=surplus].iter().for_each(|entry| entry.apply_to(&mut whole));
            self.entries.drain(..surplus);
            self.entries[0].p = whole.to_string();
        }
    }
}

impl Entry {
    fn apply_to(&self, document: &mut Tree) {
        document.apply(Tree::parse(self.p.as_bytes()).unwrap_or_else(Tree::empty));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Each batch of `(version, n)` reads what the last one stored, and loses to a higher version as in an index.
    fn check(keep: usize, batches: &[&[(u64, i32)]], expected: &[(u64, &str)]) {
        let options = Patches { attribute: "h".into(), keep };
        let mut index = (String::from("{}"), 0);
        for batch in batches {
            let mut history = History::stored(&index.0, index.1, &options);
            for (at, &(version, n)) in batch.iter().enumerate() {
                let again = batch[..at].contains(&(version, n));
                let mut body = format!(r#"{{"k":0,"n":{n}}}"#).into_bytes();
                history.extend(&mut body, Moment { version, seconds: 7, read: false, again }, &options);
                if version >= index.1 {
                    index = (String::from_utf8(body).unwrap(), version);
                }
            }
        }
        let entries = History::stored(&index.0, index.1, &options).entries;
        assert_eq!(entries.iter().map(|entry| (entry.v, entry.p.as_str())).collect::<Vec<_>>(), expected);
    }

    const ONE_TWO_THREE: [(u64, &str); 3] = [(1, r#"{"k":0,"n":1}"#), (2, r#"{"n":2}"#), (3, r#"{"n":3}"#)];

    #[test]
    fn a_replay_repeats_no_entry() {
        check(9, &[&[(1, 1), (2, 2)], &[(1, 1)], &[(2, 2), (3, 3)], &[(3, 3)]], &ONE_TWO_THREE);
    }

    #[test]
    fn a_replayed_transaction_repeats_no_entry() {
        check(9, &[&[(1, 1), (2, 2), (2, 3)], &[(2, 2)], &[(2, 3)]], &ONE_TWO_THREE);
    }

    #[test]
    fn a_replay_within_one_batch_repeats_no_entry() {
        check(9, &[&[(1, 1), (2, 2), (1, 1), (2, 2), (3, 3)]], &ONE_TWO_THREE);
        check(9, &[&[(1, 1)], &[(2, 2), (3, 3), (1, 1), (2, 2), (3, 3)]], &ONE_TWO_THREE);
        check(9, &[&[(1, 1)], &[(2, 2), (2, 3), (2, 2), (2, 3)]], &ONE_TWO_THREE);
    }

    #[test]
    fn going_back_to_an_earlier_value_is_a_change() {
        check(9, &[&[(1, 1)], &[(2, 2)], &[(3, 1)]], &[ONE_TWO_THREE[0], ONE_TWO_THREE[1], (3, r#"{"n":1}"#)]);
    }

    #[test]
    fn the_oldest_entry_kept_holds_the_whole_document() {
        check(2, &[&[(1, 1), (2, 2), (3, 3)]], &[(2, r#"{"k":0,"n":2}"#), (3, r#"{"n":3}"#)]);
    }
}
