//! NATS no longer has the config that a process is running.

use opgate_tests::{Nats, Opgate, until};
use tokio::{io::AsyncWriteExt, net::TcpStream};

use super::Shop;

#[tokio::test]
async fn a_source_says_that_nats_has_lost_the_config() {
    let (shop, nats) = (Shop::open().await, Nats::start().await);
    let control = Opgate::control(&shop.config(&[("orders", "")]), &nats).spawn();
    let tailer = Opgate::stage("tailer", &nats).spawn();
    tailer.ready().await;
    control.stop().await;

    let mut client = TcpStream::connect(nats.url().trim_start_matches("nats://")).await.unwrap();
    client.write_all(b"CONNECT {}\r\nPUB $JS.API.STREAM.PURGE.KV_opgate-state reply 0\r\n\r\n").await.unwrap();
    let is_purged = async || {
        let Some(page) = nats.monitor(0, "/jsz?streams=true").await else { return false };
        let mut streams = page["account_details"][0]["stream_detail"].as_array().into_iter().flatten();
        streams.any(|stream| stream["name"] == "KV_opgate-state" && stream["state"]["messages"] == 0)
    };
    until("the purge", is_purged).await;
    nats.restart(0).await;
    tailer.wait_for_log("NATS has lost revision 1 of the config").await;
    assert!(!tailer.is_ready().await);
}
