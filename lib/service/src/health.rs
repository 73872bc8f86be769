//! Readiness, as `/readyz` and gRPC health give it.

use std::{pin::Pin, sync::Arc, time::Duration};

use tonic_health::{ServingStatus, server::HealthReporter};

type Answer = Pin<Box<dyn Future<Output = Result<(), String>> + Send>>;

/// Asks whether the service is ready. The error is the reason, which anyone who reaches the port may read.
#[derive(Clone)]
pub struct Readiness(Arc<dyn Fn() -> Answer + Send + Sync>);

impl Readiness {
    pub fn new<F: Future<Output = Result<(), String>> + Send + 'static>(
        check: impl Fn() -> F + Send + Sync + 'static,
    ) -> Self {
        Self(Arc::new(move || Box::pin(check())))
    }

    pub(crate) async fn check(&self) -> Result<(), String> {
        let answer = tokio::time::timeout(Duration::from_secs(2), (self.0)()).await;
        answer.unwrap_or_else(|_| Err("NATS does not answer".to_owned()))
    }

    /// Keeps gRPC health current. It checks more often while not ready, since a client is probably waiting.
    pub(crate) async fn publish(&self, reporter: &HealthReporter) -> ! {
        loop {
            let (status, pause) = match self.check().await {
                Ok(()) => (ServingStatus::Serving, 2000),
                Err(_) => (ServingStatus::NotServing, 200),
            };
            reporter.set_service_status("", status).await;
            tokio::time::sleep(Duration::from_millis(pause)).await;
        }
    }
}
