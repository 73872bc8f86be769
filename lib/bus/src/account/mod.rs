//! Living in a NATS account that others use too.
//!
//! - `limits`: the account's limits, and whether a config fits in them.
//! - `growth`: sizes the streams that have no size in the config, where the account needs one.
//! - `others`: the other deployments, by which a wrong prefix is noticed.

mod growth;
mod limits;
mod others;

use std::{convert::Infallible, time::Duration};

pub(crate) use growth::{Allowances, Reservation};

use crate::{Bus, Fault, aligned};

const POLL: Duration = Duration::from_secs(5);
/// Status must answer even if NATS does not answer these calls.
const PATIENCE: Duration = Duration::from_secs(1);

impl Bus {
    /// What in the account puts this deployment's data at risk.
    pub async fn account_warnings(&self) -> Vec<Fault> {
        let (prefix, storage) = tokio::join!(
            tokio::time::timeout(PATIENCE, self.prefix_warnings()),
            tokio::time::timeout(PATIENCE, self.storage_warning()),
        );
        prefix.ok().and_then(Result::ok).into_iter().flatten().chain(storage.ok().flatten()).collect()
    }

    /// Logs each of [`Self::account_warnings`] once.
    pub async fn log_account_warnings(&self) -> Infallible {
        let mut said = Vec::new();
        loop {
            for warning in self.account_warnings().await {
                if !said.contains(&warning) {
                    tracing::warn!("{warning}");
                    said.push(warning);
                }
            }
            tokio::time::sleep(aligned(POLL)).await;
        }
    }
}

/// Rounded up to whole mebibytes, as the config writes sizes.
fn mebibytes(bytes: u64) -> String {
    format!("{}MiB", bytes.div_ceil(1 << 20))
}
