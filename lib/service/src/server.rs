//! The one port of a service: HTTP and gRPC, with health, metrics and reflection.

use std::net::SocketAddr;

use anyhow::Context;
use axum::{
    Router,
    http::{StatusCode, header::CONTENT_TYPE},
    routing::get,
    serve::ListenerExt,
};
use tokio::net::TcpListener;
use tonic::service::Routes;
use tonic_health::ServingStatus;

use crate::{Readiness, metrics};

pub struct Server {
    listener: TcpListener,
    address: SocketAddr,
}

impl Server {
    pub async fn bind(address: &str) -> anyhow::Result<Self> {
        let listener = TcpListener::bind(address).await;
        let listener = listener.with_context(|| format!("cannot listen on {address}; choose another with --listen"))?;
        Ok(Self { address: listener.local_addr()?, listener })
    }

    pub fn address(&self) -> SocketAddr {
        self.address
    }

    /// Both versions of gRPC reflection, over health and the services of `descriptors`.
    pub fn reflection(descriptors: &'static [u8]) -> anyhow::Result<Routes> {
        let builder = || {
            tonic_reflection::server::Builder::configure()
                .register_encoded_file_descriptor_set(tonic_health::pb::FILE_DESCRIPTOR_SET)
                .register_encoded_file_descriptor_set(descriptors)
        };
        Ok(Routes::new(builder().build_v1()?).add_service(builder().build_v1alpha()?))
    }

    /// Serves `routes` until dropped. Health and metrics are added outside any authentication on those routes.
    pub async fn serve(self, routes: Router, readiness: Readiness) -> anyhow::Error {
        let (reporter, health) = tonic_health::server::health_reporter();
        reporter.set_service_status("", ServingStatus::NotServing).await;
        let asked = readiness.clone();
        let ready = async move || match asked.check().await {
            Ok(()) => (StatusCode::OK, "ready\n".to_owned()),
            Err(reason) => (StatusCode::SERVICE_UNAVAILABLE, format!("{reason}\n")),
        };
        let exposition = "application/openmetrics-text; version=1.0.0; charset=utf-8";
        let routes = routes
            .route("/healthz", get("ok\n"))
            .route("/readyz", get(ready))
            .route("/metrics", get(async move || ([(CONTENT_TYPE, exposition)], metrics::render())))
            .route_service("/grpc.health.v1.Health/{method}", health);
        let listener = self.listener.tap_io(|socket| drop(socket.set_nodelay(true)));
        tokio::select! {
            ended = axum::serve(listener, routes) => anyhow::anyhow!("the server on {} ended: {ended:?}", self.address),
            never = readiness.publish(&reporter) => never,
        }
    }
}
