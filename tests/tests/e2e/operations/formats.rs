//! Stored values that this build cannot read.

use opgate_proto::bus::Versioned;
use opgate_tests::{Nats, Opgate};
use prost::Message;
use tokio::{io::AsyncWriteExt, net::TcpStream};

use super::{Shop, shows};

#[tokio::test]
async fn a_damaged_or_newer_checkpoint_stops_its_source_and_is_never_taken_for_none() {
    let (shop, nats) = (Shop::open().await, Nats::start().await);
    let opgate = Opgate::new(&shop.config(&[("orders", "")])).nats(&nats).start().await;
    let mut connection = TcpStream::connect(nats.url().trim_start_matches("nats://")).await.unwrap();
    for (format, cause) in [(1, "is damaged: its checksum is wrong"), (3, "has format 3, and this build reads up to 2")]
    {
        opgate.stop().await;
        let value = Versioned { format, ..Versioned::default() }.encode_to_vec();
        let command = format!("PUB $KV.opgate-positions.source~shop {}\r\n", value.len());
        connection.write_all(&[command.as_bytes(), &value, b"\r\n"].concat()).await.unwrap();
        opgate.process().restart();
        opgate.wait_for_log(cause).await;
        shows(&opgate, "/sources/0/tailer/state", "failing").await;
        assert!(!opgate.is_ready().await);
    }
}
