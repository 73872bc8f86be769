//! Which changes a sink has counted or applied.
//!
//! A queue position cannot tell, because a replay upstream puts a change in the queue again. Nor can a version, which
//! all changes of a transaction share. So the ids of recent changes are stored, one document for a batch, and older
//! ones are known by a range of versions.
//!
//! The id that is stored is [`Event::change_id`], which a switch of readers does not alter. An event that has none is
//! stored under its own id, as every event was in the first release, so both ids are looked up.

use std::collections::HashSet;

use bson::{Binary, DateTime, doc, raw::cstr, rawdoc, spec::BinarySubtype};
use opgate_event::{Event, Value};

use super::{Attempt, Session, SinkStore, session::LEDGER};
use crate::{
    state::RETIRED_FOR,
    statistics::{FORMAT, check_format, damaged},
};

/// In milliseconds. Ids are kept for one to two periods.
const PERIOD: i64 = 5 * 60 * 1000;

/// All but the last field are versions.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Coverage {
    /// Where counting began.
    pub first: i64,
    /// Every change from `first` up to here, and not including it, has been counted or has become a dead letter.
    pub floor: i64,
    /// The highest version in the ledger.
    pub high: i64,
    /// What `high` was when the floor was last raised.
    pub next_floor: i64,
    pub floor_raised: i64,
}

#[derive(Clone, Copy)]
pub struct Entry {
    /// The change id, which is stored, and the event's own id.
    ids: [u128; 2],
    version: i64,
    /// It is a dead letter, which no range of versions covers.
    replayed: bool,
    /// It comes from `opgate replay`. It may have been counted, as after a `seek`, but it begins no range.
    is_history: bool,
}

impl Entry {
    /// A dead letter is recorded under a different id, so that its replay can still be counted.
    pub fn of(event: &Event, rejected: bool) -> Self {
        let ids = [event.change_id().unwrap_or(event.id), event.id].map(|id| if rejected { !id.0 } else { id.0 });
        let is_history = event.is_requested();
        Self { ids, version: version(event), replayed: event.replayed && !is_history, is_history }
    }
}

pub fn version(event: &Event) -> i64 {
    i64::try_from(event.version).unwrap_or(i64::MAX)
}

/// The expiry time for a record that is kept only to detect a late repeat.
pub fn expiry() -> DateTime {
    DateTime::now().saturating_add_duration(RETIRED_FOR)
}

impl Coverage {
    /// Whether the entry is out of order, so that no range covers it: a replay, or a `seek` to before the start.
    fn is_stray(&self, entry: &Entry) -> bool {
        entry.replayed || entry.version < self.first
    }

    /// Whether the entry's id must outlast the floor, until it expires. A change that is counted from history may also be
    /// a dead letter, and only its id can stop the replay of that letter from being counted too.
    fn expires(&self, entry: &Entry) -> bool {
        entry.replayed || (entry.is_history && !self.is_stray(entry))
    }

    /// Raises the floor and returns it, if a period has passed.
    pub fn raise_floor(&mut self, now: i64) -> Option<i64> {
        self.raise_floor_every(PERIOD, now)
    }

    /// The same with another period, in milliseconds.
    pub fn raise_floor_every(&mut self, period: i64, now: i64) -> Option<i64> {
        (now - self.floor_raised >= period).then(|| {
            (self.floor, self.next_floor, self.floor_raised) = (self.next_floor, self.high, now);
            self.floor
        })
    }
}

