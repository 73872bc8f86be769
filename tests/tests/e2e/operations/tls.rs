//! Control with `--tls-cert` and `--tls-key`.

use std::process::Command;

use opgate_tests::{Authority, Opgate, opgate, output, programs};
use tokio::net::TcpStream;

use super::Shop;

#[tokio::test]
async fn control_serves_tls_takes_a_renewed_certificate_and_answers_only_probes_without_it() {
    let (shop, own, renewed) = (Shop::open().await, Authority::self_signed(), Authority::generate());
    let text = |authority: &Authority, name| std::fs::read_to_string(authority.file(name)).unwrap();
    let running = Opgate::new(&shop.config(&[("orders", "")])).arg("--tls-cert=tls.crt").arg("--tls-key=tls.key");
    let running = running.file("tls.crt", &text(&own, "server.crt")).file("tls.key", &text(&own, "server.key"));
    let running = running.start().await;
    let url = format!("https://{}", running.address());
    let _silent = TcpStream::connect(running.address()).await.unwrap();

    let status = async |trusted: &Authority| running.cli(&["status", "--server-ca", &trusted.ca_file()]).await;
    assert!(status(&own).await.success().stdout.contains("orders"));
    for (refused, fix) in [
        (status(&renewed).await, "--server-ca"),
        (output(opgate(&["status", "--server", &url])).await, "--server-ca"),
        (running.cli(&["status"]).await, "https://"),
    ] {
        assert!(refused.code == 1 && refused.stderr.contains(fix), "{refused:?}");
    }
    for (path, code) in [("/healthz", 200), ("/readyz", 200), ("/metrics", 400), ("/", 400), ("/request/view", 400)] {
        assert_eq!(running.get(path).await.unwrap().0, code, "{path}");
    }

    running.write("tls.crt", &text(&renewed, "server.crt"));
    status(&own).await.success();
    running.wait_for_log("still using the earlier certificate").await;
    let mut mismatched = opgate(&["run", "--listen=127.0.0.1:0", "--tls-cert=tls.crt", "--tls-key=tls.key"]);
    mismatched.current_dir(running.directory());
    let refused = output(mismatched).await;
    assert!(refused.code == 2 && refused.stderr.contains("cannot be used together"), "{refused:?}");
    running.write("tls.key", &text(&renewed, "server.key"));
    status(&renewed).await.success();

    let authority = reqwest::Certificate::from_pem(text(&renewed, "ca.crt").as_bytes()).unwrap();
    let https = reqwest::Client::builder().no_proxy().tls_certs_only([authority]).build().unwrap();
    for request in [https.get(&url), https.get(format!("{url}/metrics")), https.post(format!("{url}/api/Status"))] {
        assert_eq!(request.send().await.unwrap().status(), 200);
    }
    let mut grpcurl = Command::new(programs::grpcurl());
    grpcurl.args(["-cacert", &renewed.ca_file(), running.address(), "opgate.v1.Control/Status"]);
    assert_eq!(output(grpcurl).await.success().json()["routes"][0]["name"], "orders");
}
