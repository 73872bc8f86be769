//! Sizes the buckets and the streams of dead letters, in an account that limits storage.
//!
//! A stream reserves its whole size, so these begin small and grow before they are full. They must never be nearly full:
//! NATS 2.9 leaves a message's own overhead out when it decides whether the message fits, and then deletes the oldest
//! messages to get back under the size. Several processes write to each stream, so each measures it again after writing
//! a small share of the size, and none writes to a stream that is three quarters full.

use std::{
    collections::HashMap,
    sync::{
        Arc, Mutex, PoisonError,
        atomic::{AtomicU64, Ordering},
    },
    time::Instant,
};

use async_nats::jetstream::stream::Config;
use serde_json::{Value, json};

use super::mebibytes;
use crate::{Fault, nats::Nats, refusals::refused};

pub(super) const FIRST_SIZE: u64 = 4 << 20;
/// A process measures a stream again after writing this share of its size.
const SHARES: u64 = 64;
/// The same for a stream that has no size, and may be given one.
const UNSIZED_ALLOWANCE: u64 = 16 << 20;

/// By stream.
#[derive(Default)]
pub(crate) struct Allowances(Mutex<HashMap<String, Arc<Allowance>>>);

#[derive(Default)]
struct Allowance {
    /// What this process may write before it measures the stream again.
    left: tokio::sync::Mutex<u64>,
    /// What it is writing now, which a measurement may not include.
    in_flight: AtomicU64,
}

/// Room in a stream. Keep it until the writes have been answered.
pub(crate) struct Reservation(Arc<Allowance>, u64);

impl Drop for Reservation {
    fn drop(&mut self) {
        self.0.in_flight.fetch_sub(self.1, Ordering::Relaxed);
    }
}

impl Nats {
    /// Creates a stream whose size is not in the config, or brings its replicas up to date.
    pub async fn provide_growing(&self, config: Config) -> Result<(), Fault> {
        let (name, replicas, read_at) = (&config.name, config.num_replicas, Instant::now());
        let (exists, mut wanted, held) = match self.call(format!("STREAM.INFO.{name}"), Value::Null).await? {
            None => (false, json!(config), 0),
            Some(info) if info["config"]["num_replicas"] == replicas => return Ok(()),
            Some(mut info) => (true, info["config"].take(), info["state"]["bytes"].as_u64().unwrap_or_default()),
        };
        wanted["num_replicas"] = replicas.into();
        if size_in(&wanted).is_none() {
            wanted["max_bytes"] = self.first_size(replicas).await.map_or(json!(-1), |size| json!(size.max(4 * held)));
        }
        if exists {
            return self.update_stream(wanted, read_at).await?.map(drop).map_err(refused);
        }
        self.call(format!("STREAM.CREATE.{name}"), wanted).await.map(drop)
    }

    /// Call it before each write to such a stream. `bytes` includes what NATS adds to each message.
    pub async fn reserve(&self, stream: &str, bytes: u64) -> Result<Reservation, Fault> {
        let allowance = self.allowances.of(stream);
        let mut left = allowance.left.lock().await;
        *left = match left.checked_sub(bytes) {
            Some(rest) => rest,
            None => self.make_room(stream, bytes + allowance.in_flight.load(Ordering::Relaxed)).await?,
        };
        allowance.in_flight.fetch_add(bytes, Ordering::Relaxed);
        Ok(Reservation(allowance.clone(), bytes))
    }

    /// Makes room for `more` bytes, and returns the allowance beyond them.
    async fn make_room(&self, stream: &str, more: u64) -> Result<u64, Fault> {
        let read_at = Instant::now();
        let Some(info) = self.call(format!("STREAM.INFO.{stream}"), Value::Null).await? else { return Ok(0) };
        let Some(size) = size_in(&info["config"]) else { return Ok(UNSIZED_ALLOWANCE) };
        let needed = info["state"]["bytes"].as_u64().unwrap_or_default() + more;
        let (ample, least) = ((2 * needed).next_power_of_two(), (needed * 4 / 3).next_multiple_of(1 << 20));
        if 2 * needed <= size {
            return Ok(size / SHARES);
        }
        let resize = |size: u64| {
            let mut config = info["config"].clone();
            config["max_bytes"] = size.into();
            self.update_stream(config, read_at)
        };
        if matches!(resize(ample).await, Ok(Ok(_))) || needed * 4 / 3 <= size {
            return Ok(size / SHARES);
        }
        let Err(error) = resize(least).await? else { return Ok(size / SHARES) };
        Err(Fault::new(format!("the NATS stream {stream} cannot grow beyond {}: {error}", mebibytes(size))).fix(
            "raise the account's `max_file` or `disk_max_stream_bytes`, lower `bus.max_queue_size` to free some of its \
             storage, or discard dead letters",
        ))
    }
}

impl Allowances {
    fn of(&self, stream: &str) -> Arc<Allowance> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner).entry(stream.to_owned()).or_default().clone()
    }
}

fn size_in(config: &Value) -> Option<u64> {
    config["max_bytes"].as_u64().filter(|size| *size > 0)
}
