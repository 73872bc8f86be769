//! What `opgate validate` says about a connection string.

use opgate_tests::Authority;
use tokio::net::TcpListener;

use super::opgate_on;

#[tokio::test]
async fn a_misspelt_option_is_a_warning_without_a_connection() {
    let config = "
sources:
  shop: {uri: 'mongodb://me:hunter2@127.0.0.1:1/?tlss=true'}
  unset: {uri: '${OPGATE_TEST_UNSET}'}
state: {uri: 'mongodb://127.0.0.1:2/?tls=false&tlsCAFile=ca.pem'}
routes:
- name: copy
  source: shop
  match: {namespace: shop.orders}
  sinks: [mongo: {uri: 'mongodb://127.0.0.1:3/?maxPoolSize=many', collection: copies.orders, mode: insert}]
";
    let stderr = opgate_on("opgate.yaml", config, &["validate"]).await.success().stderr;
    for expected in [
        "warning: source shop: the MongoDB URI's option `tlss` is unknown; did you mean `tls`?",
        "warning: the state database: the MongoDB URI's option `tlsCAFile`",
        "warning: sink copy/mongo: the MongoDB URI's option `maxPoolSize`",
    ] {
        assert!(stderr.contains(expected), "{stderr}");
    }
    assert!(!stderr.contains("hunter2") && !stderr.contains("warning: source unset:"), "{stderr}");
}

#[tokio::test]
async fn a_certificate_that_the_driver_refuses_is_named_with_the_fix() {
    let (own, listener) = (Authority::self_signed(), TcpListener::bind("127.0.0.1:0").await.unwrap());
    let (address, ca, acceptor) = (listener.local_addr().unwrap(), own.ca_file(), own.acceptor(false));
    let server = tokio::spawn(async move {
        while let Ok((connection, _)) = listener.accept().await {
            drop(acceptor.accept(connection).await);
        }
    });
    let config = format!(
        "sources: {{shop: {{uri: 'mongodb://{address}/?tlsCAFile={ca}'}}}}
routes: [{{name: r, match: {{namespace: shop.orders}}, sinks: [stats: {{count: events}}]}}]"
    );
    let output = opgate_on("opgate.yaml", &config, &["validate", "--connect"]).await;
    server.abort();
    assert!(output.stderr.contains("marked `CA:TRUE`") && output.stderr.contains("with `CA:FALSE`"), "{output:?}");
}
