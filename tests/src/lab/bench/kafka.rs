//! The Kafka of the benchmark: a mock broker, and a consumer that brings its records to the receiver.

use std::io;

use opgate_tests::{Kafka, KafkaConsumer};
use serde_json::json;
use tokio::io::{AsyncReadExt, AsyncWriteExt, copy_bidirectional_with_sizes};
use tokio::net::{TcpListener, TcpStream};
use tokio::task::JoinSet;

pub const TOPIC: &str = "orders";
/// The mock keeps about 5 MB of each, which must cover the most that its consumer is behind.
const PARTITIONS: usize = 64;
/// The start of a request, and a whole response after its correlation id: UNSUPPORTED_VERSION, with no versions.
const API_VERSIONS: [u8; 2] = [0, 18];
const ASK_WITH_VERSION_0: [u8; 6] = [0, 35, 0, 0, 0, 0];

pub struct Broker {
    pub address: String,
    _running: (JoinSet<()>, KafkaConsumer, Kafka),
}

impl Broker {
    /// The records' values are posted to `url`.
    pub async fn start(url: &str) -> io::Result<Self> {
        let (kafka, listener) = (Kafka::start(1).await, TcpListener::bind("127.0.0.1:0").await?);
        let (address, mock, mut relay) = (listener.local_addr()?, kafka.brokers().to_owned(), JoinSet::new());
        kafka.call(json!(["broker_set_host_port", 1, "127.0.0.1", address.port()]));
        kafka.create_topic(TOPIC, PARTITIONS);
        relay.spawn(async move {
            let mut connections = JoinSet::new();
            while let Ok((client, _)) = listener.accept().await {
                connections.spawn(pass_on(client, mock.clone()));
            }
        });
        Ok(Self { address: address.to_string(), _running: (relay, kafka.forward(TOPIC, PARTITIONS, url), kafka) })
    }
}

/// The Java client cannot read the mock's refusal of a newer ApiVersions request, so that is answered here. Every
/// contender goes through this.
async fn pass_on(mut client: TcpStream, mock: String) -> io::Result<()> {
    let mut broker = TcpStream::connect(mock).await?;
    client.set_nodelay(true)?;
    broker.set_nodelay(true)?;
    let length = client.read_u32().await?;
    let mut first = vec![0; length as usize];
    client.read_exact(&mut first).await?;
    if first[..2] == API_VERSIONS && first[2..4] != [0, 0] {
        client.write_all(&[&10_u32.to_be_bytes()[..], &first[4..8], &ASK_WITH_VERSION_0[..]].concat()).await?;
    } else {
        broker.write_all(&[&length.to_be_bytes()[..], &first[..]].concat()).await?;
    }
    copy_bidirectional_with_sizes(&mut client, &mut broker, 256 << 10, 256 << 10).await.map(drop)
}
