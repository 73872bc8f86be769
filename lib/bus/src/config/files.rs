//! Which config file each live replica of control was started with.

use std::{sync::Arc, time::Duration};

use crate::{Bus, Fault, Report, owner::Lease};

#[derive(Clone, Debug, PartialEq)]
pub struct FileClaim {
    pub replica: String,
    pub file_hash: u64,
}

impl Bus {
    /// Tells the other replicas that this one has the file, until shutdown.
    pub async fn claim_file(&self, file_hash: u64) {
        let key = format!("file.{file_hash:016x}.{}", self.name);
        while !self.shutdown().is_cancelled() {
            match Lease::acquire(self, key.clone(), Report::default()).await {
                Ok(Some(lease)) => {
                    _ = lease.aligned().hold(Report::default, Arc::default(), self.shutdown().cancelled()).await
                }
                // NATS is unreachable, or has no bucket yet.
                Ok(None) | Err(_) => tokio::time::sleep(Duration::from_millis(100)).await,
            }
        }
    }

    /// The file claims of the live replicas. A killed replica's claim stays until its lease expires.
    pub async fn file_claims(&self) -> Result<Vec<FileClaim>, Fault> {
        let claim = |key: &String| {
            let (hash, replica) = key.strip_prefix("file.")?.split_once('.')?;
            Some(FileClaim { replica: replica.to_owned(), file_hash: u64::from_str_radix(hash, 16).ok()? })
        };
        Ok(self.leases().keys("file.>").await?.iter().filter_map(claim).collect())
    }
}
