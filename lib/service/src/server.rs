//! The one port of a service: HTTP and gRPC, with health, metrics and reflection.

use std::{net::SocketAddr, sync::Arc};

use anyhow::Context;
use axum::{
    Router,
    http::{HeaderMap, StatusCode, header::CONTENT_TYPE},
    response::{IntoResponse, Response},
    routing::get,
    serve::ListenerExt,
};
use tokio::net::TcpListener;
use tokio_rustls::{TlsAcceptor, rustls::ServerConfig};
use tonic::{Status, service::Routes};
use tonic_health::ServingStatus;

use crate::{Readiness, metrics, tls};

pub struct Server {
    listener: TcpListener,
    address: SocketAddr,
    tls: Option<TlsAcceptor>,
}

impl Server {
    pub async fn bind(address: &str) -> anyhow::Result<Self> {
        let listener = TcpListener::bind(address).await;
        let listener = listener.with_context(|| {
            format!("cannot listen on {address}; if Opgate is not running there already, choose another with --listen")
        })?;
        Ok(Self { address: listener.local_addr()?, listener, tls: None })
    }

    /// Only `/healthz` and `/readyz` are then also served without TLS.
    pub fn with_tls(self, config: ServerConfig) -> Self {
        Self { tls: Some(Arc::new(config).into()), ..self }
    }

    pub fn url(&self) -> String {
        format!("{}://{}", if self.tls.is_some() { "https" } else { "http" }, self.address)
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
        let probes = Router::new().route("/healthz", get("ok\n")).route("/readyz", get(ready));
        let routes = routes
            .merge(probes.clone())
            .route("/metrics", get(async move || ([(CONTENT_TYPE, exposition)], metrics::render())))
            .route_service("/grpc.health.v1.Health/{method}", health);
        let Self { listener, address, tls } = self;
        let serving = async move {
            match tls {
                Some(acceptor) => tls::serve(listener, acceptor, routes, probes.fallback(needs_tls)).await,
                None => axum::serve(listener.tap_io(|socket| drop(socket.set_nodelay(true))), routes).await,
            }
        };
        tokio::select! {
            ended = serving => anyhow::anyhow!("the server on {address} ended: {ended:?}"),
            never = readiness.publish(&reporter) => never,
        }
    }
}

async fn needs_tls(headers: HeaderMap) -> Response {
    let message = "this port serves TLS; write its address with https://";
    if headers.get(CONTENT_TYPE).is_some_and(|kind| kind.as_bytes().starts_with(b"application/grpc")) {
        return Status::failed_precondition(message).into_http();
    }
    (StatusCode::BAD_REQUEST, format!("{message}\n")).into_response()
}
