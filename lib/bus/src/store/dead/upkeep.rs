//! Creates and deletes the letters' streams as the config changes.

use serde_json::Value;

use super::{DeadLetters, LetterStream, stream::Content};
use crate::{Deployed, Fault, Queue};

impl DeadLetters {
    /// Brings the streams' replicas up to date. On one node a stream is created with its first letter. A cluster cannot
    /// create one while a node is down, so there the streams that may be needed are created now.
    pub async fn provide(&self, deployed: &Deployed) -> Result<(), Fault> {
        let names = self.stream_names(None).await?;
        let mut streams: Vec<_> = names.iter().filter_map(|name| LetterStream::parse(&self.0, name)).collect();
        let replicas = deployed.plan.bus.replicas;
        for queue in deployed.queues().filter(|_| replicas > 1) {
            if let Queue::Steps(route) | Queue::Sink(route, _) = queue {
                streams.push((LetterStream::of(&route.id, queue), Content::Letters));
            }
        }
        for (stream, content) in streams {
            stream.provide(&self.0, content, replicas).await?;
        }
        Ok(())
    }

    /// Deletes the empty streams that nothing can write to any more. The config must not change meanwhile.
    pub async fn delete_unused(&self, deployed: &Deployed) -> Result<(), Fault> {
        // Otherwise the first release's letters could be moved into a stream that was just found empty.
        self.migrate().await?;
        for (route, usage) in self.usage(None).await? {
            let is_routed = deployed.revisions().iter().any(|revision| revision.plan.route_by_id(&route).is_some());
            if is_routed || usage.letters() > 0 {
                continue;
            }
            for name in self.stream_names(Some(&route)).await? {
                self.0.nats.call(format!("STREAM.DELETE.{name}"), Value::Null).await?;
            }
        }
        Ok(())
    }
}
