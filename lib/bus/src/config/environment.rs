//! Asks a process which environment variables it lacks. Only names are sent, one on each line, and never values.

use std::time::Duration;

use futures::StreamExt;

use crate::Bus;

/// A frozen process holds up a change of the config for this long.
const PATIENCE: Duration = Duration::from_secs(2);

impl Bus {
    /// Which of `names` are unset in a process listed by [`Self::replicas`]. None if the process does not answer; the
    /// first release never does.
    pub async fn variables_unset_in(&self, process: &str, names: &[&str]) -> Option<Vec<String>> {
        let asked = self.nats.client.request(subject(self, process), names.join("\n").into());
        let reply = tokio::time::timeout(PATIENCE, asked).await.ok()?.ok()?;
        Some(String::from_utf8_lossy(&reply.payload).lines().map(str::to_owned).collect())
    }

    pub(crate) async fn answer_about_variables(self) {
        let Ok(mut questions) = self.nats.client.subscribe(subject(&self, &self.name)).await else { return };
        while let Some(question) = questions.next().await {
            let Some(reply) = question.reply else { continue };
            let names = String::from_utf8_lossy(&question.payload);
            let unset = Vec::from_iter(names.lines().filter(|name| std::env::var(name).is_err())).join("\n");
            drop(self.nats.client.publish(reply, unset.into()).await);
        }
    }
}

fn subject(bus: &Bus, process: &str) -> String {
    bus.nats.prefix.subject(&format!("variables.{process}"))
}
