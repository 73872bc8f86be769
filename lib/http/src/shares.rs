//! Decides who may use the next connection of the budget. No I/O.
//!
//! A request to a hanging endpoint cannot be taken back, so fairness has to come from connections that are kept free.
//! The more a pool or a host holds, the emptier the budget must be before it gets another.

use std::collections::VecDeque;

type HashMap<K, V> = std::collections::HashMap<K, V, foldhash::fast::RandomState>;

/// One host of one pool.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Host {
    pub pool: u64,
    pub origin: u64,
}

/// A pool or host that holds less than this part of the budget is served from the connections that are kept free.
const SHARES: usize = 80;

/// `W` is a request that waits.
pub struct Shares<W> {
    size: usize,
    busy: usize,
    of_pools: HashMap<u64, usize>,
    of_hosts: HashMap<Host, usize>,
    /// Each with its number of arrival. No list is empty.
    waiting: HashMap<Host, VecDeque<(u64, W)>>,
    arrivals: u64,
}

impl<W> Shares<W> {
    pub fn new(size: usize) -> Self {
        let (of_pools, of_hosts, waiting) = Default::default();
        Self { size, busy: 0, of_pools, of_hosts, waiting, arrivals: 0 }
    }

    pub fn size(&self) -> usize {
        self.size
    }

    /// The connections that no request is using.
    pub fn unused(&self) -> usize {
        self.size - self.busy
    }

    pub fn try_take(&mut self, host: Host) -> bool {
        let may_take = self.may_take(host);
        if may_take {
            self.busy += 1;
            *self.of_pools.entry(host.pool).or_default() += 1;
            *self.of_hosts.entry(host).or_default() += 1;
        }
        may_take
    }

    pub fn wait(&mut self, host: Host, request: W) {
        self.arrivals += 1;
        self.waiting.entry(host).or_default().push_back((self.arrivals, request));
    }

    /// Gives a connection back, and returns the waiting requests that have now taken one.
    pub fn release(&mut self, host: Host, is_wanted: impl Fn(&W) -> bool) -> Vec<(Host, W)> {
        self.busy -= 1;
        decrement(&mut self.of_pools, host.pool);
        decrement(&mut self.of_hosts, host);
        let mut served = Vec::new();
        while let Some((host, request)) = self.next_in_line() {
            if is_wanted(&request) && self.try_take(host) {
                served.push((host, request));
            }
        }
        served
    }

    /// Whoever holds least goes first, and then whoever came first.
    fn next_in_line(&mut self) -> Option<(Host, W)> {
        let allowed = self.waiting.iter().filter(|(host, _)| self.may_take(**host));
        let host = *allowed.min_by_key(|(host, line)| (self.held(**host), line[0].0))?.0;
        let line = self.waiting.get_mut(&host)?;
        let (_, request) = line.pop_front()?;
        if line.is_empty() {
            self.waiting.remove(&host);
        }
        Some((host, request))
    }

    fn may_take(&self, host: Host) -> bool {
        let share = (self.size / SHARES).max(2);
        let ceiling = match self.held(host) {
            (0, _) => self.size,
            (of_pool, _) if of_pool < share => self.size * 7 / 8,
            (_, 0) => self.size * 5 / 8,
            (_, of_host) if of_host < share => self.size / 2,
            _ => self.size / 3,
        };
        self.busy < ceiling
    }

    /// By the host's pool, and by the host itself.
    fn held(&self, host: Host) -> (usize, usize) {
        (self.of_pools.get(&host.pool).copied().unwrap_or(0), self.of_hosts.get(&host).copied().unwrap_or(0))
    }
}

fn decrement<K: Eq + std::hash::Hash>(counts: &mut HashMap<K, usize>, key: K) {
    match counts.get_mut(&key) {
        Some(count) if *count > 1 => *count -= 1,
        _ => drop(counts.remove(&key)),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The budget under a limit of 1,024 open files.
    const SIZE: usize = 640;

    fn take_all(shares: &mut Shares<()>, pool: u64, origin: u64) -> usize {
        std::iter::from_fn(|| shares.try_take(Host { pool, origin }).then_some(())).count()
    }

    #[test]
    fn forty_hanging_sinks_leave_a_share_for_the_next() {
        let mut shares = Shares::new(SIZE);
        (0..40).for_each(|pool| _ = take_all(&mut shares, pool, 0));
        assert_eq!(take_all(&mut shares, 40, 0), SIZE / SHARES);
    }

    #[test]
    fn hanging_hosts_leave_a_connection_for_their_sinks_next_host_and_a_share_for_other_sinks() {
        let mut shares = Shares::new(SIZE);
        assert!((0..90).all(|origin| take_all(&mut shares, 0, origin) > 0));
        (90..5000).for_each(|origin| _ = take_all(&mut shares, 0, origin));
        assert_eq!(take_all(&mut shares, 1, 0), SIZE / SHARES);
    }

    #[test]
    fn the_budget_is_never_exceeded() {
        let mut shares = Shares::new(SIZE);
        assert_eq!((0..5000).map(|pool| take_all(&mut shares, pool, 0)).sum::<usize>(), SIZE);
    }

    #[test]
    fn busy_sinks_end_with_equal_parts() {
        let (mut shares, mut in_flight) = (Shares::new(SIZE), VecDeque::new());
        let hosts = [0, 1, 2].map(|pool| Host { pool, origin: 0 });
        for host in hosts {
            in_flight.extend(std::iter::repeat_n(host, take_all(&mut shares, host.pool, 0)));
            (0..1000).for_each(|_| shares.wait(host, ()));
        }
        for _ in 0..1000 {
            let finished = in_flight.pop_front().unwrap();
            in_flight.extend(shares.release(finished, |()| true).into_iter().map(|(host, ())| host));
        }
        assert_eq!(hosts.map(|host| shares.held(host).0), [SIZE / 9; 3]);
    }

    #[test]
    fn a_request_that_gave_up_takes_nothing() {
        let (mut shares, host) = (Shares::new(1), Host { pool: 0, origin: 0 });
        assert!(shares.try_take(host));
        shares.wait(host, "gone");
        shares.wait(host, "waiting");
        assert_eq!(shares.release(host, |request| *request != "gone"), [(host, "waiting")]);
    }
}
