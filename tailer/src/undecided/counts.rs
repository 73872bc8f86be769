//! How many updates each route could not decide. It is part of the checkpoint, and `status` shows it.

use std::collections::HashMap;

use opgate_bus::now_ms;
use opgate_proto::bus::UndecidedUpdates;

/// A count is dropped once it has not risen for this long.
const KEPT_FOR_MILLIS: i64 = 7 * 24 * 3600 * 1000;

#[derive(Default)]
pub(crate) struct Counts(Vec<UndecidedUpdates>);

impl Counts {
    pub(crate) fn restore(stored: Vec<UndecidedUpdates>) -> Self {
        Self(stored)
    }

    pub(crate) fn stored(&self) -> Vec<UndecidedUpdates> {
        self.0.iter().filter(|entry| is_recent(entry)).cloned().collect()
    }

    pub(crate) fn by_route(&self) -> HashMap<String, u64> {
        self.stored().into_iter().map(|entry| (entry.route, entry.count)).collect()
    }

    pub(super) fn add(&mut self, route: &str) {
        match self.0.iter_mut().find(|entry| entry.route == route && is_recent(entry)) {
            Some(entry) => (entry.count, entry.last_time) = (entry.count + 1, now_ms()),
            None => self.0.push(UndecidedUpdates { route: route.to_owned(), count: 1, last_time: now_ms() }),
        }
    }
}

fn is_recent(entry: &UndecidedUpdates) -> bool {
    now_ms() - entry.last_time < KEPT_FOR_MILLIS
}