/// Returns whether each entry is new, and records the new ones as part of the open transaction.
pub async fn enter(
    session: &mut Session<impl SinkStore>,
    coverage: &mut Coverage,
    entries: &[Entry],
) -> Attempt<Vec<bool>> {
    let name = session.store.collection(LEDGER);
    if coverage.first == i64::MAX {
        let in_order = entries.iter().filter(|entry| !entry.replayed && !entry.is_history);
        coverage.first = in_order.map(|entry| entry.version).min().unwrap_or(i64::MAX);
    }
    let open = || entries.iter().filter(|entry| coverage.is_stray(entry) || entry.version >= coverage.floor);
    let mut unseen: HashSet<_> = open().flat_map(|entry| entry.ids).collect();

    let high = coverage.high;
    let doubtful = |stray| open().filter(move |entry| entry.version <= high && entry.replayed == stray);
    let ranges = [false, true].into_iter().filter_map(|stray| span(doubtful(stray)));
    let ranges: Vec<_> = ranges.map(|(low, high)| doc! {"high": {"$gte": low}, "low": {"$lte": high}}).collect();
    if !ranges.is_empty() {
        let strike = |stored: Value| {
            check_format(stored)?;
            for id in stored.get("ids").and_then(Value::as_binary).ok_or_else(damaged)?.1.as_chunks().0 {
                unseen.remove(&u128::from_le_bytes(*id));
            }
            Ok(())
        };
        session.each(&name, doc! {"$or": ranges}, doc! {}, strike).await?;
    }

    let take = |entry: &Entry| {
        let is_new = entry.ids.iter().all(|id| unseen.contains(id));
        for id in &entry.ids {
            unseen.remove(id);
        }
        is_new
    };
    let is_new: Vec<_> = entries.iter().map(take).collect();
    let mut pages = Vec::new();
    for (is_stray, expires) in [(false, false), (false, true), (true, false), (true, true)] {
        let is_of_kind = |entry: &Entry| coverage.is_stray(entry) == is_stray && coverage.expires(entry) == expires;
        let new = entries.iter().zip(&is_new).filter(|(entry, new)| **new && is_of_kind(entry));
        let new: Vec<_> = new.map(|(entry, _)| entry).collect();
        let Some((low, high)) = span(new.iter().copied()) else { continue };
        let ids = Binary {
            subtype: BinarySubtype::Generic,
            bytes: new.iter().flat_map(|new| new.ids[0].to_le_bytes()).collect(),
        };
        let mut page = rawdoc! {"format": FORMAT, "low": low, "high": high, "ids": ids};
        if expires {
            page.append(cstr!("expires"), expiry());
        }
        pages.push(page);
        coverage.high = coverage.high.max(high);
    }
    session.exchange(&name, Vec::new(), pages).await?;
    Ok(is_new)
}

/// Removes the ids that the committed range now covers. Ids from before its start are kept for ever, since nothing else
/// shows that they were counted.
pub async fn prune(session: &Session<impl SinkStore>, Coverage { first, floor, .. }: Coverage) -> Attempt<()> {
    let ledger = session.collection(&session.store.collection(LEDGER));
    let needless = doc! {"high": {"$gte": first, "$lt": floor}, "expires": {"$exists": false}};
    session.store.mongo().wait(ledger.delete_many(needless)).await?;
    Ok(())
}

fn span<'a>(entries: impl Iterator<Item = &'a Entry>) -> Option<(i64, i64)> {
    entries.map(|entry| (entry.version, entry.version)).reduce(|a, b| (a.0.min(b.0), a.1.max(b.1)))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_id_of_a_change_counted_from_history_is_not_pruned() {
        let coverage = Coverage { first: 5, floor: 6, high: 10, next_floor: 0, floor_raised: 0 };
        let history = |version| Entry { ids: [1, 2], version, replayed: false, is_history: true };
        assert!(coverage.expires(&history(7)) && !coverage.expires(&Entry { is_history: false, ..history(7) }));
        assert!(!coverage.expires(&history(4)), "an id from before the first change is kept for ever");
    }

    #[test]
    fn the_floor_trails_by_a_whole_period() {
        let mut coverage = Coverage { first: 1, floor: 0, high: 10, next_floor: 0, floor_raised: 0 };
        assert_eq!(coverage.raise_floor(PERIOD), Some(0));
        coverage.high = 20;
        assert_eq!(coverage.raise_floor(2 * PERIOD - 1), None);
        assert_eq!(coverage.raise_floor(9 * PERIOD), Some(10));
    }
}
