//! Counts and sums packed into one document.

use std::{
    collections::{BTreeSet, HashMap},
    sync::Arc,
};

use bson::{Binary, RawArrayBuf, RawDocument, RawDocumentBuf, raw::cstr, rawdoc, spec::BinarySubtype};
use opgate_event::Value;

use super::{Amount, FORMAT, FORMAT_WITH_SUMS, Totals, check_format, damaged};
use crate::Result;

/// The buckets in a page.
pub(super) const SLOTS: i64 = 256;
const MAX_SEGMENT_BYTES: usize = 2 << 20;

/// Consecutive buckets of one size. Both fields are in milliseconds.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Page {
    pub size: i64,
    pub start: i64,
}

/// What is added to the totals of one bucket and group. It is negative for documents that left.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Cell {
    /// An index into a list of groups, each of which is a document from dimension to label.
    pub group: usize,
    pub slot: u8,
    pub totals: Totals,
}

/// A stored document, read in place.
pub struct Segment<'a> {
    pub page: Page,
    pub groups: Vec<&'a RawDocument>,
    cells: &'a [u8],
    sum_names: Vec<Arc<str>>,
    /// For each cell, an amount for each name.
    sums: &'a [u8],
}

impl Cell {
    /// Stored, it is the slot, the group in three bytes, and the count in eight.
    pub const BYTES: usize = 12;
}

impl Page {
    /// The page and the slot of the bucket that holds this time.
    pub fn of(size: i64, time: i64) -> (Self, u8) {
        let bucket = time.div_euclid(size);
        let start = (bucket.div_euclid(SLOTS) * SLOTS).saturating_mul(size);
        (Self { size, start }, bucket.rem_euclid(SLOTS) as u8)
    }

    /// When a bucket starts.
    pub fn slice(self, slot: u8) -> i64 {
        self.start.saturating_add(self.size.saturating_mul(slot.into()))
    }

    /// The page of a stored segment.
    pub fn read(stored: Value<'_>) -> Result<Self> {
        let number = |name| stored.get(name).and_then(Value::as_i64).ok_or_else(damaged);
        Ok(Self { size: number("size")?, start: number("start")? })
    }
}

impl<'a> Segment<'a> {
    pub fn read(stored: Value<'a>) -> Result<Self> {
        check_format(stored)?;
        let groups = stored.get("groups").and_then(|groups| groups.items().map(Value::as_document).collect());
        let (_, cells) = stored.get("cells").and_then(Value::as_binary).ok_or_else(damaged)?;
        let names = stored.get("sum_names").into_iter().flat_map(Value::items);
        let sum_names: Vec<Arc<str>> = names.filter_map(|name| Some(name.as_str()?.into())).collect();
        let sums = stored.get("sums").and_then(Value::as_binary).map_or(&[][..], |(_, sums)| sums);
        let segment = Self { page: Page::read(stored)?, groups: groups.ok_or_else(damaged)?, cells, sum_names, sums };
        let has_group =
            |&[_, a, b, c, ..]: &[u8; Cell::BYTES]| (u32::from_le_bytes([a, b, c, 0]) as usize) < segment.groups.len();
        let is_whole = cells.as_chunks::<{ Cell::BYTES }>().0.iter().all(has_group)
            && sums.len() == cells.len() / Cell::BYTES * segment.sum_names.len() * Amount::BYTES
            && sums.chunks(Amount::BYTES).all(|bytes| Amount::from_bytes(bytes).is_some());
        if is_whole { Ok(segment) } else { Err(damaged()) }
    }

    pub fn cells(&self) -> impl Iterator<Item = Cell> {
        let mut amounts = self.sums.chunks(Amount::BYTES).filter_map(Amount::from_bytes);
        self.cells.as_chunks::<{ Cell::BYTES }>().0.iter().map(move |&[slot, a, b, c, count @ ..]| {
            let sums = self.sum_names.iter().cloned().zip(&mut amounts).collect();
            let totals = Totals { count: i64::from_le_bytes(count), sums };
            Cell { group: u32::from_le_bytes([a, b, c, 0]) as usize, slot, totals }
        })
    }

    /// The documents to store: none if every total is 0, and several if one would be large.
    pub fn write(page: Page, groups: &[RawDocumentBuf], mut cells: Vec<Cell>) -> Vec<RawDocumentBuf> {
        cells.retain(|cell| !cell.totals.is_zero());
        let names: BTreeSet<_> = cells.iter().flat_map(|cell| &cell.totals.sums).map(|sum| sum.0.clone()).collect();
        cells.sort_unstable_by_key(|cell| (cell.group, cell.slot));
        let mut cells = cells.into_iter().peekable();
        let mut segments = Vec::new();
        while cells.peek().is_some() {
            let (mut indexes, mut listed, mut bytes) = (HashMap::new(), RawArrayBuf::new(), Vec::new());
            let mut sums = Vec::new();
            while bytes.len() + sums.len() + listed.as_bytes().len() < MAX_SEGMENT_BYTES
                && let Some(cell) = cells.next()
            {
                let next = indexes.len() as u32;
                let index = *indexes.entry(cell.group).or_insert_with(|| {
                    listed.push(&*groups[cell.group]);
                    next
                });
                bytes.extend((index << 8 | u32::from(cell.slot)).to_le_bytes());
                bytes.extend(cell.totals.count.to_le_bytes());
                sums.extend(names.iter().flat_map(|name| cell.totals.sum(name).to_bytes()));
            }
            let format = if names.is_empty() { FORMAT } else { FORMAT_WITH_SUMS };
            let mut segment = rawdoc! {
                "format": format, "size": page.size, "start": page.start,
                "bytes": (bytes.len() + sums.len() + listed.as_bytes().len()) as i64,
                "groups": listed, "cells": Binary { subtype: BinarySubtype::Generic, bytes },
            };
            if !names.is_empty() {
                segment.append(cstr!("sum_names"), names.iter().map(|name| &**name).collect::<RawArrayBuf>());
                segment.append(cstr!("sums"), Binary { subtype: BinarySubtype::Generic, bytes: sums });
            }
            segments.push(segment);
        }
        segments
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_bucket_is_aligned_to_the_epoch_on_both_sides_of_it() {
        for (time, slice) in [(0, 0), (299_999, 0), (-1, -300_000), (1_772_360_100_123, 1_772_360_100_000)] {
            let (page, slot) = Page::of(300_000, time);
            assert_eq!(page.slice(slot), slice);
        }
    }

    #[test]
    fn cells_survive_being_split_over_segments() {
        let groups: Vec<_> = (0..3000).map(|n| rawdoc! {"d": format!("{n:01000}")}).collect();
        let sums = |n| vec![("total".into(), Amount::parse(&format!("{}.0", n % 7)).unwrap())];
        let cell = |n| Cell { group: n, slot: n as u8, totals: Totals { count: n as i64 - 7, sums: sums(n) } };
        let cells: Vec<_> = (0..3000).map(cell).collect();
        let stored = Segment::write(Page { size: 1000, start: 0 }, &groups, cells.clone());
        let segments: Vec<_> = stored.iter().map(|stored| Segment::read(Value::from(&**stored)).unwrap()).collect();
        let read =
            segments.iter().flat_map(|from| from.cells().map(|cell| (from.groups[cell.group], cell.slot, cell.totals)));
        let written = cells
            .iter()
            .filter(|cell| !cell.totals.is_zero())
            .map(|cell| (&*groups[cell.group], cell.slot, cell.totals.clone()));
        assert!(stored.len() > 1 && read.eq(written));
    }
}
