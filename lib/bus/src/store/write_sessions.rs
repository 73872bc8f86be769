//! The MongoDB sessions in which a route's sinks write. By them the tailer knows the changes that the route made itself.

use crate::{Bus, Fault};

/// A sink takes a new session at most once for each start, config change or lost connection.
const REMEMBERED: usize = 8192;

impl Bus {
    /// Call it before the session's first write.
    pub async fn add_write_session(&self, route_id: &str, session: u64) -> Result<(), Fault> {
        let add = |stored: &mut Vec<u8>| {
            if !stored.as_chunks().0.contains(&session.to_le_bytes()) {
                stored.extend(session.to_le_bytes());
                stored.drain(..stored.len().saturating_sub(REMEMBERED * size_of::<u64>()));
            }
        };
        self.records().update(&name(route_id), add).await
    }

    pub async fn write_sessions(&self, route_id: &str) -> Result<Vec<u64>, Fault> {
        let stored: Vec<u8> = self.records().read(&name(route_id)).await?;
        Ok(stored.as_chunks().0.iter().copied().map(u64::from_le_bytes).collect())
    }
}

fn name(route_id: &str) -> String {
    format!("write-sessions {route_id}")
}
