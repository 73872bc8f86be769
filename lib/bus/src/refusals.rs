//! What NATS refuses, as faults that name the limit or the permission, and the setting to change.

use std::{
    sync::{Arc, Mutex, PoisonError},
    time::{Duration, Instant},
};

use async_nats::jetstream::{self, ErrorCode};

use crate::{Fault, nats::CHECK_SERVER};

/// Longer than a request waits for its reply.
const DENIAL_COUNTS_FOR: Duration = Duration::from_secs(6);

pub(crate) fn refused(error: jetstream::Error) -> Fault {
    Fault::new(format!("NATS: {error}")).fix(match error.error_code() {
        ErrorCode::STORAGE_RESOURCES_EXCEEDED => {
            "each queue reserves `bus.max_queue_size` of the NATS store: lower it, or raise the account's `max_file` or \
             the server's `max_file_store`. If the server started on a full disk, make room and restart it"
        }
        ErrorCode::STREAM_MAX_STREAM_BYTES_EXCEEDED => {
            "lower `bus.max_queue_size` and each sink's `max_queue_size`, or raise the account's `disk_max_stream_bytes`"
        }
        ErrorCode::STREAM_MAX_BYTES_REQUIRED => {
            "the account has `max_bytes_required`: let Opgate's user publish to `$JS.API.INFO`, where it reads that"
        }
        ErrorCode::MAXIMUM_STREAMS_LIMIT => {
            "raise the account's `max_streams`: each queue takes a stream, and its dead letters take up to two more"
        }
        ErrorCode::MAXIMUM_CONSUMERS_LIMIT => "raise the account's `max_consumers`: each queue has one consumer",
        ErrorCode::CONSUMER_MAX_PENDING_ACK_EXCESS => "remove `max_ack_pending` from the account's and server's limits",
        ErrorCode::NO_LIMITS => "set `bus.replicas` to a number for which the account has a tier, such as 3 for R3",
        ErrorCode::JETSTREAM_NOT_ENABLED | ErrorCode::JETSTREAM_NOT_ENABLED_FOR_ACCOUNT => CHECK_SERVER,
        ErrorCode::INSUFFICIENT_RESOURCES | ErrorCode::ACCOUNT_RESOURCES_EXCEEDED => {
            "the NATS store is full: make room in it, or raise the account's `max_file` or the server's `max_file_store`"
        }
        ErrorCode::STREAM_REPLICAS_NOT_SUPPORTED => "`bus.replicas` above 1 needs a NATS cluster",
        _ => "see the NATS server's log",
    })
}

/// The last operation that the user's permissions denied. NATS reports it to the connection, and the request that
/// caused it only times out.
#[derive(Clone, Default)]
pub(crate) struct LastDenial(Arc<Mutex<Option<(Instant, Fault)>>>);

impl LastDenial {
    /// Takes any error that the server sends.
    pub fn record(&self, error: &str) {
        if !error.to_lowercase().contains("permissions violation") {
            return;
        }
        let fault = Fault::new(format!("NATS: {error}")).fix(
            "allow that subject for Opgate's user, or check --nats-prefix; docs/shared-nats.md lists the subjects",
        );
        if self.recent().is_none() {
            tracing::warn!("{fault}");
        }
        *self.0.lock().unwrap_or_else(PoisonError::into_inner) = Some((Instant::now(), fault));
    }

    pub fn recent(&self) -> Option<Fault> {
        let last = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        last.as_ref().filter(|(time, _)| time.elapsed() < DENIAL_COUNTS_FOR).map(|(_, fault)| fault.clone())
    }
}
