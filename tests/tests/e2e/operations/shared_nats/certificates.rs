//! The server's certificate, and a server that requires one of its clients.

use opgate_tests::{Authority, Nats, Opgate};

use crate::operations::Shop;

#[tokio::test]
async fn a_client_certificate_is_presented_and_a_wrong_one_is_named() {
    let (shop, authority, other) = (Shop::open().await, Authority::generate(), Authority::generate());
    let [ca, certificate, key] = ["ca.crt", "server.crt", "server.key"].map(|name| authority.file(name));
    let nats =
        Nats::with_arguments(&["--tlsverify", "--tlscacert", &ca, "--tlscert", &certificate, "--tlskey", &key]).await;
    let opgate = |variables: &[(&str, String)]| {
        let opgate = Opgate::new(&shop.config(&[("orders", "")])).nats(&nats).env("OPGATE_NATS_CA", &ca);
        variables.iter().fold(opgate, |opgate, (name, file)| opgate.env(name, file)).spawn()
    };
    let (cert, key) = ("OPGATE_NATS_CERT", "OPGATE_NATS_KEY");

    for (variables, message) in [
        (vec![], "the server requires a client certificate"),
        (vec![(cert, std::fs::read_to_string(authority.file("client.pem")).unwrap())], "in place of a file's path"),
        (vec![(cert, other.file("client.pem"))], "the server refused --nats-cert"),
        (vec![(cert, authority.file("client.crt"))], "holds no usable private key"),
        (vec![(cert, authority.file("client.crt")), (key, other.file("client.key"))], "--nats-cert and --nats-key"),
    ] {
        let refused = opgate(&variables);
        assert!(!refused.exited().await.success());
        assert!(refused.logs().contains(message) && !refused.logs().contains("BEGIN"), "{}", refused.logs());
    }

    let accepted = opgate(&[(cert, authority.file("client.crt")), (key, authority.file("client.key"))]);
    accepted.ready().await;
    shop.insert([1]).await;
    assert_eq!(shop.ids(1).await, [1]);
}

#[tokio::test]
async fn a_self_signed_certificate_is_trusted_once_it_is_in_the_ca_file() {
    let (shop, own, other) = (Shop::open().await, Authority::self_signed(), Authority::self_signed());
    let [certificate, key] = ["server.crt", "server.key"].map(|name| own.file(name));
    let nats = Nats::with_arguments(&["--tls", "--tlscert", &certificate, "--tlskey", &key]).await;
    let opgate = Opgate::new(&shop.config(&[("orders", "")])).nats(&nats).env("OPGATE_NATS_CA", &other.ca_file());
    // No unreadable file among this machine's authorities may affect the test.
    let opgate = opgate.env("SSL_CERT_FILE", &certificate).env("SSL_CERT_DIR", "").spawn();
    opgate.wait_for_log("invalid peer certificate").await;
    assert!(!opgate.is_ready().await);

    std::fs::rename(own.ca_file(), other.ca_file()).unwrap();
    opgate.ready().await;
    shop.insert([1]).await;
    assert_eq!(shop.ids(1).await, [1]);
}

#[tokio::test]
async fn a_private_authority_needs_none_of_the_systems() {
    let (shop, authority) = (Shop::open().await, Authority::generate());
    let [certificate, key] = ["server.crt", "server.key"].map(|name| authority.file(name));
    let nats = Nats::with_arguments(&["--tls", "--tlscert", &certificate, "--tlskey", &key]).await;
    let opgate = Opgate::new(&shop.config(&[("orders", "")])).nats(&nats).env("OPGATE_NATS_CA", &authority.ca_file());
    let opgate = opgate.env("SSL_CERT_FILE", &authority.file("missing.crt")).start().await;
    opgate.wait_for_log("authorities cannot be read").await;
}
