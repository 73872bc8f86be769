//! What a sink would do with an event, for `opgate explain` and `opgate test`.

use opgate_bus::Fault;
use opgate_config::{Preview, PreviewInput, Sink, SinkClient, SinkKind};

/// The registry of the sinks that have a network client. None for a sink that does its own preview and probe.
pub fn client(kind: &SinkKind) -> Option<Box<dyn SinkClient<'_> + '_>> {
    let registry = [
        opgate_publisher_rest::client,
        opgate_publisher_stream::client,
        opgate_publisher_elastic::client,
        opgate_publisher_stats::client,
        opgate_publisher_mongo::client,
    ];
    registry.into_iter().find_map(|client| client(kind))
}

/// It sends nothing. An error is the cause of a dead letter.
pub async fn previews<'a>(sink: &'a Sink, input: PreviewInput<'a>) -> Result<Vec<Preview>, Fault> {
    match client(&sink.kind) {
        Some(client) => client.preview(input).await,
        None => Ok(vec![Preview { body: Some(sink.kind.preview(input.event)?), ..Preview::default() }]),
    }
}
