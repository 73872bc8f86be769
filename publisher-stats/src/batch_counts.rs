//! A batch's counts, added up in memory and stored as one segment for each page.

use std::collections::{BTreeMap, HashMap};

use bson::{Bson, RawDocument, RawDocumentBuf, doc};
use opgate_event::Value;
use opgate_mongo::statistics::{Amount, Cell, Page, Segment, Totals, damaged, stored_time};

use crate::transaction::{Attempt, Session};

/// A segment this small is merged whenever its page is written.
const SMALL: i64 = 2048;
/// How many bytes one batch may read to merge. Later batches merge the rest.
const MERGE_BUDGET: i64 = 16 << 20;

#[derive(Default)]
pub struct BatchCounts {
    groups: Vec<RawDocumentBuf>,
    indexes: HashMap<Vec<u8>, usize>,
    /// Totals by group and slot.
    pages: BTreeMap<Page, HashMap<usize, Totals>>,
}

impl BatchCounts {
    pub fn add(&mut self, time: i64, utc_offset: i64, group: &RawDocument, sizes: &[i64], totals: &Totals) {
        let group = self.index_of(group);
        for &size in sizes {
            let (page, slot) = Page::of(size, stored_time(size, time, utc_offset));
            self.pages.entry(page).or_default().entry(group << 8 | usize::from(slot)).or_default().add(totals);
        }
    }

    /// Stores the counts as part of the open transaction, merged with those of their pages' segments that are not much
    /// larger. So a page holds a few segments of doubling sizes, and a cell is rewritten only a few times.
    pub async fn save(mut self, session: &mut Session) -> Attempt<()> {
        self.pages.retain(|_, counts| counts.values().any(|totals| !totals.is_zero()));
        if self.pages.is_empty() {
            return Ok(());
        }
        let name = session.store.counts();
        let merged = self.choose(session, &name).await?;
        if !merged.is_empty() {
            session.each(&name, doc! {"_id": {"$in": &merged}}, doc! {}, |stored| self.absorb(stored)).await?;
        }
        let cell = |(key, totals): (usize, Totals)| Cell { group: key >> 8, slot: key as u8, totals };
        let write = |(page, counts): (_, HashMap<_, _>)| {
            Segment::write(page, &self.groups, counts.into_iter().map(cell).collect())
        };
        Ok(session.exchange(&name, merged, self.pages.into_iter().flat_map(write).collect()).await?)
    }

    /// The ids of the segments to merge.
    async fn choose(&self, session: &mut Session, name: &str) -> Attempt<Vec<Bson>> {
        let pages: Vec<_> = self.pages.keys().collect();
        let of_size = |pages: &[&Page]| {
            doc! {"size": pages[0].size, "start": {"$in": pages.iter().map(|page| page.start).collect::<Vec<_>>()}}
        };
        let filter = doc! {"$or": pages.chunk_by(|a, b| a.size == b.size).map(of_size).collect::<Vec<_>>()};
        let mut stored = Vec::new();
        let list = |segment: Value| {
            let id = segment.get("_id").and_then(|id| id.to_raw_bson().as_object_id());
            let (bytes, id) = segment.get("bytes").and_then(Value::as_i64).zip(id).ok_or_else(damaged)?;
            stored.push((Page::read(segment)?, bytes, id));
            Ok(())
        };
        session.each(name, filter, doc! {"size": 1, "start": 1, "bytes": 1}, list).await?;
        stored.sort_unstable();

        let group_bytes = self.groups.iter().map(|group| group.as_bytes().len()).sum::<usize>() / self.groups.len();
        let (mut chosen, mut budget) = (Vec::new(), MERGE_BUDGET);
        for segments in stored.chunk_by(|a, b| a.0 == b.0) {
            let cells = self.pages.get(&segments[0].0);
            let sum_bytes: usize = cells.into_iter().flatten().map(|cell| cell.1.sums.len() * Amount::BYTES).sum();
            let cells = cells.map_or(0, HashMap::len);
            let mut gathered = (cells * Cell::BYTES + sum_bytes + cells.min(self.groups.len()) * group_bytes) as i64;
            for &(_, bytes, id) in segments {
                if bytes <= SMALL.max(2 * gathered).min(budget) {
                    (gathered, budget) = (gathered + bytes, budget - bytes);
                    chosen.push(id.into());
                }
            }
        }
        Ok(chosen)
    }

    fn absorb(&mut self, stored: Value) -> opgate_mongo::Result<()> {
        let segment = Segment::read(stored)?;
        let indexes: Vec<_> = segment.groups.iter().map(|group| self.index_of(group)).collect();
        let counts = self.pages.entry(segment.page).or_default();
        for cell in segment.cells() {
            counts.entry(indexes[cell.group] << 8 | usize::from(cell.slot)).or_default().add(&cell.totals);
        }
        Ok(())
    }

    fn index_of(&mut self, group: &RawDocument) -> usize {
        self.indexes.get(group.as_bytes()).copied().unwrap_or_else(|| {
            self.indexes.insert(group.as_bytes().to_vec(), self.groups.len());
            self.groups.push(group.to_owned());
            self.groups.len() - 1
        })
    }
}
