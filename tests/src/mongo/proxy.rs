//! A proxy that makes MongoDB seem far away, and counts its round trips.
//!
//! It holds each request for the whole round trip, and passes replies straight on. So it buffers little, and does not
//! limit the bandwidth.

use std::collections::HashMap;
use std::io::Result;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};
use tokio::task::JoinSet;

use super::Mongo;

const OP_MSG: [u8; 4] = 2013u32.to_le_bytes();
const OP_COMPRESSED: [u8; 4] = 2012u32.to_le_bytes();

pub struct Proxy {
    pub uri: String,
    traffic: ByCommand,
    _listener: JoinSet<()>,
}

/// What the requests of one command came to.
#[derive(Clone, Copy, Debug, Default)]
pub struct Traffic {
    pub round_trips: usize,
    pub reply_bytes: usize,
    pub largest_reply: usize,
    pub most_at_once: usize,
    held: usize,
}

#[derive(Clone, Default)]
struct ByCommand(Arc<Mutex<HashMap<String, Traffic>>>);

impl Mongo {
    /// A proxy to the first host of a deployment that has no TLS or users.
    pub async fn proxy(&self, round_trip: Duration) -> Proxy {
        let server = self.uri.trim_start_matches("mongodb://").split(['/', ',']).next().unwrap().to_owned();
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let uri = format!("mongodb://{}/?directConnection=true", listener.local_addr().unwrap());
        let (traffic, mut task) = (ByCommand::default(), JoinSet::new());
        let shared = traffic.clone();
        task.spawn(async move {
            let mut connections = JoinSet::new();
            while let Ok((client, _)) = listener.accept().await {
                connections.spawn(relay(client, server.clone(), round_trip, shared.clone()));
            }
        });
        Proxy { uri, traffic, _listener: task }
    }
}

impl Proxy {
    /// Compressed requests count as the command `compressed`.
    pub fn traffic(&self, command: &str) -> Traffic {
        self.traffic.0.lock().unwrap().get(command).copied().unwrap_or_default()
    }
}

impl ByCommand {
    fn edit(&self, command: &str, change: impl FnOnce(&mut Traffic)) {
        change(self.0.lock().unwrap().entry(command.to_owned()).or_default());
    }
}

async fn relay(mut client: TcpStream, server: String, round_trip: Duration, traffic: ByCommand) -> Result<()> {
    let mut server = TcpStream::connect(server).await?;
    client.set_nodelay(true)?;
    server.set_nodelay(true)?;
    let (mut command, mut reply_bytes) = (String::new(), 0);
    let (mut request, mut reply) = (vec![0; 4], vec![0; 256 << 10]);
    // A client sends its next request only once it has the whole reply.
    loop {
        tokio::select! {
            first = client.read_u8() => {
                request[0] = first?;
                client.read_exact(&mut request[1..4]).await?;
                request.resize(u32::from_le_bytes(request[..4].try_into().unwrap()) as usize, 0);
                client.read_exact(&mut request[4..]).await?;
                (command, reply_bytes) = (command_of(&request), 0);
                traffic.edit(&command, |traffic| {
                    (traffic.round_trips, traffic.held) = (traffic.round_trips + 1, traffic.held + 1);
                    traffic.most_at_once = traffic.most_at_once.max(traffic.held);
                });
                if !round_trip.is_zero() {
                    tokio::time::sleep(round_trip).await;
                }
                traffic.edit(&command, |traffic| traffic.held -= 1);
                server.write_all(&request).await?;
            }
            count = server.read(&mut reply) => {
                let count = count?;
                if count == 0 {
                    return Ok(());
                }
                reply_bytes += count;
                traffic.edit(&command, |traffic| {
                    traffic.reply_bytes += count;
                    traffic.largest_reply = traffic.largest_reply.max(reply_bytes);
                });
                client.write_all(&reply[..count]).await?;
            }
        }
    }
}

/// The first field's name follows the header, the flags, the section's kind, the document's length and the field's type.
fn command_of(request: &[u8]) -> String {
    match request[12..16].try_into().unwrap() {
        OP_MSG => request[26..].iter().take_while(|&&byte| byte != 0).map(|&byte| char::from(byte)).collect(),
        OP_COMPRESSED => "compressed".to_owned(),
        _ => String::new(),
    }
}
