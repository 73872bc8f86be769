//! A server that requires a client certificate.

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
        (vec![(cert, other.file("client.pem"))], "the server refused --nats-cert"),
        (vec![(cert, authority.file("client.crt"))], "holds no usable private key"),
        (vec![(cert, authority.file("client.crt")), (key, other.file("client.key"))], "--nats-cert and --nats-key"),
    ] {
        let refused = opgate(&variables);
        assert!(!refused.exited().await.success());
        assert!(refused.logs().contains(message), "{}", refused.logs());
    }

    let accepted = opgate(&[(cert, authority.file("client.crt")), (key, authority.file("client.key"))]);
    accepted.ready().await;
    shop.insert([1]).await;
    assert_eq!(shop.ids(1).await, [1]);
}
