//! How long this process can be sure that a lease is its own, by its own clock.

use std::{
    sync::{Arc, Mutex, PoisonError},
    task::Poll,
};

use futures::FutureExt;
use tokio::time::Instant;

/// Once the deadline has passed, it cannot be extended.
#[derive(Clone)]
pub(crate) struct LeaseDeadline(Arc<Mutex<Instant>>);

impl LeaseDeadline {
    pub fn until(end: Instant) -> Self {
        Self(Arc::new(Mutex::new(end)))
    }

    pub fn end(&self) -> Instant {
        *self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn holds(&self) -> bool {
        let end = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        Instant::now() < *end
    }

    pub fn extend(&self, to: Instant) {
        let mut end = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        if Instant::now() < *end {
            *end = to;
        }
    }

    /// Checks the deadline before every poll of `work`, so a process that wakes from a freeze does no more of it. After
    /// the deadline the future stays pending until the lease's holder drops it.
    pub fn guard<F: Future>(&self, work: F) -> impl Future<Output = F::Output> + use<F> {
        let (lease_deadline, work) = (self.clone(), Box::pin(work));
        async move { lease_deadline.guard_pinned(work).await }
    }

    /// Like [`Self::guard`], for a future that is already pinned.
    pub fn guard_pinned<F: Future + Unpin>(&self, mut work: F) -> impl Future<Output = F::Output> {
        std::future::poll_fn(move |context| if self.holds() { work.poll_unpin(context) } else { Poll::Pending })
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    #[test]
    fn a_lapsed_lease_runs_nothing_and_cannot_be_revived() {
        let later = Instant::now() + Duration::from_secs(3600);
        assert_eq!(LeaseDeadline::until(later).guard(async { 1 }).now_or_never(), Some(1));
        let lapsed = LeaseDeadline::until(Instant::now());
        lapsed.extend(later);
        assert_eq!(lapsed.guard(async { 1 }).now_or_never(), None);
    }
}
