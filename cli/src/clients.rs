//! The registry of the sinks that have a network client.

use opgate_config::{SinkClient, SinkKind};

/// None for a sink that has no client, and does its own preview and probe.
pub fn of(kind: &SinkKind) -> Option<Box<dyn SinkClient<'_> + '_>> {
    let registry = [opgate_publisher_rest::client, opgate_publisher_elastic::client, opgate_publisher_stats::client];
    registry.into_iter().find_map(|client| client(kind))
}
