//! Sums segments into rows.

use std::{collections::HashMap, ops::Range};

use bson::{RawDocument, rawdoc};
use jiff::tz::TimeZone;
use opgate_event::Value;

use super::{
    Page, Segment, Store, Totals,
    calendar::{DAY, real_start},
    segment::SLOTS,
};
use crate::Result;

/// How many stored groups are cached, so that each is matched against the filters only once.
const REMEMBERED_GROUPS: usize = 200_000;

#[derive(Clone, Debug)]
pub struct Question {
    /// The bucket size, in milliseconds.
    pub size: i64,
    /// Buckets that start in this range are counted.
    pub times: Range<i64>,
    pub group_by: Vec<String>,
    /// A dimension and the labels that it may have.
    pub filters: Vec<(String, Vec<String>)>,
    pub max_rows: usize,
}

#[derive(Debug, Default)]
pub struct Answer {
    /// Each holds the label of every dimension in `group_by`.
    pub groups: Vec<Vec<String>>,
    /// By time, then by group. No count is 0.
    pub rows: Vec<Row>,
}

#[derive(Clone, Debug)]
pub struct Row {
    pub slice: i64,
    /// An index into [`Answer::groups`].
    pub group: usize,
    pub totals: Totals,
}

impl Store {
    /// None if there would be more than `max_rows`.
    pub async fn query(&self, question: &Question) -> Result<Option<Answer>> {
        // A local day is stored under a time that is less than a day from its start.
        let (size, margin) = (question.size, if question.size % DAY == 0 { DAY } else { 0 });
        let expired_until = self.expired_until().await?;
        let lower = question.times.start.max(expired_until.saturating_sub(size)).saturating_sub(margin);
        let (first, upper) = (Page::of(size, lower).0, question.times.end.saturating_add(margin));
        // One snapshot, because merging replaces segments: a plain cursor could see a count twice or not at all.
        let find = rawdoc! {
            "find": self.counts(), "sort": {"start": 1}, "batchSize": 10_000, "readConcern": {"level": "snapshot"},
            "filter": {"size": question.size, "start": {"$gte": first.start, "$lt": upper}},
        };
        let mut cursor = self.mongo.cursor(&self.database, find, None).await?;
        let mut sum = Sum::new(question, &self.zone, expired_until);
        while let Some(batch) = cursor.next_batch().await? {
            for stored in batch {
                if !sum.add(&Segment::read(stored.value())?) {
                    return Ok(None);
                }
            }
        }
        Ok(sum.finish())
    }
}

struct Sum<'q> {
    question: &'q Question,
    answer: Answer,
    indexes: HashMap<Vec<String>, usize>,
    /// For each stored group, its index in the answer, or None if it is filtered out.
    seen: HashMap<Vec<u8>, Option<usize>>,
    zone: &'q TimeZone,
    expired_until: i64,
    page: Option<Page>,
    /// For each slot of the current page, when its bucket starts. None if it is not asked for, or has expired.
    slices: Vec<Option<i64>>,
    /// The totals of the current page, by group and slot.
    open: HashMap<usize, Totals>,
}

impl<'q> Sum<'q> {
    fn new(question: &'q Question, zone: &'q TimeZone, expired_until: i64) -> Self {
        let (answer, indexes, seen, slices, open) = Default::default();
        Self { question, answer, indexes, seen, zone, expired_until, page: None, slices, open }
    }

    /// False once the answer is known to be too long. Segments must come page by page.
    fn add(&mut self, segment: &Segment) -> bool {
        if Some(segment.page) != self.page {
            self.close_page();
            self.open_page(segment.page);
        }
        let mut indexes = vec![None; segment.groups.len()];
        for cell in segment.cells() {
            if self.slices[usize::from(cell.slot)].is_none() {
                continue;
            }
            if let Some(index) = *indexes[cell.group].get_or_insert_with(|| self.index_of(segment.groups[cell.group])) {
                self.open.entry(index << 8 | usize::from(cell.slot)).or_default().add(&cell.totals);
            }
        }
        // Later segments may still take open counts back to 0, hence the slack.
        self.answer.rows.len() + self.open.len() / 4 <= self.question.max_rows
    }

    fn index_of(&mut self, group: &RawDocument) -> Option<usize> {
        if let Some(&index) = self.seen.get(group.as_bytes()) {
            return index;
        }
        // A dimension that was added to the config later is missing from older groups.
        let label = |name: &String| Value::from(group).get(name).and_then(Value::as_str).unwrap_or("null".into());
        let passes = self.question.filters.iter().all(|(name, allowed)| allowed.iter().any(|one| *one == label(name)));
        let index = passes.then(|| {
            let labels: Vec<_> = self.question.group_by.iter().map(|name| label(name).into_owned()).collect();
            *self.indexes.entry(labels).or_insert_with_key(|labels| {
                self.answer.groups.push(labels.clone());
                self.answer.groups.len() - 1
            })
        });
        if self.seen.len() < REMEMBERED_GROUPS {
            self.seen.insert(group.as_bytes().to_vec(), index);
        }
        index
    }

    fn open_page(&mut self, page: Page) {
        let start =
            |slot: i64| real_start(self.zone, page.size, page.start.saturating_add(page.size.saturating_mul(slot)));
        let slice = |slot| {
            Some(start(slot)).filter(|time| self.question.times.contains(time) && start(slot + 1) > self.expired_until)
        };
        (self.page, self.slices) = (Some(page), (0..SLOTS).map(slice).collect());
    }

    fn close_page(&mut self) {
        let row =
            |(key, totals): (usize, Totals)| Some(Row { slice: self.slices[key & 0xff]?, group: key >> 8, totals });
        self.answer.rows.extend(self.open.drain().filter(|cell| cell.1.count != 0).filter_map(row));
    }

    fn finish(mut self) -> Option<Answer> {
        self.close_page();
        let Answer { groups, rows } = &mut self.answer;
        rows.sort_unstable_by_key(|row| (row.slice, &groups[row.group]));
        (rows.len() <= self.question.max_rows).then_some(self.answer)
    }
}
