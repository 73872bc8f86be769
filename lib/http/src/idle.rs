//! The connections that are kept for the next request. Dropping one closes it.

use std::{
    collections::{BTreeMap, HashMap, VecDeque},
    time::{Duration, Instant},
};

use crate::shares::Host;

const IDLE_TIME: Duration = Duration::from_secs(90);

pub struct Idle<C> {
    /// Oldest first. No list is empty.
    of_hosts: HashMap<Host, VecDeque<Entry<C>>, foldhash::fast::RandomState>,
    /// Each host's oldest entry, keyed by [`Entry::number`]. Most requests do not change it.
    oldest: BTreeMap<u64, (Host, Instant)>,
    count: usize,
    next: u64,
}

struct Entry<C> {
    /// Increases with each `put`, so the lowest has been idle longest.
    number: u64,
    since: Instant,
    connection: C,
}

impl<C> Idle<C> {
    pub fn new() -> Self {
        Self { of_hosts: HashMap::default(), oldest: BTreeMap::new(), count: 0, next: 0 }
    }

    pub fn put(&mut self, host: Host, connection: C, now: Instant) {
        (self.next, self.count) = (self.next + 1, self.count + 1);
        let entries = self.of_hosts.entry(host).or_default();
        if entries.is_empty() {
            self.oldest.insert(self.next, (host, now));
        }
        entries.push_back(Entry { number: self.next, since: now, connection });
    }

    /// The host's most recently used one, so that those it no longer needs expire.
    pub fn take(&mut self, host: Host, now: Instant) -> Option<C> {
        self.trim(usize::MAX, now);
        let entries = self.of_hosts.get_mut(&host)?;
        let Entry { number, connection, .. } = entries.pop_back()?;
        self.count -= 1;
        if entries.is_empty() {
            self.of_hosts.remove(&host);
            self.oldest.remove(&number);
        }
        Some(connection)
    }

    /// Closes those that have expired, and the oldest until at most `most` are left.
    pub fn trim(&mut self, most: usize, now: Instant) {
        while let Some(oldest) = self.oldest.first_entry()
            && (self.count > most || now.duration_since(oldest.get().1) > IDLE_TIME)
        {
            let (host, _) = oldest.remove();
            let entries = self.of_hosts.get_mut(&host).expect("a host with an oldest entry has a list");
            entries.pop_front();
            self.count -= 1;
            match entries.front() {
                Some(next) => _ = self.oldest.insert(next.number, (host, next.since)),
                None => _ = self.of_hosts.remove(&host),
            }
        }
    }

    pub fn close_pool(&mut self, pool: u64) {
        self.of_hosts.retain(|host, _| host.pool != pool);
        self.oldest.retain(|_, (host, _)| host.pool != pool);
        self.count = self.of_hosts.values().map(VecDeque::len).sum();
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn the_newest_is_used_again_and_the_oldest_is_closed() {
        let (mut idle, now, [a, b]) = (Idle::new(), Instant::now(), [1, 2].map(|origin| Host { pool: 0, origin }));
        for (host, name) in [(a, "a1"), (b, "b1"), (a, "a2"), (a, "a3")] {
            idle.put(host, name, now);
        }
        idle.trim(3, now);
        assert_eq!([a; 3].map(|host| idle.take(host, now)), [Some("a3"), Some("a2"), None]);
        assert_eq!(idle.take(b, now + IDLE_TIME * 2), None);
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: proptest::test_runner::RngSeed::Fixed(1), ..Default::default() })]
        #[test]
        fn it_behaves_like_one_list_in_order_of_age(steps in prop::collection::vec((0..8, 0..4_u64, 0..20_u64), 0..80)) {
            let (mut idle, mut list, mut now) = (Idle::new(), Vec::<(Host, Instant, usize)>::new(), Instant::now());
            for (connection, (action, origin, seconds)) in steps.into_iter().enumerate() {
                let host = Host { pool: origin % 2, origin };
                now += Duration::from_secs(seconds);
                list.retain(|(_, since, _)| now - *since <= IDLE_TIME);
                match action {
                    0 => {
                        idle.close_pool(host.pool);
                        list.retain(|(other, ..)| other.pool != host.pool);
                    }
                    1 => {
                        idle.trim(2, now);
                        list.drain(..list.len().saturating_sub(2));
                    }
                    2 | 3 => {
                        let newest = list.iter().rposition(|(other, ..)| *other == host);
                        prop_assert_eq!(idle.take(host, now), newest.map(|at| list.remove(at).2));
                    }
                    _ => {
                        idle.put(host, connection, now);
                        list.push((host, now, connection));
                    }
                }
            }
        }
    }
}
