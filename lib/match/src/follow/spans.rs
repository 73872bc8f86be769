//! The ranges of versions in which one `_id` was followed.
//!
//! A flag would not do: the state is written before the events are forwarded, so after a crash it is ahead of the
//! events that come again. They must get the same decision as the first time.

use bson::{RawArrayBuf, RawDocument, RawDocumentBuf, rawdoc};
use opgate_event::Op;
use opgate_mongo::state::RETIRED_FOR;

/// Past this many spans, the two oldest are merged. A replay may then deliver more than the first run did, never less.
const MOST: usize = 64;
const OPEN: u64 = i64::MAX as u64;

/// Sorted ranges that do not overlap. Each includes its first and its last version; only the newest can be open.
#[derive(Debug, Default, PartialEq)]
pub(super) struct Spans(Vec<(u64, u64)>);

impl Spans {
    pub fn cover(&self, version: u64) -> bool {
        self.0.iter().any(|&(first, last)| (first..=last).contains(&version))
    }

    pub fn is_open(&self) -> bool {
        self.0.last().is_some_and(|&(_, last)| last == OPEN)
    }

    /// True if anything has changed.
    pub fn apply(&mut self, op: Op, version: u64, matched: bool) -> bool {
        let before = self.0.last().copied();
        if let Some((first, last @ OPEN)) = self.0.last_mut() {
            // An insert is a new document, so it ends the span even if the previous document's delete was not seen.
            if (op == Op::Delete && *first <= version) || (op == Op::Insert && *first < version) {
                *last = version;
            }
        }
        if matched && op != Op::Delete {
            match self.0.last_mut() {
                // One transaction ended the span and then matched again, so reopen the span.
                Some((_, last)) if *last == version => *last = OPEN,
                Some((_, last)) if *last > version => {}
                _ => self.begin(version),
            }
        }
        self.0.last().copied() != before
    }

    fn begin(&mut self, version: u64) {
        self.0.retain(|&(_, last)| (version - last) >> 32 < RETIRED_FOR.as_secs());
        if self.0.len() >= MOST {
            self.0[0].0 = self.0.remove(0).0;
        }
        self.0.push((version, OPEN));
    }

    pub fn to_record(&self) -> RawDocumentBuf {
        let span = |&(first, last): &(u64, u64)| rawdoc! {"first": first as i64, "last": last as i64};
        rawdoc! {"spans": self.0.iter().map(span).collect::<RawArrayBuf>()}
    }

    pub fn from_record(record: &RawDocument) -> Option<Self> {
        let span = |span: &RawDocument| Some((span.get_i64("first").ok()? as u64, span.get_i64("last").ok()? as u64));
        let items = record.get_array("spans").ok()?.into_iter();
        items.map(|item| span(item.ok()?.as_document()?)).collect::<Option<_>>().map(Self)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// An op, its version, and whether the document matches.
    type Change = (Op, u64, bool);

    /// One `_id` that is inserted and deleted many times, where some changes share a transaction.
    fn history(random: &mut fastrand::Rng, length: usize, transactions: bool) -> Vec<Change> {
        let (mut exists, mut version) = (false, 1);
        let change = |_| {
            let op = if exists { [Op::Update, Op::Update, Op::Delete][random.usize(..3)] } else { Op::Insert };
            exists = op != Op::Delete;
            version += u64::from(!transactions || random.bool());
            (op, version, exists && random.u8(..3) == 0)
        };
        (0..length).map(change).collect()
    }

    fn delivered(spans: &mut Spans, changes: &[Change]) -> Vec<bool> {
        let deliver = |&(op, version, matched): &Change| {
            let followed = op != Op::Insert && spans.cover(version);
            spans.apply(op, version, matched);
            matched || followed
        };
        changes.iter().map(deliver).collect()
    }

    fn by_a_flag(changes: &[Change]) -> Vec<bool> {
        let deliver = |flag: &mut bool, &(op, _, matched): &Change| {
            let delivered = *flag || matched;
            *flag = delivered && op != Op::Delete;
            Some(delivered)
        };
        changes.iter().scan(false, deliver).collect()
    }

    #[test]
    fn a_replay_from_anywhere_loses_nothing() {
        for seed in 0..600 {
            let mut random = fastrand::Rng::with_seed(seed);
            let (length, transactions) = (if seed < 4 { 800 } else { 24 }, seed % 2 == 0);
            let changes = history(&mut random, length, transactions);
            let (expected, mut spans, mut reached) = (by_a_flag(&changes), Spans::default(), 0);
            while reached < length {
                spans = Spans::from_record(&spans.to_record()).unwrap();
                let from = random.usize(..=reached);
                reached = random.usize(reached + 1..=length);
                let got = delivered(&mut spans, &changes[from..reached]);
                assert!(got.iter().zip(&expected[from..]).all(|(got, expected)| got >= expected), "seed {seed}");
                assert!(transactions || length > MOST || got == expected[from..reached], "seed {seed}");
                assert!(spans.0.len() <= MOST);
            }
        }
    }
}
