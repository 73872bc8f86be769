//! A proxy that makes a real MongoDB behave like a server that cannot be run here, such as Atlas.

use std::io::Result;

use bson::Document;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};
use tokio::task::JoinSet;

use super::Mongo;

const OP_MSG: u32 = 2013;
/// The header, the flags and the kind of the first section.
const BODY_START: usize = 21;

/// How the other server differs. Each connection gets a clone.
pub trait ServerRules: Clone + Send + 'static {
    /// A reply of its own, or None to pass the command on to MongoDB.
    fn answer(&mut self, command: &Document) -> Option<Document>;

    /// Changes a reply of MongoDB's.
    fn edit(&mut self, _reply: &mut Document) {}
}

pub struct StandIn {
    /// It has options, so more can follow after `&`.
    pub uri: String,
    _listener: JoinSet<()>,
}

impl Mongo {
    /// In front of the first host of a deployment that has no TLS or users.
    pub async fn stand_in(&self, rules: impl ServerRules) -> StandIn {
        let server = self.uri.trim_start_matches("mongodb://").split(['/', ',']).next().unwrap().to_owned();
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        // When the driver polls, each request has exactly one reply.
        let uri =
            format!("mongodb://{}/?directConnection=true&serverMonitoringMode=poll", listener.local_addr().unwrap());
        let mut task = JoinSet::new();
        task.spawn(async move {
            let mut connections = JoinSet::new();
            while let Ok((client, _)) = listener.accept().await {
                connections.spawn(relay(client, server.clone(), rules.clone()));
            }
        });
        StandIn { uri, _listener: task }
    }
}

async fn relay(mut client: TcpStream, server: String, mut rules: impl ServerRules) -> Result<()> {
    let mut server = TcpStream::connect(server).await?;
    client.set_nodelay(true)?;
    server.set_nodelay(true)?;
    loop {
        let request = read_message(&mut client).await?;
        let reply = match rules.answer(&body_of(&request)) {
            Some(own) => own,
            None => {
                server.write_all(&request).await?;
                let mut reply = body_of(&read_message(&mut server).await?);
                rules.edit(&mut reply);
                reply
            }
        };
        let body = reply.to_vec().unwrap();
        let request_id = u32::from_le_bytes(request[4..8].try_into().unwrap());
        let head = [(BODY_START + body.len()) as u32, 0, request_id, OP_MSG, 0].map(u32::to_le_bytes);
        let message = [head.as_flattened(), &[0], &body].concat();
        client.write_all(&message).await?;
    }
}

async fn read_message(stream: &mut TcpStream) -> Result<Vec<u8>> {
    let length = stream.read_u32_le().await?;
    let mut message = length.to_le_bytes().to_vec();
    message.resize(length as usize, 0);
    stream.read_exact(&mut message[4..]).await?;
    Ok(message)
}

fn body_of(message: &[u8]) -> Document {
    Document::from_reader(&message[BODY_START..]).unwrap()
}
