//! The connections that are kept for the next request. Dropping one closes it.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::{Duration, Instant},
};

use crate::shares::Host;

const IDLE_TIME: Duration = Duration::from_secs(90);

pub struct Idle<C> {
    /// By a number that rises, so the first has been idle longest.
    connections: BTreeMap<u64, (Host, Instant, C)>,
    of_hosts: BTreeSet<(Host, u64)>,
    next: u64,
}

impl<C> Idle<C> {
    pub fn new() -> Self {
        Self { connections: BTreeMap::new(), of_hosts: BTreeSet::new(), next: 0 }
    }

    pub fn put(&mut self, host: Host, connection: C, now: Instant) {
        self.next += 1;
        self.connections.insert(self.next, (host, now, connection));
        self.of_hosts.insert((host, self.next));
    }

    /// The host's most recently used one, so that those it no longer needs expire.
    pub fn take(&mut self, host: Host, now: Instant) -> Option<C> {
        self.trim(usize::MAX, now);
        let newest = *self.of_hosts.range((host, 0)..=(host, u64::MAX)).next_back()?;
        self.of_hosts.remove(&newest);
        self.connections.remove(&newest.1).map(|(.., connection)| connection)
    }

    /// Closes those that have expired, and the oldest until at most `most` are left.
    pub fn trim(&mut self, most: usize, now: Instant) {
        while let Some((&number, &(host, since, _))) = self.connections.first_key_value()
            && (self.connections.len() > most || now.duration_since(since) > IDLE_TIME)
        {
            self.connections.remove(&number);
            self.of_hosts.remove(&(host, number));
        }
    }

    pub fn close_pool(&mut self, pool: u64) {
        self.connections.retain(|_, (host, ..)| host.pool != pool);
        self.of_hosts.retain(|(host, _)| host.pool != pool);
    }
}

#[cfg(test)]
mod tests {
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
}
