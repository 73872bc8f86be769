//! A stream of the user's own, for the `nats` sink to publish to.

use std::sync::{Arc, Mutex};

use async_nats::jetstream::{self, consumer::pull::OrderedConfig, stream::Config};
use async_nats::{Client, ConnectOptions, Message};
use futures::StreamExt;
use serde_json::Value;
use tokio::task::JoinSet;

use crate::until;

pub struct JetStream {
    messages: Arc<Mutex<Vec<Message>>>,
    _reader: JoinSet<()>,
}

impl JetStream {
    /// `url` may hold a token.
    pub async fn connect(url: &str) -> Client {
        let token = url::Url::parse(url).unwrap().username().to_owned();
        let options = if token.is_empty() { ConnectOptions::new() } else { ConnectOptions::with_token(token) };
        options.connect(url).await.unwrap()
    }

    /// A stream for the subjects under `name`.
    pub fn config(name: &str) -> Config {
        Config { name: name.to_owned(), subjects: vec![format!("{name}.>")], ..Config::default() }
    }

    /// Creates the stream, and keeps all its messages.
    pub async fn create(url: &str, config: Config) -> Self {
        let messages = Arc::<Mutex<Vec<Message>>>::default();
        let kept = messages.clone();
        Self { messages, ..Self::follow(url, config, move |message| kept.lock().unwrap().push(message)).await }
    }

    /// Creates the stream, and passes on each message in order.
    pub async fn follow(url: &str, config: Config, receive: impl Fn(Message) + Send + 'static) -> Self {
        let stream = jetstream::new(Self::connect(url).await).create_stream(config).await.unwrap();
        let consumer = stream.create_consumer(OrderedConfig::default()).await.unwrap();
        let (mut messages, mut reader) = (consumer.messages().await.unwrap(), JoinSet::new());
        reader.spawn(async move {
            // After an error the consumer is made again, where it was.
            while let Some(message) = messages.next().await {
                if let Ok(message) = message {
                    receive(message.message);
                }
            }
        });
        Self { messages: Arc::default(), _reader: reader }
    }

    pub fn messages(&self) -> Vec<Message> {
        self.messages.lock().unwrap().clone()
    }

    pub fn values(&self) -> Vec<Value> {
        self.messages().iter().map(|message| serde_json::from_slice(&message.payload).unwrap()).collect()
    }

    pub async fn wait_messages(&self, count: usize) -> Vec<Message> {
        until(&format!("{count} messages"), async || self.messages().len() >= count).await;
        self.messages()
    }
}
