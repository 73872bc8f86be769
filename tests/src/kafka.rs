//! librdkafka's mock cluster, with its faults, and its consumer as an independent reader.

use std::io::{BufRead, BufReader, Write};
use std::net::TcpStream;
use std::process::Command;

use serde_json::{Value, json};

use crate::{Authority, Process, fixture, free_port, programs};

const REQUIREMENTS: &str = "tests/fixtures/kafka/requirements.txt";

/// It keeps about 5 MB of each partition, and makes any topic that it is asked for, with four partitions.
pub struct Kafka {
    process: Process,
    control_port: u16,
    /// For the consumers.
    settings: Value,
}

/// Reads one topic from its start.
pub struct KafkaConsumer(Process);

impl Kafka {
    /// The brokers' ids count from 1.
    pub async fn start(brokers: usize) -> Self {
        let control_port = free_port();
        let process = python("cluster.py", &[control_port.to_string(), brokers.to_string()]);
        process.until("its control port", async || TcpStream::connect(("127.0.0.1", control_port)).is_ok()).await;
        let mut kafka = Self { process, control_port, settings: Value::Null };
        kafka.settings = json!({"bootstrap.servers": kafka.ask(&json!(["bootstraps"]))});
        kafka
    }

    /// One broker that requires TLS and a login, with PLAIN or SCRAM. It takes no request over 1 MiB.
    pub async fn secured(authority: &Authority, user: &str, password: &str) -> Self {
        let mut kafka = Self::start(1).await;
        kafka.settings = json!({
            "bootstrap.servers": kafka.ask(&json!(["gateway", authority.file("server.pem"), user, password])),
            "security.protocol": "sasl_ssl", "ssl.ca.location": authority.ca_file(),
            "sasl.mechanism": "SCRAM-SHA-512", "sasl.username": user, "sasl.password": password,
        });
        kafka
    }

    /// Their addresses, with commas between them.
    pub fn brokers(&self) -> &str {
        self.settings["bootstrap.servers"].as_str().unwrap()
    }

    pub fn process(&self) -> &Process {
        &self.process
    }

    /// Calls a function of `rdkafka_mock.h`, as in `["partition_set_leader", "orders", 0, 2]`.
    pub fn call(&self, call: Value) {
        self.ask(&call);
    }

    pub fn create_topic(&self, topic: &str, partitions: usize) {
        assert_eq!(self.ask(&json!(["topic_create", topic, partitions, 1])), "0");
    }

    /// All brokers close their connections and their ports, or open the ports again.
    pub fn set_up(&self, is_up: bool) {
        for broker in 1..=self.brokers().split(',').count() {
            self.call(json!([if is_up { "broker_set_up" } else { "broker_set_down" }, broker]));
        }
    }

    /// The offsets of the batches that repeat the sequence numbers of the one before. A real broker drops those, and the
    /// mock does not. Fails on any other batch that is out of sequence. The first broker must lead the partition.
    pub fn duplicates(&self, topic: &str, partition: usize) -> Vec<Value> {
        serde_json::from_str(&self.ask(&json!(["duplicates", topic, partition]))).unwrap()
    }

    /// The producer's id and epoch in each stored batch. The first broker must lead the partition.
    pub fn producers(&self, topic: &str, partition: usize) -> Vec<(i64, i16)> {
        serde_json::from_str(&self.ask(&json!(["producers", topic, partition]))).unwrap()
    }

    pub fn consumer(&self, topic: &str, partitions: usize) -> KafkaConsumer {
        self.consume(json!({"settings": self.settings, "topic": topic, "partitions": partitions}))
    }

    /// Posts the topic's values to the URL, as JSON arrays.
    pub fn forward(&self, topic: &str, partitions: usize, url: &str) -> KafkaConsumer {
        self.consume(json!({"settings": self.settings, "topic": topic, "partitions": partitions, "url": url}))
    }

    fn consume(&self, options: Value) -> KafkaConsumer {
        KafkaConsumer(python("consumer.py", &[options.to_string()]))
    }

    fn ask(&self, call: &Value) -> String {
        let (mut control, mut answer) = (TcpStream::connect(("127.0.0.1", self.control_port)).unwrap(), String::new());
        control.write_all(format!("{call}\n").as_bytes()).unwrap();
        BufReader::new(control).read_line(&mut answer).unwrap();
        assert!(!answer.is_empty(), "the mock cluster failed on {call}: {}", self.process.stderr());
        answer.trim().to_owned()
    }
}

impl KafkaConsumer {
    /// In order within each partition. Each has `partition`, `offset`, `java_partition`, `key`, `value` and `headers`.
    pub fn records(&self) -> Vec<Value> {
        assert_eq!(self.0.status(), None, "the consumer ended: {}", self.0.stderr());
        // The last line may be half written.
        self.0.stdout().lines().filter_map(|line| line.parse().ok()).collect()
    }

    /// The values that are JSON.
    pub fn values(&self) -> Vec<Value> {
        self.records().iter().filter_map(|record| record["value"].as_str()?.parse().ok()).collect()
    }

    pub async fn wait_records(&self, count: usize) -> Vec<Value> {
        self.0.until(&format!("{count} records"), async || self.records().len() >= count).await;
        self.records()
    }
}

fn python(script: &str, arguments: &[String]) -> Process {
    let mut command = Command::new(programs::python(REQUIREMENTS));
    command.arg("-B").arg(fixture(&format!("kafka/{script}"))).args(arguments);
    Process::spawn(&format!("kafka/{script}"), command)
}
