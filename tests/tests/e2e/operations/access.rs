//! Who may call control, over gRPC and HTTP.

use std::process::Command;

use opgate_tests::{Opgate, Output, http, opgate, output, programs};

use super::Shop;

async fn grpcurl(opgate: &Opgate, flags: &[&str], verb: &[&str]) -> Output {
    let mut command = Command::new(programs::grpcurl());
    command.arg("-plaintext").args(flags).arg(opgate.address()).args(verb);
    output(command).await
}

#[tokio::test]
async fn the_token_guards_all_but_health_and_metrics() {
    let shop = Shop::open().await;
    let running = Opgate::new(&shop.config(&[("orders", "")])).env("OPGATE_TOKEN", "open-sesame").start().await;
    let token = ["-H", "authorization: Bearer open-sesame"];
    let methods = grpcurl(&running, &token, &["list", "opgate.v1.Control"]).await.success().stdout;
    assert!(methods.contains("opgate.v1.Control.Apply"), "{methods}");
    let status = grpcurl(&running, &token, &["opgate.v1.Control/Status"]).await.success().json();
    assert_eq!(status["routes"][0]["name"], "orders");
    running
        .until("gRPC health", async || {
            let reflect = ["-reflect-header", token[1]];
            grpcurl(&running, &reflect, &["grpc.health.v1.Health/Check"]).await.success().json()["status"] == "SERVING"
        })
        .await;
    assert!(grpcurl(&running, &[], &["list"]).await.stderr.contains("Unauthenticated"));

    running.cli(&["status"]).await.success();
    let stranger = output(opgate(&["status", "--server", running.address()])).await;
    assert!(stranger.code == 1 && stranger.stderr.contains("OPGATE_TOKEN"), "{}", stranger.stderr);
    for path in ["/healthz", "/readyz", "/metrics"] {
        assert_eq!(running.get(path).await.unwrap().0, 200, "{path}");
    }
    let call = || http().post(running.url("/api/Status"));
    assert_eq!(call().send().await.unwrap().status(), 401);
    let call = || call().bearer_auth("open-sesame");
    assert_eq!(call().send().await.unwrap().status(), 200);
    assert_eq!(call().header("origin", "https://shop.example").send().await.unwrap().status(), 403);
    assert!(!running.logs().contains("open-sesame"));
}

#[tokio::test]
async fn control_does_not_listen_beyond_loopback_without_a_token() {
    let mut command = Command::new(programs::binary("opgate-control"));
    command.args(["--nats", &format!("nats://127.0.0.1:{}", opgate_tests::free_port()), "--listen", "0.0.0.0:0"]);
    let refused = output(command).await;
    assert!(refused.code == 2 && refused.stderr.contains("OPGATE_TOKEN"), "{}", refused.stderr);
}
