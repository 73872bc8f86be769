//! Tells whether a 404 to a DELETE means that the resource is gone, or comes from a gateway that routes nothing.

use std::{
    collections::HashMap,
    sync::{Mutex, MutexGuard, PoisonError},
    time::{Duration, Instant},
};

use url::Url;

/// Longer than the pause between the probes of an outage.
const DOUBT_FOR: Duration = Duration::from_secs(12);

/// When each host last gave such an answer to another method, if it has accepted none since.
#[derive(Default)]
pub struct Gateways(Mutex<HashMap<String, Instant>>);

impl Gateways {
    pub fn note_failure(&self, url: &Url) {
        let mut hosts = self.hosts();
        hosts.retain(|_, failed| failed.elapsed() < DOUBT_FOR);
        hosts.insert(url.origin().ascii_serialization(), Instant::now());
    }

    pub fn note_success(&self, url: &Url) {
        let mut hosts = self.hosts();
        if !hosts.is_empty() {
            hosts.remove(&url.origin().ascii_serialization());
        }
    }

    pub fn is_in_doubt(&self, url: &Url) -> bool {
        self.hosts().get(&url.origin().ascii_serialization()).is_some_and(|failed| failed.elapsed() < DOUBT_FOR)
    }

    fn hosts(&self) -> MutexGuard<'_, HashMap<String, Instant>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
