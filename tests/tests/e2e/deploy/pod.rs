//! A running pod of the stand-in cluster, and its probes.

use std::collections::HashMap;

use opgate_tests::Process;
use serde_json::Value;

use super::text;

pub struct Pod {
    pub process: Process,
    /// The Deployment or StatefulSet, as it was when the pod started.
    pub workload: Value,
    /// The port on loopback for each named port of the container.
    pub ports: HashMap<String, u16>,
}

impl Pod {
    /// Waits until each of the container's probes has passed.
    pub async fn ready(&self) {
        // As the kubelet does, it accepts any certificate.
        let client = reqwest::Client::builder().no_proxy().tls_danger_accept_invalid_certs(true);
        let client = client.timeout(std::time::Duration::from_secs(5)).build().unwrap();
        for probe in ["startupProbe", "livenessProbe", "readinessProbe"] {
            let get = &self.workload["spec"]["template"]["spec"]["containers"][0][probe]["httpGet"];
            let (scheme, port) = (get["scheme"].as_str().unwrap_or("HTTP"), self.ports[text(&get["port"])]);
            let url = format!("{scheme}://127.0.0.1:{port}{}", text(&get["path"]));
            // The gRPC server answers 200 to a path that no route has.
            let is_page =
                |reply: reqwest::Response| reply.status() == 200 && !reply.headers().contains_key("grpc-status");
            self.process
                .until(&format!("the {probe} at {url}"), async || client.get(&url).send().await.is_ok_and(is_page))
                .await;
        }
    }

    /// SIGTERM, which must end it without an error.
    pub async fn delete(self) {
        let status = self.process.stop().await;
        assert!(status.success(), "{status}: {}", self.process.logs());
    }
}
